{{- if and (eq .Values.mode "gateway") .Values.gateway.name (not (include "picker.isShadow" .)) }}
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata:
  {{- include "picker.metadata" . | nindent 2 }}
spec:
  parentRefs:
    - name: {{ .Values.gateway.name | quote }}
      {{- with .Values.gateway.namespace }}
      namespace: {{ quote . }}
      {{- end }}
  {{- with .Values.gateway.hostnames }}
  hostnames: {{ toJson . }}
  {{- end }}
  rules:
    - backendRefs:
        - group: inference.networking.k8s.io
          kind: InferencePool
          name: {{ include "picker.name" . }}
      # Not all of /v1, which also loads and unloads adapters.
      matches:
        {{- range list "chat/completions" "completions" "responses" "messages" "embeddings" "models" "audio" "realtime" "rerank" "score" }}
        - path: {type: PathPrefix, value: /v1/{{ . }}}
        {{- end }}
      {{- /* These take their timeout from a policy in provider.yaml. */}}
      {{- if not (has .Values.gateway.provider (list "gke" "nginx")) }}
      # Envoy's default of 15 s would cut long answers short.
      timeouts:
        request: 3600s
      {{- end }}
{{- end }}
