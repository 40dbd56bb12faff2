{{/*
The most seconds for which these settings let the picker hold a request, given SOURCES as for
picker.setting. It is `longest_wait_s` of the picker's admission queue.

Only NGINX needs this check. Istio and Envoy AI Gateway set a message timeout (1,000 s and 300 s),
but Envoy starts that timer only outside full duplex.
*/}}
{{- define "picker.longestHold" -}}
{{- $hold := include "picker.seconds" (include "picker.setting" (list . "admission-wait")) | float64 -}}
{{- if include "picker.isGiven" (list . "queue-budget") -}}
{{- $timeout := 30 -}}
{{- if include "picker.isGiven" (list . "queue-timeout") -}}
{{- $timeout = include "picker.seconds" (include "picker.setting" (list . "queue-timeout")) -}}
{{- end -}}
{{- $hold = maxf $hold $timeout -}}
{{- end -}}
{{- if include "picker.setting" (list . "tpot-slo") -}}
{{- $hold = include "picker.seconds" (include "picker.setting" (list . "ttft-slo")) | mulf 3 | addf $hold -}}
{{- end -}}
{{- mulf $hold 1.01 | addf 1 -}}
{{- end -}}

{{/* A time such as 30, 500ms or 1m30s, in seconds. It is 0 for what is no time. */}}
{{- define "picker.seconds" -}}
{{- $units := dict "ms" 0.001 "" 1 "s" 1 "m" 60 "h" 3600 -}}
{{- $total := 0.0 -}}
{{- range regexFindAll "[0-9.]+ ?(ms|s|m|h)?" . -1 -}}
{{- $total = regexFind "[a-z]+" . | get $units | mulf (regexFind "[0-9.]+" .) | addf $total -}}
{{- end -}}
{{- $total -}}
{{- end -}}
