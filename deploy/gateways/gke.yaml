# Needs a proxy-only subnet in the cluster's region. This class has a public address.
apiVersion: gateway.networking.k8s.io/v1
kind: Gateway
metadata:
  name: inference
spec:
  gatewayClassName: gke-l7-regional-external-managed
  listeners:
    - {name: http, protocol: HTTP, port: 80}
