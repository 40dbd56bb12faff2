-- Checks a request that goes on without the picker, which would otherwise have done so: no body may
-- have a pod dial a host of the client's choice, or outrank the operator's priorities.

-- The engines' names, which config.py fills in.
local STEERING_FIELDS = { --[[STEERING_FIELDS]] }
local PRIORITY_HEADERS = { --[[PRIORITY_HEADERS]] }
-- On these the engine lets its priority header beat the body's field.
local TAKES_PRIORITY_HEADER = { "^/v1/chat/completions", "^/v1/completions", "^/v1/responses" }

local function unescape(hex)
  return hex ~= "22" and string.char(tonumber(hex, 16)) -- An escaped quote ends no string.
end

local function steering_field(text)
  for _, name in ipairs(STEERING_FIELDS) do
    for after in text:gmatch('"' .. name .. '"%s*:%s*()') do
      if not (text:find("^null", after) or text:find("^{%s*}", after)) then return name end
    end
  end
end

local function lower_priority(stream)
  for _, pattern in ipairs(TAKES_PRIORITY_HEADER) do
    if stream:headers():get(":path"):find(pattern) then
      for _, name in ipairs(PRIORITY_HEADERS) do stream:headers():replace(name, "0") end
      return
    end
  end
  refuse(stream, 503, "picker_away", "A priority cannot be checked just now. Try again.")
end

function envoy_on_request(stream)
  if stream:streamInfo():dynamicMetadata():get("picker") then return end
  if stream:headers():get(":method") == "GET" then return end -- It may be a WebSocket.
  local encoding = stream:headers():get("content-encoding") or "identity"
  local body = stream:body()
  if not body then return end
  if encoding ~= "identity" then
    return refuse(stream, 503, "picker_away", "A compressed body cannot be checked just now.")
  end
  -- The engine reads UTF-16 and escaped keys as well. A key counts at any depth.
  local text = body:getBytes(0, body:length()):gsub("%z", ""):gsub("\\u00([2-7]%x)", unescape)
  local steering = steering_field(text)
  if steering then
    refuse(stream, 400, "transfer_params", "A client may not set " .. steering .. ".")
  elseif stream:metadata():get("has_priorities") and text:find('"priority"%s*:[%s"]*%-') then
    lower_priority(stream)
  end
end
