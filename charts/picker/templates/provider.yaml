{{- /* The other gateways need no object of their own, only TLS on the ext-proc port. */}}
{{- $provider := .Values.gateway.provider }}
{{- $plain := get (include "picker.config" . | fromYaml) "secure-serving" | toString | lower | eq "false" }}
{{- if and $plain (not (has $provider (list "istio" "other"))) }}
{{- fail (printf "%s dials the picker with TLS: remove settings.secure-serving" $provider) }}
{{- end }}
{{- if and (eq $provider "istio") (not $plain) }}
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
        tls:
          mode: SIMPLE
          insecureSkipVerify: true
        {{- if eq (include "picker.failureMode" .) "FailOpen" }}
        # Envoy cannot fail open once it has sent a body. Without this, a crashed replica would
        # fail its share of requests until it left the Service.
        outlierDetection:
          consecutive5xxErrors: 1
          interval: 1s
          baseEjectionTime: 30s
          maxEjectionPercent: 100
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
