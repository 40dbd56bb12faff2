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

{{/*
Where the log goes. A StatefulSet stops a pod before it starts the next, which with one replica is
an outage. So a lone replica has the plain claim, where its successor can start beside it.
*/}}
{{- define "picker.logStorage" -}}
{{- $most := (.Values.autoscaling).enabled | default false | ternary ((.Values.autoscaling).maxReplicas | default 6) .Values.replicas -}}
{{- and (eq .Values.log.storage "claimPerReplica") (eq (int $most) 1) | ternary "claim" .Values.log.storage -}}
{{- end -}}

{{- define "picker.kind" -}}
{{- eq (include "picker.logStorage" .) "claimPerReplica" | ternary "StatefulSet" "Deployment" -}}
{{- end -}}

{{/* A StatefulSet's name goes into a label of 63 characters, with a hash of up to 10. */}}
{{- define "picker.statefulSetName" -}}
{{- include "picker.name" . | trunc 52 | trimSuffix "-" -}}
{{- end -}}

{{- define "picker.workloadName" -}}
{{- include (eq (include "picker.kind" .) "StatefulSet" | ternary "picker.statefulSetName" "picker.name") . -}}
{{- end -}}

{{- define "picker.claimSpec" -}}
accessModes: [{{ .Values.log.accessMode }}]
{{- with .Values.log.storageClass }}
storageClassName: {{ quote . }}
{{- end }}
resources:
  requests:
    storage: {{ int .Values.log.sizeGi }}Gi
{{- end -}}

{{/* Annotations for an object that outlives the release, under Helm and under Argo CD. */}}
{{- define "picker.keep" -}}
helm.sh/resource-policy: keep
argocd.argoproj.io/sync-options: Prune=false,Delete=false
{{- end -}}

{{/* Not empty when the log's claim ties every replica to one node. */}}
{{- define "picker.onOneNode" -}}
{{- if and (eq (include "picker.logStorage" .) "claim") (eq .Values.log.accessMode "ReadWriteOnce") }}yes{{ end -}}
{{- end -}}

{{/* Not empty when the chart's network policy covers the vLLM pods. --reuse-values may lack `pool`. */}}
{{- define "picker.coversPool" -}}
{{- if and .Values.networkPolicy.enabled (dig "pool" true .Values.networkPolicy) }}yes{{ end -}}
{{- end -}}

{{/* Not empty when it closes their serving ports too, and not just those of KV events. */}}
{{- define "picker.closesPool" -}}
{{- if and (include "picker.coversPool" .) (ne (toString .Values.networkPolicy.pool) "events") }}yes{{ end -}}
{{- end -}}

{{/* Not empty when the gateway's pods carry Gateway API's label, in the Gateway's namespace. */}}
{{- define "picker.knowsGatewayPods" -}}
{{- if and .Values.gateway.name (has .Values.gateway.provider (list "istio" "kgateway" "agentgateway" "nginx")) }}yes{{ end -}}
{{- end -}}

{{- define "picker.scheme" -}}
{{- empty (.Values.listen).tlsSecret | ternary "http" "https" -}}
{{- end -}}

{{/* The files that both `picker envoy-config` and `picker serve` read. */}}
{{- define "picker.settingsMounts" }}
- {name: config, mountPath: /etc/picker/config, readOnly: true}
{{- if .Values.pool.apiKeySecret }}
- {name: api-key, mountPath: /etc/picker/api-key, readOnly: true}
{{- end }}
{{- if (.Values.listen).apiKeysSecret }}
- {name: client-keys, mountPath: /etc/picker/client-keys, readOnly: true}
{{- end }}
{{- include "picker.certificateMount" . }}
{{- include "picker.userMounts" . }}
{{- end -}}

{{- define "picker.certificateMount" -}}
{{- if (.Values.listen).tlsSecret }}
- {name: listen-tls, mountPath: /etc/picker/listen-tls, readOnly: true}
{{- end }}
{{- end -}}

{{- define "picker.userMounts" -}}
{{- range $name, $_ := .Values.volumes }}
- {name: mnt-{{ $name }}, mountPath: /mnt/{{ $name }}, readOnly: true}
{{- end }}
{{- end -}}
