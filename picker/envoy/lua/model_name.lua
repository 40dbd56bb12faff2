-- Puts the model name that a client asked for back into the answer, after a rewrite. It is the
-- twin of NameRestorer, which does this under a gateway. Both names come as JSON strings.

local WRAPPERS = { ['"message"'] = true, ['"response"'] = true }
local MAX_STRING_BYTES = 2048

-- Where the string that opens at `at` ends. If the text ends first: nil, and any last backslash.
local function string_end(text, at)
  while true do
    at = text:find('["\\\n]', at + 1)
    if not at then return nil, "" end
    if text:sub(at, at) ~= "\\" then return at end
    if at == #text then return nil, "\\" end
    at = at + 1
  end
end

-- Gives a function that takes each chunk, and returns what to send in its place.
local function name_restorer(asked, served)
  local depth, last_string, key, parent_key = 0, "", "", ""
  local open_string, held_back = "", false

  local function at_model()
    return key == '"model"' and (depth == 1 or (depth == 2 and WRAPPERS[parent_key]))
  end

  return function(chunk)
    local text = open_string .. chunk
    local unsent, last, pieces = held_back and 1 or #open_string + 1, #text, {}
    open_string, held_back = "", false
    local at = text:find('["{}%[%]:]')
    while at do
      local stop, token = at, text:sub(at, at)
      if token == '"' then
        local backslash
        stop, backslash = string_end(text, at)
        if not stop then
          local is_short = #text - at < MAX_STRING_BYTES
          open_string = is_short and text:sub(at) or '"?' .. backslash
          if is_short and at_model() and at >= unsent then held_back, last = true, at - 1 end
          break
        end
        token = text:sub(at, stop)
        if token == served and at_model() then
          pieces[#pieces + 1], unsent = text:sub(unsent, at - 1) .. asked, stop + 1
        end
      elseif token == "{" or token == "[" then
        depth = depth + 1
        if depth == 2 then parent_key = key end
      elseif token ~= ":" then
        depth = math.max(0, depth - 1)
      end
      key, last_string = token == ":" and last_string or "", token
      at = text:find('["{}%[%]:]', stop + 1)
    end
    return table.concat(pieces) .. text:sub(unsent, last)
  end
end
