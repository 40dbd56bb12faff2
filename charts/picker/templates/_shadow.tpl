{{/* Not empty when the picker only watches the user's own balancer. */}}
{{- define "picker.isShadow" -}}
{{- $sources := dict "config" (include "picker.config" . | fromYaml) "env" .Values.env -}}
{{- include "picker.isOn" (list $sources "shadow") -}}
{{- end -}}

{{/* Refuses a shadow mode that could see or keep nothing. It takes (list CONTEXT SOURCES). */}}
{{- define "picker.checkShadow" -}}
{{- $root := first . -}}
{{- $values := $root.Values -}}
{{- $upstream := include "picker.setting" (list (last .) "shadow-upstream") -}}
{{- $own := printf "^(http://)?%s(\\.%s(\\.svc[^:]*)?)?:" (include "picker.name" $root) $root.Release.Namespace -}}
{{- if not (include "picker.isOn" (list (last .) "shadow")) -}}
{{- else if eq (include "picker.setting" (list (last .) "shadow")) "unknown" -}}
{{- fail "the chart makes other objects in shadow mode, so it must see the value: use settings.shadow in place of PICKER_SHADOW's valueFrom" -}}
{{- else if include "picker.isOn" (list (last .) "isolate-tenants") -}}
{{- fail "isolate-tenants has to change requests, which shadow mode never does" -}}
{{- else if eq $values.log.storage "none" -}}
{{- fail "shadow mode makes its forecast from the decision log: choose another log.storage" -}}
{{- else if eq $values.mode "standalone" -}}
{{- if regexMatch $own $upstream -}}
{{- fail "settings.shadow-upstream is the picker's own Service: name the balancer that clients use today" -}}
{{- end -}}
{{- else if $upstream -}}
{{- fail "settings.shadow-upstream is for mode=standalone: a gateway keeps its own routes" -}}
{{- else if not (has $values.gateway.provider (list "istio" "other")) -}}
{{- fail (printf "the chart cannot have %s send the picker copies. Watch with mode=standalone and settings.shadow-upstream: see docs/guides/shadow-mode.md" $values.gateway.provider) -}}
{{- else if and (eq $values.gateway.provider "istio") (not $values.gateway.name) -}}
{{- fail "shadow mode needs gateway.name, the Gateway to watch" -}}
{{- end -}}
{{- end -}}
