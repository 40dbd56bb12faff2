{{- /* With --reuse-values, a release from before this value lacks it. */}}
{{- $autoscaling := merge (deepCopy (.Values.autoscaling | default dict)) (dict "maxReplicas" 6 "cpuPercent" 60) }}
{{- if $autoscaling.enabled }}
{{- if not (and (ge (int .Values.replicas) 1) (le (int .Values.replicas) (int $autoscaling.maxReplicas))) }}
{{- fail "with autoscaling, replicas must be from 1 to autoscaling.maxReplicas" }}
{{- end }}
{{- if not (or ((.Values.resources).requests).cpu ((.Values.resources).limits).cpu) }}
{{- fail "autoscaling.cpuPercent is a share of resources.requests.cpu: set that too" }}
{{- end }}
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  {{- include "picker.metadata" . | nindent 2 }}
spec:
  scaleTargetRef:
    apiVersion: apps/v1
    kind: {{ include "picker.kind" . }}
    name: {{ include "picker.workloadName" . }}
  {{- /* A StatefulSet needs a second replica to serve while the first is replaced. */}}
  minReplicas: {{ max .Values.replicas (eq (include "picker.kind" .) "StatefulSet" | ternary 2 1) }}
  maxReplicas: {{ int $autoscaling.maxReplicas }}
  metrics:
    # The picker's alone: one event loop is what fills up, and the sidecar would dilute it.
    - type: ContainerResource
      containerResource:
        name: cpu
        container: picker
        target: {type: Utilization, averageUtilization: {{ int $autoscaling.cpuPercent }}}
  behavior:
    scaleDown:
      policies:
        - {type: Pods, value: 1, periodSeconds: 120}
{{- end }}
