{{- if and (eq .Values.gateway.provider "istio") (include "picker.isShadow" .) }}
{{- $name := include "picker.name" . }}
{{- $service := printf "%s-shadow.%s.svc.%s" $name .Release.Namespace (.Values.gateway.clusterDomain | default "cluster.local") }}
{{- $wanted := dict ":path" "/v1/(chat/completions|completions|responses|messages|embeddings|models|audio|rerank|score)([/?].*)?" }}
{{- $hosts := list }}
{{- range .Values.gateway.hostnames }}
{{- $hosts = append $hosts (regexQuoteMeta . | replace "\\*" ".+") }}
{{- end }}
{{- with $hosts }}
{{- $_ := set $wanted ":authority" (printf "(?i)(%s)(:[0-9]+)?" (join "|" .)) }}
{{- end }}
# The copies have a Service of their own, and so an Envoy cluster of their own. A change to the
# cluster that routing uses would cut every answer that is passing through it.
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}-shadow
  namespace: {{ .Release.Namespace | quote }}
  labels:
    # Not the picker's labels, by which the ServiceMonitor selects.
    app.kubernetes.io/instance: {{ .Release.Name | quote }}
spec:
  selector:
    {{- include "picker.selector" . | nindent 4 }}
  ports:
    - {name: grpc-ext-proc, port: 9002}
{{- if not (include "picker.isPlain" .) }}
---
apiVersion: networking.istio.io/v1
kind: DestinationRule
metadata:
  name: {{ $name }}-shadow
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "picker.labels" . | nindent 4 }}
spec:
  host: {{ $name }}-shadow
  trafficPolicy:
    tls: {mode: SIMPLE, insecureSkipVerify: true}
{{- end }}
---
# Has the Gateway send the picker a copy of the requests that the chart's HTTPRoute would take.
apiVersion: networking.istio.io/v1alpha3
kind: EnvoyFilter
metadata:
  # Istio wants it beside the Gateway, where releases of other namespaces may have theirs.
  name: {{ $name }}-shadow-{{ .Release.Namespace }}
  namespace: {{ .Values.gateway.namespace | default .Release.Namespace | quote }}
  labels:
    {{- include "picker.labels" . | nindent 4 }}
spec:
  workloadSelector:
    labels:
      gateway.networking.k8s.io/gateway-name: {{ .Values.gateway.name | quote }}
  configPatches:
    - applyTo: HTTP_FILTER
      match:
        context: GATEWAY
        listener:
          filterChain:
            filter:
              name: envoy.filters.network.http_connection_manager
              subFilter: {name: envoy.filters.http.router}
      patch:
        operation: INSERT_BEFORE
        value:
          name: picker-shadow.{{ $name }}.{{ .Release.Namespace }}
          typed_config:
            "@type": type.googleapis.com/envoy.extensions.common.matching.v3.ExtensionWithMatcher
            # The Gateway's other traffic is none of the picker's business.
            xds_matcher:
              matcher_list:
                matchers:
                  {{- range $header, $pattern := $wanted }}
                  - predicate:
                      not_matcher:
                        single_predicate:
                          input:
                            name: header
                            typed_config:
                              "@type": type.googleapis.com/envoy.type.matcher.v3.HttpRequestHeaderMatchInput
                              header_name: {{ quote $header }}
                          value_match:
                            safe_regex: {google_re2: {}, regex: {{ quote $pattern }}}
                    on_match:
                      action:
                        name: skip
                        typed_config:
                          "@type": type.googleapis.com/envoy.extensions.filters.common.matcher.action.v3.SkipFilter
                  {{- end }}
            extension_config:
              name: envoy.filters.http.ext_proc
              typed_config:
                "@type": type.googleapis.com/envoy.extensions.filters.http.ext_proc.v3.ExternalProcessor
                grpc_service:
                  envoy_grpc: {cluster_name: "outbound|9002||{{ $service }}", authority: {{ $name }}}
                # Envoy waits for no answer.
                observability_mode: true
                failure_mode_allow: true
                processing_mode:
                  request_header_mode: SEND
                  request_body_mode: STREAMED
                  request_trailer_mode: SEND
                  response_header_mode: SEND
                  response_body_mode: STREAMED
                  response_trailer_mode: SEND
                response_attributes: [upstream.address]
    # When either of these buffers is full Envoy pauses the client, even in observability mode. They
    # fill only while a replica is stuck and has yet to turn unready.
    - applyTo: CLUSTER
      match:
        context: GATEWAY
        cluster: {service: {{ $service }}, portNumber: 9002}
      patch:
        operation: MERGE
        value:
          per_connection_buffer_limit_bytes: 1073741824
          typed_extension_protocol_options:
            envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
              "@type": type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
              explicit_http_config:
                http2_protocol_options: {initial_stream_window_size: 1073741824}
---
# Istio sets a pool up only once a route names it, and answers 500 until it has. This route, on a
# path that nobody calls, has the pool ready for the moment when the picker starts to route.
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata:
  name: {{ $name }}-standby
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "picker.labels" . | nindent 4 }}
spec:
  parentRefs:
    - name: {{ .Values.gateway.name | quote }}
      namespace: {{ .Values.gateway.namespace | default .Release.Namespace | quote }}
  rules:
    - backendRefs:
        - {group: inference.networking.k8s.io, kind: InferencePool, name: {{ $name }}}
      matches:
        - path: {type: Exact, value: /picker-standby/{{ .Release.Namespace }}/{{ $name }}}
{{- end }}
