-- Checks a request that goes on without the picker, which would otherwise have done so: no body may
-- have a pod dial a host of the client's choice.

local function unescape(hex)
  return string.char(tonumber(hex, 16))
end

-- The engine reads UTF-16 and escaped keys as well. A key is refused at any depth.
local function steers_engine(body)
  body = body:gsub("%z", ""):gsub("\\u00([5-7]%x)", unescape)
  for after in body:gmatch('"[ke][vc]_transfer_params"%s*:%s*()') do
    if not (body:find("^null", after) or body:find("^{%s*}", after)) then return true end
  end
end

function envoy_on_request(stream)
  if stream:streamInfo():dynamicMetadata():get("picker") then return end
  local headers = stream:headers()
  if headers:get(":method") ~= "POST" then return end
  local encoding = headers:get("content-encoding") or "identity"
  local buffer = stream:body()
  if not buffer then return end
  if encoding ~= "identity" then
    refuse(stream, 503, "picker_away", "A compressed body cannot be checked just now. Try again.")
  elseif steers_engine(buffer:getBytes(0, buffer:length())) then
    refuse(stream, 400, "transfer_params", "A client may not set kv_transfer_params.")
  end
end
