apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "picker.metadata" . | nindent 2 }}
spec:
  # Not minAvailable, with which a single replica would block every node drain.
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "picker.selector" . | nindent 6 }}
