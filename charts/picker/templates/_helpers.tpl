{{/* Short enough for a suffix. A Service's name starts with a letter and has no dots. */}}
{{- define "picker.name" -}}
{{- $name := contains "picker" .Release.Name | ternary .Release.Name (print .Release.Name "-picker") -}}
{{- if regexMatch "^[0-9]" $name -}}
{{- $name = print "picker-" .Release.Name -}}
{{- end -}}
{{- $name | replace "." "-" | trunc 56 | trimSuffix "-" -}}
{{- end -}}

{{- define "picker.selector" -}}
app.kubernetes.io/name: picker
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{- define "picker.labels" -}}
{{ include "picker.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end -}}

{{- define "picker.metadata" -}}
name: {{ include "picker.name" . }}
namespace: {{ .Release.Namespace | quote }}
labels:
  {{- include "picker.labels" . | nindent 2 }}
{{- end -}}

{{- define "picker.image" -}}
image: {{ printf "%s:%s" .Values.image.repository (include "picker.text" (.Values.image.tag | default .Chart.AppVersion)) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end -}}

{{/* A values file's numbers are floats, which would print as 2.0260101e+07. */}}
{{- define "picker.text" -}}
{{- kindIs "float64" . | ternary (int64 .) . -}}
{{- end -}}

{{- define "picker.poolLabels" -}}
{{- $labels := dict -}}
{{- range $key, $value := .Values.pool.matchLabels | default (dict "app" "vllm") -}}
{{- $_ := set $labels $key (include "picker.text" $value) -}}
{{- end -}}
{{- toYaml $labels -}}
{{- end -}}

{{- define "picker.poolSelector" -}}
{{- $pairs := list -}}
{{- range $key, $value := include "picker.poolLabels" . | fromYaml -}}
{{- $pairs = append $pairs (printf "%s=%s" $key $value) -}}
{{- end -}}
{{- join "," $pairs -}}
{{- end -}}

{{- define "picker.podSecurity" -}}
{{- $restricted := dict "runAsNonRoot" true "seccompProfile" (dict "type" "RuntimeDefault") -}}
{{- mergeOverwrite $restricted (.Values.podSecurityContext | default dict) | toYaml -}}
{{- end -}}

{{- define "picker.containerSecurity" -}}
allowPrivilegeEscalation: false
readOnlyRootFilesystem: true
capabilities:
  drop: [ALL]
{{- end -}}

{{- define "picker.placement" -}}
{{- range $key := list "imagePullSecrets" "nodeSelector" "tolerations" }}
{{- with get $.Values $key }}
{{ dict $key . | toYaml }}
{{- end }}
{{- end }}
{{- end -}}

{{/* Not empty when the log's claim ties every replica to one node. */}}
{{- define "picker.onOneNode" -}}
{{- if and (eq .Values.log.storage "claim") (eq .Values.log.accessMode "ReadWriteOnce") }}yes{{ end -}}
{{- end -}}

{{- define "picker.userMounts" -}}
{{- range $name, $_ := .Values.volumes }}
- {name: mnt-{{ $name }}, mountPath: /mnt/{{ $name }}, readOnly: true}
{{- end }}
{{- end -}}
