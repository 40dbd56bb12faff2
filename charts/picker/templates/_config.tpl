{{/* The file for `picker serve --config`: the chart's own settings, and then the user's. */}}
{{- define "picker.config" -}}
{{- $values := .Values -}}
{{- $config := dict "pool-namespace" .Release.Namespace -}}
{{- $_ := set $config "secret-file" "/etc/picker/secret/secret" -}}
{{- $_ = set $config "drain-timeout" (int $values.drainSeconds) -}}
{{- /* Beside a selector it is only the name that objectives and rewrites refer to. */ -}}
{{- $_ = set $config "pool-name" (include "picker.name" .) -}}

{{- if eq $values.mode "gateway" -}}
{{- if or ($values.listen).apiKeysSecret ($values.listen).tlsSecret $values.networkPolicy.clients -}}
{{- fail "listen values and networkPolicy.clients are for mode=standalone: a gateway takes the clients itself" -}}
{{- end -}}
{{- if $values.gateway.tlsSecret -}}
{{- $_ = set $config "cert-path" "/etc/picker/tls" -}}
{{- end -}}
{{- if eq $values.gateway.provider "istio" -}}
{{- $_ = set $config "fallback-list" true -}}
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
{{- if ($values.listen).apiKeysSecret -}}
{{- $_ = set $config "api-keys-file" "/etc/picker/client-keys/api-keys" -}}
{{- end -}}
{{- if ($values.listen).tlsSecret -}}
{{- $_ = set $config "listen-cert-path" "/etc/picker/listen-tls" -}}
{{- end -}}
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
  "api-keys-file" "listen.apiKeysSecret" "listen-cert-path" "listen.tlsSecret"
  "bind" "" "grpc-port" "" "grpc-health-port" "" "metrics-port" "" "peer-port" ""
  "workers" "replicas" "envoy-dir" "" "envoy-memory-mb" "envoy.resources" -}}
{{- range $spelling, $value := $values.settings -}}
{{- $key := $spelling | replace "_" "-" -}}
{{- if hasKey $taken $key -}}
{{- $instead := get $taken $key -}}
{{- fail (printf "the chart sets settings.%s itself%s" $key (empty $instead | ternary "" (print ": use " $instead))) -}}
{{- end -}}
{{- $_ = set $config $key $value -}}
{{- end -}}

{{- $sources := dict "config" $config "env" $values.env -}}
{{- include "picker.checkShadow" (list . $sources) -}}
{{- if and (eq $values.mode "standalone") (include "picker.isOn" (list $sources "isolate-tenants")) -}}
{{- $keys := include "picker.setting" (list $sources "api-keys-file") -}}
{{- $header := include "picker.setting" (list $sources "tenant-header") -}}
{{- if not (or $keys $header (include "picker.isOn" (list $sources "trust-client-headers"))) -}}
{{- fail "isolate-tenants needs a way to tell tenants apart: set listen.apiKeysSecret or, behind a proxy that names the tenant, settings.tenant-header or settings.trust-client-headers" -}}
{{- end -}}
{{- end -}}
{{- toYaml $config -}}
{{- end -}}

{{/* A setting's value, given (list SOURCES NAME). As in the picker, a variable wins over the file. */}}
{{- define "picker.setting" -}}
{{- $sources := first . -}}
{{- $variable := print "PICKER_" (last . | upper | replace "-" "_") -}}
{{- $value := get $sources.config (last .) -}}
{{- range $sources.env -}}
{{- if eq (toString .name) $variable -}}
{{- /* What valueFrom gives cannot be seen from here, so it counts as set, and as on. */ -}}
{{- $value = .valueFrom | empty | ternary (.value | default $value) "unknown" -}}
{{- end -}}
{{- end -}}
{{- $value | default "" -}}
{{- end -}}

{{/* Not empty when a boolean setting is on. It takes what picker.setting takes. */}}
{{- define "picker.isOn" -}}
{{- if not (has (include "picker.setting" . | trim | lower) (list "" "false" "f" "no" "n" "off" "0")) }}yes{{ end -}}
{{- end -}}

{{/* Not empty when a setting has a value, even 0 or false. It takes what picker.setting takes. */}}
{{- define "picker.isGiven" -}}
{{- if or (include "picker.setting" .) (has (get (first .).config (last .) | toString) (list "0" "false")) }}yes{{ end -}}
{{- end -}}

{{/* Not empty when the ext-proc port has no TLS. */}}
{{- define "picker.isPlain" -}}
{{- $setting := list (dict "config" (include "picker.config" . | fromYaml) "env" .Values.env) "secure-serving" -}}
{{- if and (include "picker.isGiven" $setting) (not (include "picker.isOn" $setting)) }}yes{{ end -}}
{{- end -}}

{{/* What the gateway does with a request while the picker is away. */}}
{{- define "picker.failureMode" -}}
{{- $sources := dict "config" (include "picker.config" . | fromYaml) "env" .Values.env -}}
{{- if not (include "picker.isOn" (list $sources "isolate-tenants")) -}}
{{- .Values.gateway.failureMode | default "FailOpen" -}}
{{- else if eq (toString .Values.gateway.failureMode) "FailOpen" -}}
{{- fail "isolate-tenants needs gateway.failureMode=FailClose: with FailOpen, requests reach the pods unsalted while the picker is away, and tenants share a cache" -}}
{{- else -}}
FailClose
{{- end -}}
{{- end -}}

{{/* The port on which pods dial the picker with their KV events, if they do. */}}
{{- define "picker.eventsPort" -}}
{{- get (include "picker.config" . | fromYaml) "kv-events-bind" | default "" | splitList ":" | last -}}
{{- end -}}
