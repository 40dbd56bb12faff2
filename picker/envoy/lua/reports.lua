-- Tells the picker the few parts of a response that it reads (the status, the first output, an
-- error, the usage and the end), so that no other chunk has to leave Envoy. It waits for nothing.
-- Of a response it keeps at most its head, three `usage` objects and an error, within the sizes
-- below. A longer `usage` is unknown. A compressed response is copied to the picker instead.

local HEAD_BYTES = 1024
local MAX_USAGE_BYTES = 4096
local MAX_ERROR_BYTES = 4096
local MAX_COMPRESSED_BYTES = 4 * 1024 * 1024
local SMALL_BODY_BYTES = 32 * 1024 -- It arrives with its headers, so one report does for both.
local OVERLAP_BYTES = 48 -- Longer than any marker, so that one cut in two is whole next time.
local OUTPUT_MARKERS = {
  stream = { "data:" },
  messages = { "data:" },
  generate = { "data:" },
  -- This API sends its first events before the prompt is prefilled.
  responses = {
    '"response.output_', '"response.content_', '"response.reasoning',
    '"response.completed', '"response.incomplete',
  },
}
-- Some clients hang up on the last event, and then the response never ends.
local END_MARKERS = {
  stream = { "[DONE]\n" },
  generate = { "[DONE]\n" },
  messages = { '"message_stop"}\n' },
  responses = { '"response.completed', '"response.incomplete' },
}
local ERROR_PATTERNS = {
  'data: ?{ ?"error": ?[{"]', 'data: ?{ ?"object": ?"error"', 'data: ?{ ?"type": ?"error"',
}
-- SGLang's /generate has these in its `meta_info`, in place of a usage.
local COUNT_PATTERNS = {
  '"prompt_tokens": ?%d+[,}]', '"completion_tokens": ?%d+[,}]', '"cached_tokens": ?%d+[,}]',
}
local CALL = {
  [":method"] = "POST",
  [":path"] = --[[REPORT_PATH]], -- config.py fills it in.
  [":authority"] = "picker",
  ["content-type"] = "application/grpc",
  ["te"] = "trailers",
}
local CALL_OPTIONS = { asynchronous = true, timeout_ms = 600000, send_xff = false }
local char, find, sub, floor = string.char, string.find, string.sub, math.floor

local function varint(number)
  if number < 128 then return char(number) end
  return char(128 + number % 128) .. varint(floor(number / 128))
end

