# docs/chart-values.md describes every value.

# standalone: an Envoy sidecar takes the clients. gateway: a Gateway API gateway does.
mode: standalone

pool:
  # The vLLM pods, in the release's namespace. Empty means `app: vllm`; a default here would be
  # merged with your labels.
  matchLabels: {}
  targetPorts: [8000]
  apiKeySecret: ""

gateway:
  # istio, kgateway, agentgateway, envoy-ai-gateway, gke or other.
  provider: other
  # The Gateway that the HTTPRoute attaches to. Empty makes no route.
  name: ""
  namespace: ""
  hostnames: []
  failureMode: FailOpen
  tlsSecret: ""

# Any other flag of `picker serve`, such as `overload-threshold: 128`.
settings: {}
env: []
# Volume sources by name, mounted at /mnt/NAME, for settings that name a file.
volumes: {}

image:
  repository: kv-picker
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

replicas: 2
# From `replicas` up, by the picker's CPU.
autoscaling:
  enabled: false
  maxReplicas: 6
  cpuPercent: 60
drainSeconds: 120
resources:
  requests: {cpu: "1", memory: 1Gi}
  limits: {memory: 4Gi}

envoy:
  image: envoyproxy/envoy:distroless-v1.40.2
  resources:
    requests: {cpu: 250m, memory: 128Mi}
    limits: {memory: 1Gi}

existingSecret: ""

log:
  # emptyDir, claim or none.
  storage: emptyDir
  sizeGi: 5
  storageClass: ""
  accessMode: ReadWriteOnce

tokenizer:
  # Any volume source that holds tokenizer.json, such as `persistentVolumeClaim: {claimName: models}`.
  volume: {}
  path: ""

networkPolicy:
  enabled: true
  from: []

serviceMonitor:
  enabled: false
  labels: {}

podAnnotations: {}
podSecurityContext:
  runAsUser: 65532
  runAsGroup: 65532
  fsGroup: 65532
nodeSelector: {}
tolerations: []
