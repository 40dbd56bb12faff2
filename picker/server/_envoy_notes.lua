-- Runs in our own Envoy. It tells the picker the few parts of a response that it reads (the head,
-- the first output, the usage and the end), so that no other chunk has to leave Envoy.
-- It changes nothing and waits for nothing.

local HEAD_BYTES = 1024
local MAX_USAGE_BYTES = 4096
local OVERLAP_BYTES = 48 -- Longer than any marker, so that one cut in two is whole next time.
local OUTPUT_MARKERS = {
  stream = { "data:" },
  messages = { "data:" },
  -- This API sends its first events before the prompt is prefilled.
  responses = {
    '"response.output_', '"response.content_', '"response.reasoning',
    '"response.completed', '"response.incomplete',
  },
}
-- Some clients hang up on the last event, and then the response never ends.
local END_MARKERS = {
  stream = { "[DONE]\n" },
  messages = { '"message_stop"}\n' },
  responses = { '"response.completed', '"response.incomplete' },
}
local CALL = {
  [":method"] = "POST",
  [":path"] = "/envoy.service.ext_proc.v3.ExternalProcessor/Process",
  [":authority"] = "picker",
  ["content-type"] = "application/grpc",
  ["te"] = "trailers",
}
local CALL_OPTIONS = { asynchronous = true, timeout_ms = 60000, send_xff = false }
local char, find, sub, floor = string.char, string.find, string.sub, math.floor

-- A protobuf field of under 16 KiB.
local function field(tag, bytes)
  return tag .. char(128 + #bytes % 128, floor(#bytes / 128)) .. bytes
end

-- One gRPC message: a ProxyMessage that holds a Note.
local function send(stream, key, excerpt, last)
  local note = field("\10", key) .. field("\18", excerpt) .. (last and "\24\1" or "")
  local message = field("\194\62", note)
  local framed = char(0, 0, 0, floor(#message / 256), #message % 256) .. message
  stream:httpCall("picker", CALL, framed, CALL_OPTIONS)
end

local function first_marker(window, markers)
  for index = 1, #markers do
    if find(window, markers[index], 1, true) then return markers[index] end
  end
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

-- The Responses API repeats the request's tools, which can have a field called "usage".
local function is_final(usage)
  return usage and find(usage, '"output_tokens"%s*:%s*%d')
end

function envoy_on_response(stream)
  local wanted = stream:streamInfo():dynamicMetadata():get("picker")
  local key, shape = wanted and wanted.key, wanted and wanted.shape
  if not key then return end
  local markers, needs_id = OUTPUT_MARKERS[shape], shape == "responses"
  local head, head_sent, carry, unsent = "", false, "", ""
  local end_markers = END_MARKERS[shape] or {}
  local first_usage, last_usage, ended
  for chunk in stream:bodyChunks() do
    local data = chunk:getBytes(0, chunk:length())
    local window = carry == "" and data or carry .. data
    if not head_sent and #head < HEAD_BYTES then
      head = head .. sub(data, 1, HEAD_BYTES - #head)
    end
    if markers then
      local marker = first_marker(window, markers)
      local has_id = needs_id and (#head == HEAD_BYTES or find(head, '"id"%s*:%s*"[^"]*"'))
      if not head_sent and (marker or has_id) then unsent, head_sent = head .. "\n", true end
      if marker then unsent, markers = unsent .. marker .. "\n", nil end
    end
    local first, last, open = usages(window)
    -- A stream can report its input first and its output last.
    first_usage, last_usage = first_usage or first, last or last_usage
    ended = ended or first_marker(window, end_markers)
    if ended and (not needs_id or is_final(last_usage)) then break end
    if unsent ~= "" then
      send(stream, key, unsent, false)
      unsent = ""
    end
    if open then
      carry = sub(window, open)
    elseif shape ~= "plain" and window:byte(-1) == 10 then
      carry = "" -- No marker spans two lines.
    else
      carry = sub(window, -OVERLAP_BYTES)
    end
  end
  if not head_sent then unsent = head .. "\n" end
  if first_usage == last_usage then first_usage = nil end
  send(stream, key, unsent .. (first_usage or "") .. (last_usage or ""), true)
end
