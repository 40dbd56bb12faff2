{{/*
Refuses an install or upgrade that would cut off running traffic. These checks read the cluster, but
no manifest depends on what they find. `helm template` sees no cluster, and passes them all.
*/}}
{{- define "picker.checkCluster" -}}
{{- $policy := .Values.networkPolicy -}}
{{- $problems := list -}}
{{- if .Release.IsUpgrade -}}
{{- $problems = append $problems (include "picker.checkReplacedWorkload" .) -}}
{{- if and $policy.enabled (not $policy.from) (not $policy.clients) (not (include "picker.knowsGatewayPods" .)) -}}
{{- $problems = append $problems (include "picker.checkOpenPolicy" .) -}}
{{- end -}}
{{- else if and (include "picker.closesPool" .) (or (not $policy.from) (include "picker.isShadow" .)) -}}
{{- $problems = append $problems (include "picker.checkPoolClients" .) -}}
{{- end -}}
{{- with compact $problems -}}
{{- fail (join "\n" .) -}}
{{- end -}}
{{- end -}}

{{/* The release's running workload, if it is not of the kind that these values make. */}}
{{- define "picker.replacedWorkload" -}}
{{- if not .Release.IsUpgrade -}}
{{- else if eq (include "picker.kind" .) "StatefulSet" -}}
{{- lookup "apps/v1" "Deployment" .Release.Namespace (include "picker.name" .) | toYaml -}}
{{- else -}}
{{- lookup "apps/v1" "StatefulSet" .Release.Namespace (include "picker.statefulSetName" .) | toYaml -}}
{{- end -}}
{{- end -}}

{{/* Helm deletes the old workload at once, before a pod of the new one is Ready. */}}
{{- define "picker.checkReplacedWorkload" -}}
{{- $old := include "picker.replacedWorkload" . | fromYaml -}}
{{- $isKept := eq (dig "metadata" "annotations" "helm.sh/resource-policy" "" $old) "keep" -}}
{{- if and (dig "status" "readyReplicas" 0 $old) (not $isKept) (int .Values.replicas) -}}
{{- $target := printf "-n %s %s/%s" .Release.Namespace (lower $old.kind) $old.metadata.name -}}
These values replace the {{ $old.kind }} with a {{ include "picker.kind" . }}. So that the old pods serve until the new ones are Ready, run
  kubectl annotate {{ $target }} helm.sh/resource-policy=keep
then upgrade again, and once the new pods are Ready run
  kubectl delete {{ $target }}
{{- end -}}
{{- end -}}

{{/* Charts up to 0.2.0 admitted anyone by default, so their clients are named nowhere. */}}
{{- define "picker.checkOpenPolicy" -}}
{{- $name := include "picker.name" . -}}
{{- $isOpen := false -}}
{{- range lookup "networking.k8s.io/v1" "NetworkPolicy" .Release.Namespace $name | dig "spec" "ingress" list -}}
{{- $isOpen = or $isOpen (empty .from) -}}
{{- end -}}
{{- if and $isOpen (lookup "apps/v1" "Deployment" .Release.Namespace $name | dig "status" "readyReplicas" 0) -}}
The running network policy admits anyone, and the new one would cut off its clients. List them in networkPolicy.{{ eq .Values.mode "gateway" | ternary "from" "clients" }}, and in networkPolicy.from whatever reads metrics or dials the vLLM pods, such as a gateway.
{{- end -}}
{{- end -}}

{{/* The first policy to select a pod shuts out all whom it does not name. */}}
{{- define "picker.checkPoolClients" -}}
{{- $namespace := .Release.Namespace -}}
{{- $routes := dict -}}
{{- range (lookup "v1" "Service" $namespace "").items -}}
{{- $_ := set $routes (print "Service " .metadata.name) .spec.selector -}}
{{- end -}}
{{- if and (eq .Values.mode "gateway") (.Capabilities.APIVersions.Has "inference.networking.k8s.io/v1/InferencePool") -}}
{{- range (lookup "inference.networking.k8s.io/v1" "InferencePool" $namespace "").items -}}
{{- $_ := set $routes (print "InferencePool " .metadata.name) (dig "spec" "selector" "matchLabels" dict .) -}}
{{- end -}}
{{- end -}}
{{- $policies := (lookup "networking.k8s.io/v1" "NetworkPolicy" $namespace "").items -}}
{{- $pool := include "picker.poolLabels" . | fromYaml -}}
{{- $cut := list -}}
{{- range $pod := (lookup "v1" "Pod" $namespace "").items -}}
{{- $isOpen := and (eq (dig "status" "phase" "" $pod) "Running") (include "picker.selects" (list $pool $pod)) -}}
{{- range $policies -}}
{{- $selector := .spec.podSelector | default dict -}}
{{- if and (has "Ingress" .spec.policyTypes) (not $selector.matchExpressions) (include "picker.selects" (list $selector.matchLabels $pod)) -}}
{{- $isOpen = false -}}
{{- end -}}
{{- end -}}
{{- range $route, $labels := $routes -}}
{{- if and $isOpen $labels (include "picker.selects" (list $labels $pod)) -}}
{{- $cut = append $cut $route -}}
{{- end -}}
{{- end -}}
{{- end -}}
{{- with uniq $cut -}}
The network policy would cut off whatever reaches the vLLM pods through {{ join " and " . }}. {{ if include "picker.isShadow" $ }}Shadow mode must change nothing, so{{ else }}List those clients in networkPolicy.from, or{{ end }} set networkPolicy.pool=events until they have moved to the picker.
{{- end -}}
{{- end -}}

{{/* Not empty when a pod has all of these labels. It takes (list LABELS POD). */}}
{{- define "picker.selects" -}}
{{- $has := (last .).metadata.labels | default dict -}}
{{- $all := true -}}
{{- range $key, $value := first . -}}
{{- $all = and $all (hasKey $has $key) (eq (get $has $key) (toString $value)) -}}
{{- end -}}
{{- if $all }}yes{{ end -}}
{{- end -}}
