{{/* The file for `picker serve --config`: the chart's own settings, and then the user's. */}}
{{- define "picker.config" -}}
{{- $values := .Values -}}
{{- $config := dict "pool-namespace" .Release.Namespace -}}
{{- $_ := set $config "secret-file" "/etc/picker/secret/secret" -}}
{{- $_ = set $config "drain-timeout" (int $values.drainSeconds) -}}
{{- /* Beside a selector it is only the name that objectives and rewrites refer to. */ -}}
{{- $_ = set $config "pool-name" (include "picker.name" .) -}}

{{- if eq $values.mode "gateway" -}}
{{- if $values.gateway.tlsSecret -}}
{{- $_ = set $config "cert-path" "/etc/picker/tls" -}}
{{- end -}}
{{- else -}}
{{- if or $values.gateway.name $values.gateway.tlsSecret (ne $values.gateway.provider "other") -}}
{{- fail "gateway values have no effect on their own: also set mode=gateway" -}}
{{- end -}}
{{- $_ = set $config "endpoint-selector" (include "picker.poolSelector" .) -}}
{{- $_ = set $config "endpoint-target-ports" (join "," $values.pool.targetPorts) -}}
{{- $_ = set $config "envoy-dir" "/run/envoy" -}}
{{- /* The sidecar dials a socket in that folder. */ -}}
{{- $_ = set $config "secure-serving" false -}}
{{- end -}}

{{- if ne $values.log.storage "none" -}}
{{- $_ = set $config "decision-log" "/var/log/picker" -}}
{{- /* 80%: each replica has files open, and a full emptyDir evicts the pod. */ -}}
{{- $_ = set $config "decision-log-max-mb" (mul $values.log.sizeGi 820) -}}
{{- end -}}
{{- if $values.tokenizer.volume -}}
{{- $_ = set $config "tokenizer" (print "/tokenizer/" $values.tokenizer.path | clean) -}}
{{- end -}}
{{- if $values.pool.apiKeySecret -}}
{{- $_ = set $config "pod-api-key-file" "/etc/picker/api-key/api-key" -}}
{{- end -}}

{{- $taken := dict
  "endpoints" "pool.matchLabels" "endpoints-file" "pool.matchLabels"
  "endpoint-selector" "pool.matchLabels" "endpoint-target-ports" "pool.targetPorts"
  "pool-name" "mode" "pool-namespace" "--namespace" "listen" "mode"
  "secret-file" "existingSecret" "pod-api-key-file" "pool.apiKeySecret"
  "cert-path" "gateway.tlsSecret" "drain-timeout" "drainSeconds" "decision-log" "log.storage"
  "bind" "" "grpc-port" "" "grpc-health-port" "" "metrics-port" "" "peer-port" ""
  "envoy-dir" "" "envoy-memory-mb" "envoy.resources" -}}
{{- range $spelling, $value := $values.settings -}}
{{- $key := $spelling | replace "_" "-" -}}
{{- if hasKey $taken $key -}}
{{- $instead := get $taken $key -}}
{{- fail (printf "the chart sets settings.%s itself%s" $key (empty $instead | ternary "" (print ": use " $instead))) -}}
{{- end -}}
{{- $_ = set $config $key $value -}}
{{- end -}}

{{- $shadow := get $config "shadow" -}}
{{- range $values.env -}}
{{- if eq (toString .name) "PICKER_SHADOW" -}}
{{- $shadow = .value -}}
{{- end -}}
{{- end -}}
{{- if not (has ($shadow | default "false" | toString | lower) (list "false" "f" "no" "n" "off" "0")) -}}
{{- fail "the chart cannot run in shadow mode: it sends requests where the picker says, and a shadow picker names no pod. See \"Shadow mode\" in docs/kubernetes.md" -}}
{{- end -}}
{{- toYaml $config -}}
{{- end -}}

{{/* The port on which pods dial the picker with their KV events, if they do. */}}
{{- define "picker.eventsPort" -}}
{{- get (include "picker.config" . | fromYaml) "kv-events-bind" | default "" | splitList ":" | last -}}
{{- end -}}
