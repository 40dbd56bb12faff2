{{- if eq .Values.mode "standalone" }}
{{- $name := include "picker.name" . -}}
apiVersion: v1
kind: Pod
metadata:
  name: {{ $name }}-test
  namespace: {{ .Release.Namespace | quote }}
  labels:
    app.kubernetes.io/name: picker-test
    app.kubernetes.io/instance: {{ .Release.Name | quote }}
  annotations:
    helm.sh/hook: test
spec:
  restartPolicy: Never
  automountServiceAccountToken: false
  securityContext:
    {{- include "picker.podSecurity" . | nindent 4 }}
  {{- include "picker.placement" . | indent 2 }}
  containers:
    - name: test
      {{- include "picker.image" . | nindent 6 }}
      command:
        - python3
        - -c
        - |
          {{- .Files.Get "files/prove_cache_hit.py" | nindent 10 }}
        - $({{ $name | upper | replace "-" "_" }}_PORT_8080_TCP)
      {{- with .Values.pool.apiKeySecret }}
      env:
        - name: API_KEY
          valueFrom:
            secretKeyRef: {name: {{ quote . }}, key: api-key}
      {{- end }}
      resources:
        requests: {cpu: 10m, memory: 32Mi}
        limits: {memory: 128Mi}
      securityContext:
        {{- include "picker.containerSecurity" . | nindent 8 }}
{{- end }}
