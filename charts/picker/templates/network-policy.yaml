{{- /* A rule with no `from` admits anyone. */}}
{{- if .Values.networkPolicy.enabled }}
{{- $gateway := eq .Values.mode "gateway" }}
{{- $callers := .Values.networkPolicy.from | default list }}
{{- if and $callers (eq .Values.gateway.provider "gke") }}
{{- /* Google's health checks. */}}
{{- range list "35.191.0.0/16" "130.211.0.0/22" }}
{{- $callers = append $callers (dict "ipBlock" (dict "cidr" .)) }}
{{- end }}
{{- end }}
{{- if include "picker.knowsGatewayPods" . }}
{{- $namespace := dict "kubernetes.io/metadata.name" (.Values.gateway.namespace | default .Release.Namespace) }}
{{- $pods := dict "gateway.networking.k8s.io/gateway-name" .Values.gateway.name }}
{{- $callers = append $callers (dict "namespaceSelector" (dict "matchLabels" $namespace) "podSelector" (dict "matchLabels" $pods)) }}
{{- end }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "picker.metadata" . | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "picker.selector" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    {{- with $callers }}
    - ports:
        {{- range $gateway | ternary (list 9002 9003 9090) (list 8080 9090) }}
        - port: {{ . }}
        {{- end }}
        {{- if and (not $gateway) (include "picker.isShadow" $) }}
        - port: 9002
        {{- end }}
      from:
        {{- toYaml . | nindent 8 }}
    {{- end }}
    - ports:
        - port: 9004
      from:
        - podSelector:
            matchLabels:
              {{- include "picker.selector" . | nindent 14 }}
    {{- if not $gateway }}
    - ports:
        - port: 8080
      from:
        - podSelector:
            matchLabels:
              app.kubernetes.io/name: picker-test
              app.kubernetes.io/instance: {{ .Release.Name | quote }}
        {{- with .Values.networkPolicy.clients }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    {{- end }}
    {{- with include "picker.eventsPort" . }}
    - ports:
        - port: {{ . }}
      from:
        - podSelector:
            matchLabels:
              {{- include "picker.poolLabels" $ | nindent 14 }}
    {{- end }}
{{- if include "picker.coversPool" . }}
---
# KV events carry prompt tokens in clear, on ports that each pod chooses. So every port but the
# serving ones is closed to all except the picker and the pool's own pods.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "picker.name" . }}-pool
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "picker.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels:
      {{- include "picker.poolLabels" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    {{- if or $callers (not (include "picker.closesPool" .)) }}
    - ports:
        {{- range .Values.pool.targetPorts }}
        - port: {{ . }}
        {{- end }}
      {{- if include "picker.closesPool" . }}
      from:
        {{- toYaml $callers | nindent 8 }}
      {{- end }}
    {{- end }}
    - from:
        - podSelector:
            matchLabels:
              {{- include "picker.selector" . | nindent 14 }}
        - podSelector:
            matchLabels:
              {{- include "picker.poolLabels" . | nindent 14 }}
{{- end }}
{{- end }}
