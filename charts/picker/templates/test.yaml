{{- if eq .Values.mode "standalone" }}
{{- $hasFiles := or (.Values.listen).apiKeysSecret (.Values.listen).tlsSecret }}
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
        {{- if include "picker.isShadow" . }}
        - --shadow
        {{- end }}
      {{- if or $hasFiles .Values.pool.apiKeySecret }}
      env:
        {{- if (.Values.listen).apiKeysSecret }}
        - {name: API_KEYS_FILE, value: /etc/picker/api-keys}
        {{- else if .Values.pool.apiKeySecret }}
        - name: API_KEY
          valueFrom:
            secretKeyRef: {name: {{ quote .Values.pool.apiKeySecret }}, key: api-key}
        {{- end }}
        {{- if (.Values.listen).tlsSecret }}
        - {name: SERVER_CERT_FILE, value: /etc/picker/tls.crt}
        {{- end }}
      {{- end }}
      {{- if $hasFiles }}
      volumeMounts:
        - {name: listen, mountPath: /etc/picker, readOnly: true}
      {{- end }}
      resources:
        requests: {cpu: 10m, memory: 32Mi}
        limits: {memory: 128Mi}
      securityContext:
        {{- include "picker.containerSecurity" . | nindent 8 }}
  {{- if $hasFiles }}
  volumes:
    - name: listen
      projected:
        sources:
          {{- with (.Values.listen).apiKeysSecret }}
          - secret: {name: {{ quote . }}, items: [{key: api-keys, path: api-keys}]}
          {{- end }}
          {{- with (.Values.listen).tlsSecret }}
          - secret: {name: {{ quote . }}, items: [{key: tls.crt, path: tls.crt}]}
          {{- end }}
  {{- end }}
{{- end }}
