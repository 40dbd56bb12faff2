# vLLM without a GPU, for trying the picker out. A 2,000-token prompt takes seconds.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: vllm
spec:
  replicas: 2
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
      containers:
        - name: vllm
          image: vllm/vllm-openai-cpu:v0.33.0
          command: [vllm, serve]
          args:
            - HuggingFaceTB/SmolLM2-135M-Instruct
            - --port=8000
            - --dtype=float32
            - --enforce-eager
            - --max-model-len=4096
            - --max-num-seqs=4
            # Short steps, so that a long prefill does not hold up the answers under way.
            - --max-num-batched-tokens=128
            - --kv-cache-memory-bytes=450000000
            # On a CPU this is a share of the node's memory.
            - --gpu-memory-utilization=0.05
            # With `*` vLLM listens; given an address, even 0.0.0.0, it dials out.
            - --kv-events-config
            - >-
              {"enable_kv_cache_events": true, "publisher": "zmq",
              "endpoint": "tcp://*:5557", "replay_endpoint": "tcp://*:5657"}
            # Cached tokens in every answer, which correct the index and measure the hit rate.
            - --enable-prompt-tokens-details
            - --enable-force-include-usage
          env:
            # Otherwise every pod of a node pins itself to the same cores.
            - {name: VLLM_CPU_OMP_THREADS_BIND, value: nobind}
            - {name: OMP_NUM_THREADS, value: "2"}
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
            # Under half of a node with four cores, so that a rollout has room for its extra pod.
            requests: {cpu: "1", memory: 4Gi}
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: shm
          emptyDir: {medium: Memory}
