{{- if eq (include "picker.logStorage" .) "claim" }}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  {{- include "picker.metadata" . | nindent 2 }}
  annotations:
    {{- include "picker.keep" . | nindent 4 }}
spec:
  {{- include "picker.claimSpec" . | nindent 2 }}
{{- end }}