-- A protobuf field that holds bytes.
local function field(number, bytes)
  return bytes and varint(8 * number + 2) .. varint(#bytes) .. bytes or ""
end

-- Gives a function that sends one Report (see messages.proto). The first carries the headers.
local function reporter(stream, key, cluster, status, upstream, content_type, encoding)
  local started = field(4, status) .. field(5, upstream) .. field(6, content_type)
    .. field(7, encoding)
  return function(excerpt, is_last)
    local message = field(1, key) .. field(2, excerpt) .. (is_last and "\24\1" or "") .. started
    local size = #message
    local prefix = char(0, 0, floor(size / 65536) % 256, floor(size / 256) % 256, size % 256)
    started = ""
    stream:httpCall(cluster or "reports", CALL, prefix .. message, CALL_OPTIONS)
  end
end

local function first_marker(window, markers)
  for index = 1, #markers do
    if find(window, markers[index], 1, true) then return markers[index] end
  end
end

local function error_start(window, shape)
  if find(window, '"error"', 1, true) then
    for index = 1, #ERROR_PATTERNS do
      local at = find(window, ERROR_PATTERNS[index])
      if at then return at end
    end
  end
  if shape == "generate" then return (find(window, '"finish_reason": ?{"type": ?"abort"')) end
  return shape == "responses" and find(window, '"type": ?"response%.failed"') or nil
end

-- Gives the window's first and last whole usage, and where one starts that is not whole yet.
local function usages(window)
  local first, last, open
  local at = find(window, 'usage"', 2, true)
  while at do
    if find(window, '^"usage"%s*:%s*{', at - 1) then
      local usage = sub(window, at - 1, at - 2 + MAX_USAGE_BYTES):match('^"usage"%s*:%s*%b{}')
      if usage then
        first, last = first or usage, usage
      elseif #window - at < MAX_USAGE_BYTES then
        open = at - 1
      end
    end
    at = find(window, 'usage"', at + 6, true)
  end
  return first, last, open
end

-- Whether a chunk is whole lines with no usage, error or end, as nearly all of a stream's are.
-- A search slows at each copy of its first character, so the opening quotes and the "e" of "error"
-- are left out.
local function is_plain_output(data, end_markers)
  return data:byte(-1) == 10
    and not find(data, 'usage"', 1, true)
    and not find(data, 'rror"', 1, true)
    and not first_marker(data, end_markers)
end

-- Keeps the last of each count.
local function take_counts(window, counts)
  for index = 1, #COUNT_PATTERNS do
    for count in window:gmatch(COUNT_PATTERNS[index]) do counts[index] = count end
  end
end

-- The Responses API repeats the request's tools, which can have a field called "usage".
local function is_final(usage)
  return usage and find(usage, '"output_tokens"%s*:%s*%d')
end

-- Each watcher is a function that takes the next chunk, or nil at the end. It returns true once it
-- has sent its last report. Its second result is true while chunks of plain output may skip it.

-- Lua cannot inflate, so the picker gets the bytes as they are.
local function compressed_watcher(report)
  local room = MAX_COMPRESSED_BYTES
  return function(data)
    room = room - #(data or "")
    if room >= 0 or not data then report(data, not data) end
    return not data
  end
end

local function text_watcher(report, shape, has_counts)
  local markers, needs_id = OUTPUT_MARKERS[shape], shape == "responses"
  local end_markers = END_MARKERS[shape] or {}
  local head, head_sent, carry, unsent = "", false, "", ""
  local first_usage, last_usage, error_event, ended
  local counts = has_counts and { "", "", "" }

  local function finish()
    if not head_sent then unsent = head .. "\n" end
    if counts then unsent = unsent .. table.concat(counts) end
    if first_usage == last_usage then first_usage = nil end
    report(unsent .. (first_usage or "") .. (last_usage or "") .. (error_event or ""), true)
    return true
  end

  return function(data)
    if not data then return finish() end
    local window = carry == "" and data or carry .. data
    if not head_sent and #head < HEAD_BYTES then
      head = head .. sub(data, 1, HEAD_BYTES - #head)
    end
    if error_event then
      error_event = sub(error_event .. data, 1, MAX_ERROR_BYTES)
    elseif shape ~= "plain" then
      local at = error_start(window, shape)
      error_event = at and sub(window, at, at + MAX_ERROR_BYTES)
    end
    -- Clients hang up on an error, so it is reported as soon as it is whole.
    if error_event then
      return (find(error_event, "\n", 1, true) or #error_event >= MAX_ERROR_BYTES) and finish()
    end
    if markers then
      local marker = first_marker(window, markers)
      local has_id = needs_id and (#head == HEAD_BYTES or find(head, '"id"%s*:%s*"[^"]*"'))
      if not head_sent and (marker or has_id) then unsent, head_sent = head .. "\n", true end
      if marker then unsent, markers = unsent .. marker .. "\n", nil end
    end
    if counts then take_counts(window, counts) end
    local first, last, open = usages(window)
    -- A stream can report its input first and its output last.
    first_usage, last_usage = first_usage or first, last or last_usage
    ended = ended or first_marker(window, end_markers)
    if ended and (not needs_id or is_final(last_usage)) then return finish() end
    if unsent ~= "" then
      report(unsent, false)
      unsent = ""
    end
    if open then
      carry = sub(window, open)
    elseif shape ~= "plain" and window:byte(-1) == 10 then
      carry = "" -- No marker spans two lines.
    else
      carry = sub(window, -OVERLAP_BYTES)
    end
    return false, head_sent and carry == "" and not (counts or needs_id)
  end
end

function envoy_on_response(stream)
  local pick = stream:streamInfo():dynamicMetadata():get("picker")
  if not (pick and pick.key) then return end
  local headers = stream:headers()
  local status, upstream = headers:get(":status"), headers:get("x-picker-upstream") or ""
  local content_type, encoding = headers:get("content-type"), headers:get("content-encoding")
  headers:remove("x-picker-upstream")
  local report = reporter(stream, pick.key, pick.reports, status, upstream, content_type, encoding)
  if status == "101" then return report("", false) end -- A WebSocket.

  local is_stream = find(content_type or "", "^text/event%-stream")
  local is_small = (tonumber(headers:get("content-length") or "") or math.huge) <= SMALL_BODY_BYTES
  local was_retried = sub(upstream, 1, #pick.first + 1) ~= pick.first .. " "
  -- Otherwise the headers go with the first output, or with the end.
  if was_retried or not (is_stream or is_small) then report("", false) end

  local watch, restore
  if encoding then
    watch = compressed_watcher(report)
  else
    watch = text_watcher(report, is_stream and pick.shape or "plain", pick.shape == "generate")
    restore = pick.asked and name_restorer(pick.asked, pick.served)
    if restore then headers:remove("content-length") end
  end
  local end_markers = END_MARKERS[pick.shape]
  local is_reported, skips_output = false, false
  for chunk in stream:bodyChunks() do
    local data = chunk:getBytes(0, chunk:length())
    if not (is_reported or skips_output and is_plain_output(data, end_markers)) then
      is_reported, skips_output = watch(data)
    end
    if restore then
      chunk:setBytes(restore(data))
    elseif is_reported then
      return
    end
  end
  if not is_reported then watch(nil) end
end
