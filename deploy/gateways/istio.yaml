# Needs istiod with ENABLE_GATEWAY_API_INFERENCE_EXTENSION=true.
apiVersion: gateway.networking.k8s.io/v1
kind: Gateway
metadata:
  name: inference
spec:
  gatewayClassName: istio
  listeners:
    - {name: http, protocol: HTTP, port: 80}
