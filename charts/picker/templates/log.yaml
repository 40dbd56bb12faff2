{{- if eq .Values.log.storage "claim" }}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  {{- include "picker.metadata" . | nindent 2 }}
  annotations:
    helm.sh/resource-policy: keep
spec:
  accessModes: [{{ .Values.log.accessMode }}]
  {{- with .Values.log.storageClass }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests:
      storage: {{ int .Values.log.sizeGi }}Gi
{{- end }}
