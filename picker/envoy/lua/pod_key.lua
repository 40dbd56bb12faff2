-- Extends the pods' own API key to the routes that the engine leaves open, such as /invocations.
-- It asks each pod that the request may reach whether the client's key opens /v1/models there, so
-- it needs to know neither the key nor whether there is one.

local ATTEMPTS = { "first", "second", "third", "fourth", "fifth" }
local TIMEOUT_MS = 5000
local RUNNER_UP_TIMEOUT_MS = 250 -- Once one pod can serve, a hung one must not hold the request.
-- A pod's yes, or its silence, is remembered this long by each of Envoy's workers.
local REMEMBER_MS = 2000
local MAX_REMEMBERED = 1000
local known, remembered, forget_at_ms = {}, 0, 0

-- "yes", "no" or "silent". With no pod given, Envoy chooses one.
local function ask(stream, authorization, pod, is_runner_up)
  local entry = (pod or "") .. " " .. (authorization or "")
  if known[entry] == "yes" or (known[entry] and is_runner_up) then return known[entry] end
  local answer = stream:httpCall(pod and "key_check" or "pods", {
    [":method"] = "GET",
    [":path"] = "/v1/models",
    [":authority"] = pod or "pod",
    ["authorization"] = authorization,
    ["x-envoy-original-dst-host"] = pod,
  }, nil, is_runner_up and RUNNER_UP_TIMEOUT_MS or TIMEOUT_MS)
  local status = tonumber(answer[":status"])
  if status == 401 or status == 403 then return "no" end
  local verdict = status < 500 and "yes" or "silent"
  known[entry], remembered = verdict, remembered + 1
  return verdict
end

function envoy_on_request(stream)
  local now_ms = stream:timestamp(EnvoyTimestampResolution.MILLISECOND)
  if now_ms > forget_at_ms or remembered > MAX_REMEMBERED then
    known, remembered, forget_at_ms = {}, 0, now_ms + REMEMBER_MS
  end
  local authorization = stream:headers():get("authorization")
  local pick = stream:streamInfo():dynamicMetadata():get("picker") or {}
  local willing = {}
  for _, attempt in ipairs(ATTEMPTS) do
    -- With no pick, the tries are for finding any pod that answers.
    if not pick[attempt] and (pick.first or #willing > 0) then break end
    local verdict = ask(stream, authorization, pick[attempt], #willing > 0)
    if verdict == "no" then
      return refuse(stream, 401, "invalid_api_key", "The API key is missing or wrong.")
    end
    if verdict == "yes" then willing[#willing + 1] = pick[attempt] or "any" end
  end
  if #willing == 0 then
    return refuse(stream, 503, "pod_unreachable", "No pod that was asked could check the API key.")
  end
  -- A silent pod may have a key, so it gets no try.
  for number, attempt in ipairs(ATTEMPTS) do
    local pod = willing[(number - 1) % #willing + 1]
    if pick[attempt] then stream:streamInfo():dynamicMetadata():set("picker", attempt, pod) end
  end
end
