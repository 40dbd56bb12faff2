{{- /* What a gateway needs beside the pool and the route, and the features that it cannot carry. */}}
{{- $provider := .Values.gateway.provider }}
{{- $sources := dict "config" (include "picker.config" . | fromYaml) "env" .Values.env }}
{{- $plain := include "picker.isPlain" . }}
{{- if and $plain (not (has $provider (list "istio" "nginx" "other"))) }}
{{- fail (printf "%s dials the picker with TLS: remove settings.secure-serving" $provider) }}
{{- end }}
{{- if and (has $provider (list "agentgateway" "envoy-ai-gateway")) (eq (toString .Values.gateway.failureMode) "FailOpen") }}
{{- fail (printf "%s fails a request with a body while the picker is away, even with FailOpen: remove gateway.failureMode, and keep two replicas" $provider) }}
{{- end }}
{{- if and (has $provider (list "agentgateway" "envoy-ai-gateway" "nginx")) (include "picker.isOn" (list $sources "fallback-list")) }}
{{- fail (printf "%s takes one pod from the picker, and no list: remove settings.fallback-list" $provider) }}
{{- end }}
{{- if eq $provider "istio" }}
apiVersion: networking.istio.io/v1
kind: DestinationRule
metadata:
  {{- include "picker.metadata" . | nindent 2 }}
spec:
  # Istio completes a short name with this namespace and the cluster's own domain.
  host: {{ include "picker.name" . }}
  trafficPolicy:
    portLevelSettings:
      - port:
          number: 9002
        {{- if not $plain }}
        tls:
          mode: SIMPLE
          insecureSkipVerify: true
        {{- end }}
        # Envoy cannot fail open once it has sent a body. Without this, a crashed replica would
        # fail its share of requests until it left the Service.
        outlierDetection:
          consecutive5xxErrors: 1
          interval: 1s
          baseEjectionTime: 30s
          maxEjectionPercent: 100
          {{- if eq (include "picker.failureMode" .) "FailClose" }}
          # With every replica ejected, trying them all the same beats failing every request.
          minHealthPercent: 1
          {{- end }}
{{- else if eq $provider "nginx" }}
{{- range list "isolate-tenants" "debug-headers" }}
{{- if include "picker.isOn" (list $sources .) }}
{{- fail (printf "nginx drops the picker's changes to requests and responses: remove settings.%s, or use another gateway" .) }}
{{- end }}
{{- end }}
{{- if eq (include "picker.setting" (list $sources "split")) "always" }}
{{- fail "nginx drops the header that names a prefill pod: remove settings.split, or use another gateway" }}
{{- end }}
{{- $hold := include "picker.longestHold" $sources | float64 }}
{{- if ge $hold 60.0 }}
{{- fail (printf "nginx waits 60 s for the picker, and these settings can hold a request for %.0f s: lower settings.admission-wait, queue-timeout or ttft-slo, or use another gateway" $hold) }}
{{- end }}
{{- if .Values.gateway.name }}
{{- $route := dict "group" "gateway.networking.k8s.io" "kind" "HTTPRoute" "name" (include "picker.name" .) }}
apiVersion: gateway.nginx.org/v1alpha1
kind: ClientSettingsPolicy
metadata:
  {{- include "picker.metadata" . | nindent 2 }}
spec:
  targetRef:
    {{- toYaml $route | nindent 4 }}
  # A long prompt does not fit the default of 1 MiB. This matches the picker's own limit.
  body:
    maxSize: {{ include "picker.setting" (list $sources "max-body-mb") | int | default 64 }}m
---
apiVersion: gateway.nginx.org/v1alpha1
kind: ProxySettingsPolicy
metadata:
  {{- include "picker.metadata" . | nindent 2 }}
spec:
  targetRefs:
    - {{ toJson $route }}
  # Tokens are passed on as they come, and an answer may take longer than the default of 60 s.
  buffering:
    disable: true
  timeout:
    read: 3600s
{{- end }}
{{- else if eq $provider "gke" }}
{{- $pool := dict "group" "inference.networking.k8s.io" "kind" "InferencePool" "name" (include "picker.name" .) }}
apiVersion: networking.gke.io/v1
kind: HealthCheckPolicy
metadata:
  {{- include "picker.metadata" . | nindent 2 }}
spec:
  targetRef:
    {{- toYaml $pool | nindent 4 }}
  default:
    config:
      type: HTTP
      # The default path is /, which vLLM answers with 404.
      httpHealthCheck:
        requestPath: /health
        port: {{ first .Values.pool.targetPorts }}
---
apiVersion: networking.gke.io/v1
kind: GCPBackendPolicy
metadata:
  {{- include "picker.metadata" . | nindent 2 }}
spec:
  targetRef:
    {{- toYaml $pool | nindent 4 }}
  default:
    timeoutSec: 3600
{{- end }}
