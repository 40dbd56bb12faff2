{{- if not .Values.existingSecret }}
# Empty, so that every render is the same. The first pod to start fills it.
apiVersion: v1
kind: Secret
metadata:
  name: {{ include "picker.name" . }}-shared-secret
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "picker.labels" . | nindent 4 }}
  annotations:
    # Logs made under different secrets cannot be compared, so it outlives the release.
    {{- include "picker.keep" . | nindent 4 }}
{{- end }}
