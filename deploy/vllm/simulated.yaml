# Simulated vLLM servers from the picker's own image: no GPU, no model and no download.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: vllm
spec:
  replicas: 3
  selector:
    matchLabels: {app: vllm}
  template:
    metadata:
      labels: {app: vllm}
    spec:
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: vllm
          image: kv-picker:0.3.0
          command: [picker-loadgen, pod]
          args: [--host=0.0.0.0, --port=8000, --events-port=5557, --force-usage]
          ports:
            - {name: http, containerPort: 8000}
            - {name: kv-events, containerPort: 5557}
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 1
            timeoutSeconds: 5
          lifecycle:
            preStop:
              exec:
                command: [sleep, "10"]
          resources:
            requests: {cpu: 10m, memory: 128Mi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
