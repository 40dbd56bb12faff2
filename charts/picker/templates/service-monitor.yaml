{{- if .Values.serviceMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- include "picker.metadata" . | nindent 2 }}
    {{- with .Values.serviceMonitor.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  selector:
    matchLabels:
      {{- include "picker.selector" . | nindent 6 }}
  endpoints:
    - port: http-metrics
      interval: 15s
      # The operator adds an `endpoint` label of its own, which would rename ours.
      relabelings:
        - action: labeldrop
          regex: endpoint
{{- end }}
