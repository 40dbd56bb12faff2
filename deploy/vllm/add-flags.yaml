# A JSON patch that gives a Deployment's vLLM the flags of docs/reference/engines.md. vLLM must
# be the first container, and get its flags from `args`.
- op: add
  path: /spec/template/spec/containers/0/args/-
  value: >-
    --kv-events-config={"enable_kv_cache_events": true, "publisher": "zmq",
    "endpoint": "tcp://*:5557", "replay_endpoint": "tcp://*:5657"}
- op: add
  path: /spec/template/spec/containers/0/args/-
  value: --enable-prompt-tokens-details
- op: add
  path: /spec/template/spec/containers/0/args/-
  value: --enable-force-include-usage
