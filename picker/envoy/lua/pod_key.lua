-- Extends the pods' own API key to the routes that the engine leaves open, such as /invocations.
-- It asks each pod that the request may reach whether the client's key opens /v1/models there, so
-- it needs to know neither the key nor whether there is one.

local ATTEMPTS = { "first", "second", "third", "fourth", "fifth" }
local TIMEOUT_MS = 5000
-- A pod's yes is remembered this long, by each of Envoy's workers.
local REMEMBER_MS = 2000
local MAX_REMEMBERED = 1000
local accepted, remembered, forget_at_ms = {}, 0, 0

-- True or false; nil if no answer came. With no pod given, Envoy chooses one.
local function accepts(stream, authorization, pod)
  local entry = (pod or "") .. " " .. (authorization or "")
  if accepted[entry] then return true end
  local answer = stream:httpCall(pod and "key_check" or "pods", {
    [":method"] = "GET",
    [":path"] = "/v1/models",
    [":authority"] = pod or "pod",
    ["authorization"] = authorization,
    ["x-envoy-original-dst-host"] = pod,
  }, nil, TIMEOUT_MS)
  local status = tonumber(answer[":status"])
  if status >= 500 then return nil end
  if status == 401 or status == 403 then return false end
  accepted[entry], remembered = true, remembered + 1
  return true
end

function envoy_on_request(stream)
  local now_ms = stream:timestamp(EnvoyTimestampResolution.MILLISECOND)
  if now_ms > forget_at_ms or remembered > MAX_REMEMBERED then
    accepted, remembered, forget_at_ms = {}, 0, now_ms + REMEMBER_MS
  end
  local authorization = stream:headers():get("authorization")
  local pick = stream:streamInfo():dynamicMetadata():get("picker") or {}
  local willing, is_denied = {}, false
  for _, attempt in ipairs(ATTEMPTS) do
    if pick.first and not pick[attempt] then break end
    local verdict = accepts(stream, authorization, pick[attempt])
    is_denied = verdict == false
    if is_denied then break end
    if verdict then willing[#willing + 1] = pick[attempt] or "any" end
  end
  if is_denied then
    refuse(stream, 401, "invalid_api_key", "The API key is missing or wrong.")
  elseif #willing == 0 then
    refuse(stream, 503, "pod_unreachable", "No pod that was asked could check the API key.")
  elseif pick.first then
    -- A pod that gave no answer may have a key, so it gets no try.
    for number, attempt in ipairs(ATTEMPTS) do
      local pod = willing[(number - 1) % #willing + 1]
      if pick[attempt] then stream:streamInfo():dynamicMetadata():set("picker", attempt, pod) end
    end
  end
end
