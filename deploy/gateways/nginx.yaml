# Needs NGINX Gateway Fabric installed with nginxGateway.gwAPIInferenceExtension.enable=true.
apiVersion: gateway.networking.k8s.io/v1
kind: Gateway
metadata:
  name: inference
spec:
  gatewayClassName: nginx
  listeners:
    - {name: http, protocol: HTTP, port: 80}
