# vLLM on NVIDIA GPUs, one to a pod. For a gated model, put a token in the Secret `hf-token`.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: vllm
spec:
  replicas: 2
  # With no spare GPU, a surge pod would never be scheduled.
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  selector:
    matchLabels: {app: vllm}
  template:
    metadata:
      labels: {app: vllm}
    spec:
      # A Service named vllm would set VLLM_PORT, which vLLM reads as its own.
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 3615
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: vllm
          image: vllm/vllm-openai:v0.33.0
          command: [vllm, serve]
          args:
            - Qwen/Qwen2.5-0.5B-Instruct
            - --port=8000
            # With `*` vLLM listens; given an address, even 0.0.0.0, it dials out.
            - --kv-events-config
            - >-
              {"enable_kv_cache_events": true, "publisher": "zmq",
              "endpoint": "tcp://*:5557", "replay_endpoint": "tcp://*:5657"}
            # Cached tokens in every answer, which correct the index and measure the hit rate.
            - --enable-prompt-tokens-details
            - --enable-force-include-usage
          env:
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: hf-token, key: token, optional: true}
          ports:
            - {name: http, containerPort: 8000}
            - {name: kv-events, containerPort: 5557}
            - {name: kv-replay, containerPort: 5657}
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            timeoutSeconds: 5
          # The picker stops choosing a terminating pod at once. This waits for its open answers.
          lifecycle:
            preStop:
              exec:
                command:
                  - python3
                  - -c
                  - |
                    import re, time, urllib.request
                    busy = re.compile(rb"(?m)^vllm:num_requests_(running|waiting)\{.*\} [1-9]")
                    idle_s = 0
                    while idle_s < 5:
                        time.sleep(1)
                        page = urllib.request.urlopen("http://127.0.0.1:8000/metrics").read()
                        idle_s = 0 if busy.search(page) else idle_s + 1
          resources:
            requests: {cpu: "2", memory: 8Gi}
            limits: {nvidia.com/gpu: 1}
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: shm
          emptyDir: {medium: Memory}
