{{- if not .Values.existingSecret }}
{{- $live := lookup "v1" "Secret" .Release.Namespace (include "picker.name" .) }}
apiVersion: v1
kind: Secret
metadata:
  {{- include "picker.metadata" . | nindent 2 }}
  annotations:
    # Logs made under different secrets cannot be compared, so it outlives the release.
    helm.sh/resource-policy: keep
data:
  secret: {{ dig "data" "secret" "" $live | default (randAlphaNum 48 | b64enc) | quote }}
{{- end }}
