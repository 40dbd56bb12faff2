# KEDA keeps one model's Deployment at the size that the picker asks for.
# See docs/guides/savings.md.
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: vllm
spec:
  scaleTargetRef:
    name: vllm
  minReplicaCount: 1 # Never 0: the load is read from the pods.
  maxReplicaCount: 16
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        scaleUp:
          stabilizationWindowSeconds: 0
        scaleDown:
          # In small steps, as the other pods must compute again what a leaving one had cached.
          stabilizationWindowSeconds: 300
          policies:
            - {type: Percent, value: 10, periodSeconds: 120}
            - {type: Pods, value: 1, periodSeconds: 120}
  triggers:
    - type: prometheus
      metricType: AverageValue # With a threshold of 1, the query's value is the number of pods.
      metadata:
        serverAddress: http://prometheus-operated.monitoring:9090
        # Each picker replica answers for the whole pool, so never sum them.
        query: max(picker_desired_replicas{namespace="default", job="picker", model="MODEL"})
        threshold: "1"
        ignoreNullValues: "false" # No series means unknown, and the size then stays as it is.
