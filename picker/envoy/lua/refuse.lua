-- Answers with an error in OpenAI's shape. Neither text may need escaping.
local function refuse(stream, status, kind, message)
  local body = '{"error":{"message":"%s","type":"%s","code":%d}}'
  local headers = { [":status"] = tostring(status), ["content-type"] = "application/json" }
  if status == 503 then headers["retry-after"] = "1" end
  stream:respond(headers, body:format(message, kind, status))
end
