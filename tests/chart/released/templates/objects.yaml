apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: picker}
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: picker, app.kubernetes.io/instance: picker}
  policyTypes: [Ingress]
  ingress:
  - ports:
    - {port: 8080}
    - {port: 9090}
  - ports:
    - {port: 9004}
    from:
    - podSelector:
        matchLabels: {app.kubernetes.io/name: picker, app.kubernetes.io/instance: picker}
  - ports:
    - {port: 8080}
    from:
    - podSelector:
        matchLabels: {app.kubernetes.io/name: picker-test, app.kubernetes.io/instance: picker}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: picker-pool}
spec:
  podSelector:
    matchLabels: {app: vllm}
  policyTypes: [Ingress]
  ingress:
  - ports:
    - {port: 8000}
  - from:
    - podSelector:
        matchLabels: {app.kubernetes.io/name: picker, app.kubernetes.io/instance: picker}
    - podSelector:
        matchLabels: {app: vllm}
---
apiVersion: v1
kind: Secret
metadata:
  name: picker
  annotations: {helm.sh/resource-policy: keep}
data: {secret: dGhlIHNlY3JldCBvZiBhbiBlYXJsaWVyIHJlbGVhc2U=}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: picker
  annotations: {helm.sh/resource-policy: keep}
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 5Gi}
---
apiVersion: v1
kind: Service
metadata: {name: picker}
spec:
  selector: {app.kubernetes.io/name: picker, app.kubernetes.io/instance: picker}
  ports:
  - {name: http, port: 8080}
  - {name: http-metrics, port: 9090}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: picker}
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  selector:
    matchLabels: {app.kubernetes.io/name: picker, app.kubernetes.io/instance: picker}
  template:
    metadata:
      labels: {app.kubernetes.io/name: picker, app.kubernetes.io/instance: picker, app.kubernetes.io/version: 0.2.0,
        app.kubernetes.io/managed-by: Helm}
    spec:
      containers:
      - {name: picker, image: 'kv-picker:0.2.0'}
      volumes:
      - name: secret
        secret:
          secretName: picker
          items:
          - {key: secret, path: secret}
      - name: log
        persistentVolumeClaim: {claimName: picker}
