# Needs InferencePool among Envoy Gateway's extensionManager.backendResources.
# List its proxy pods in the chart's networkPolicy.from.
# Use the name of your own GatewayClass.
apiVersion: gateway.networking.k8s.io/v1
kind: Gateway
metadata:
  name: inference
spec:
  gatewayClassName: envoy-ai-gateway
  listeners:
    - {name: http, protocol: HTTP, port: 80}
---
# A long prompt does not fit the default of 32 KiB. This matches the picker's own limit.
apiVersion: gateway.envoyproxy.io/v1alpha1
kind: ClientTrafficPolicy
metadata:
  name: inference
spec:
  targetRefs:
    - {group: gateway.networking.k8s.io, kind: Gateway, name: inference}
  connection:
    bufferLimit: 64Mi
