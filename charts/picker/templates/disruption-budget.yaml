apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "picker.metadata" . | nindent 2 }}
spec:
  {{- if include "picker.onOneNode" . }}
  # The claim follows only once every pod has left its node, so keeping one would block the drain.
  maxUnavailable: 100%
  {{- else }}
  # Not minAvailable, with which a single replica would block every node drain.
  maxUnavailable: 1
  {{- end }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "picker.selector" . | nindent 6 }}
