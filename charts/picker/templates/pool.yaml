{{- if eq .Values.mode "gateway" }}
apiVersion: inference.networking.k8s.io/v1
kind: InferencePool
metadata:
  {{- include "picker.metadata" . | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "picker.poolLabels" . | nindent 6 }}
  targetPorts:
    {{- range .Values.pool.targetPorts }}
    - number: {{ . }}
    {{- end }}
  endpointPickerRef:
    name: {{ include "picker.name" . }}
    port:
      number: 9002
    failureMode: {{ include "picker.failureMode" . }}
{{- end }}
