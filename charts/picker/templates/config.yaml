apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "picker.metadata" . | nindent 2 }}
data:
  picker.yaml: |
    {{- include "picker.config" . | nindent 4 }}
