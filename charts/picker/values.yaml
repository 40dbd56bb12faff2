# docs/reference/chart-values.md describes every value.

# standalone: an Envoy sidecar takes the clients. gateway: a Gateway API gateway does.
mode: standalone

pool:
  # The vLLM pods, in the release's namespace. Empty means `app: vllm`; a default here would be
  # merged with your labels.
  matchLabels: {}
  targetPorts: [8000]
  apiKeySecret: ""

# For clients in standalone mode.
listen:
  # A Secret whose key `api-keys` has lines of `KEY [tenant=NAME] [objective=NAME]`.
  apiKeysSecret: ""
  # A kubernetes.io/tls Secret.
  tlsSecret: ""

gateway:
  # istio, agentgateway, envoy-ai-gateway, nginx, gke, kgateway (up to 2.1) or other.
  provider: other
  # The Gateway that the HTTPRoute attaches to. Empty makes no route.
  name: ""
  namespace: ""
  hostnames: []
  # Empty means FailOpen, or FailClose with isolate-tenants.
  failureMode: ""
  tlsSecret: ""
  # For shadow mode on Istio, which names the picker's Service in full.
  clusterDomain: cluster.local

# Any other flag of `picker serve`, such as `overload-threshold: 128`. Join words with - or _.
# With `shadow: true` the picker only watches your present balancer: see docs/guides/shadow-mode.md.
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
# From `replicas` up, by the picker's CPU. With claimPerReplica it keeps at least two.
autoscaling:
  enabled: false
  maxReplicas: 6
  cpuPercent: 60
# As long as the route lets an answer run. A pod stops as soon as its open requests end.
drainSeconds: 3600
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
  # claimPerReplica, claim (one that all replicas share), emptyDir or none.
  storage: claimPerReplica
  sizeGi: 5
  storageClass: ""
  accessMode: ReadWriteOnce

tokenizer:
  # Any volume source that holds tokenizer.json, such as `persistentVolumeClaim: {claimName: models}`.
  volume: {}
  path: ""

networkPolicy:
  enabled: true
  # Peers that may send requests through the sidecar, and reach nothing else.
  clients: []
  # Peers that may also reach the metrics and the vLLM pods: Prometheus, or a gateway.
  from: []
  # What is closed on the vLLM pods. true: every port. events: all but the serving ports. false: none.
  pool: true

serviceMonitor:
  enabled: false
  labels: {}

podAnnotations: {}
# Added to runAsNonRoot and the default seccomp profile, which are always set.
podSecurityContext:
  runAsUser: 65532
  runAsGroup: 65532
  fsGroup: 65532
nodeSelector: {}
tolerations: []
