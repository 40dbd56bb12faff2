# Needs a proxy-only subnet in the cluster's region. This class has a public address.
# Use a regional class, and list that subnet in the chart's networkPolicy.from.
apiVersion: gateway.networking.k8s.io/v1
kind: Gateway
metadata:
  name: inference
spec:
  gatewayClassName: gke-l7-regional-external-managed
  listeners:
    - {name: http, protocol: HTTP, port: 80}
