{{- $standalone := eq .Values.mode "standalone" }}
{{- $name := include "picker.name" . }}
{{- $storage := include "picker.logStorage" . -}}
{{- include "picker.checkCluster" . -}}
apiVersion: apps/v1
kind: {{ include "picker.kind" . }}
metadata:
  name: {{ include "picker.workloadName" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "picker.labels" . | nindent 4 }}
spec:
  {{- if not (.Values.autoscaling).enabled }}
  replicas: {{ int .Values.replicas }}
  {{- end }}
  {{- if eq $storage "claimPerReplica" }}
  serviceName: {{ $name }}
  # So that one pod that cannot start holds back no other. A rollout still takes one at a time.
  podManagementPolicy: Parallel
  volumeClaimTemplates:
    # It can never change, so it has no version label.
    - apiVersion: v1
      kind: PersistentVolumeClaim
      metadata:
        name: log
      spec:
        {{- include "picker.claimSpec" . | nindent 8 }}
  {{- else }}
  strategy:
    {{- if and (include "picker.onOneNode" .) (gt (int .Values.replicas) 1) }}
    # The claim's node may have no room for one more, and the other replicas serve meanwhile.
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
    {{- else }}
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
    {{- end }}
  {{- end }}
  selector:
    matchLabels:
      {{- include "picker.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "picker.labels" . | nindent 8 }}
      annotations:
        {{- /* A running picker takes up a new policy, which is its kill switch. */}}
        picker/config-hash: {{ omit (include "picker.config" . | fromYaml) "policy" | toYaml | sha256sum | quote }}
        kubectl.kubernetes.io/default-container: picker
        {{- with .Values.podAnnotations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    spec:
      serviceAccountName: {{ $name }}
      # A Service named picker-metrics would set PICKER_METRICS_PORT.
      enableServiceLinks: false
      terminationGracePeriodSeconds: {{ add .Values.drainSeconds 15 }}
      securityContext:
        {{- include "picker.podSecurity" . | nindent 8 }}
      {{- include "picker.placement" . | indent 6 }}
      {{- if include "picker.onOneNode" . }}
      # The claim attaches to one node, so a second pod would wait for ever on another.
      affinity:
        podAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels:
                  {{- include "picker.selector" . | nindent 18 }}
      {{- else }}
      topologySpreadConstraints:
        {{- range list "kubernetes.io/hostname" "topology.kubernetes.io/zone" }}
        - topologyKey: {{ . }}
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          {{- if ne $storage "claimPerReplica" }}
          # Or the pods that a rollout is about to remove would count.
          matchLabelKeys: [pod-template-hash]
          {{- end }}
          labelSelector:
            matchLabels:
              {{- include "picker.selector" $ | nindent 14 }}
        {{- end }}
      {{- end }}
      {{- if or $standalone (not .Values.existingSecret) }}
      initContainers:
        {{- if $standalone }}
        {{- include "picker.sidecar" . | nindent 8 }}
        {{- end }}
        {{- if not .Values.existingSecret }}
        - name: secret
          {{- include "picker.image" . | nindent 10 }}
          command:
            - python3
            - -c
            - |
              {{- .Files.Get "files/share_secret.py" | nindent 14 }}
            - /api/v1/namespaces/{{ .Release.Namespace }}/secrets/{{ $name }}-shared-secret
            - /var/run/secrets/kubernetes.io/serviceaccount
            - /etc/picker/earlier-secret/secret
            - /etc/picker/secret/secret
          terminationMessagePolicy: FallbackToLogsOnError
          resources:
            {{- toYaml .Values.resources | nindent 12 }}
          securityContext:
            {{- include "picker.containerSecurity" . | nindent 12 }}
          volumeMounts:
            - {name: token, mountPath: /var/run/secrets/kubernetes.io/serviceaccount, readOnly: true}
            - {name: earlier-secret, mountPath: /etc/picker/earlier-secret, readOnly: true}
            - {name: secret, mountPath: /etc/picker/secret}
        {{- end }}
      {{- end }}
      containers:
        - name: picker
          {{- include "picker.image" . | nindent 10 }}
          command: [picker, serve, --config, /etc/picker/config/picker.yaml]
          {{- $offline := list (dict "name" "HF_HUB_OFFLINE" "value" "1") }}
          {{- with concat (empty .Values.tokenizer.volume | ternary list $offline) .Values.env }}
          env:
            {{- toYaml . | nindent 12 }}
          {{- end }}
          ports:
            - {name: grpc-ext-proc, containerPort: 9002}
            - {name: grpc-health, containerPort: 9003}
            - {name: tcp-peers, containerPort: 9004}
            - {name: http-metrics, containerPort: 9090}
          startupProbe:
            httpGet: {path: /healthz, port: http-metrics}
            periodSeconds: 1
            timeoutSeconds: 5
            failureThreshold: 120
          readinessProbe:
            httpGet: {path: /readyz, port: http-metrics}
            periodSeconds: 2
            timeoutSeconds: 5
          # Patient: a restart cuts every open stream, and makes overload worse.
          livenessProbe:
            httpGet: {path: /healthz, port: http-metrics}
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 6
          lifecycle:
            preStop:
              exec:
                {{- if $standalone }}
                command: [python3, -c, {{ .Files.Get "files/release_clients.py" | quote }}]
                {{- else }}
                # Until gateways have seen this pod leave the Service.
                command: [sleep, "5"]
                {{- end }}
          resources:
            {{- toYaml .Values.resources | nindent 12 }}
          securityContext:
            {{- include "picker.containerSecurity" . | nindent 12 }}
          volumeMounts:
            - {name: secret, mountPath: /etc/picker/secret, readOnly: true}
            - {name: token, mountPath: /var/run/secrets/kubernetes.io/serviceaccount, readOnly: true}
            - {name: tmp, mountPath: /tmp}
            {{- if $standalone }}
            - {name: envoy, mountPath: /run/envoy}
            {{- end }}
            {{- if ne .Values.log.storage "none" }}
            - {name: log, mountPath: /var/log/picker}
            {{- end }}
            {{- if .Values.tokenizer.volume }}
            - {name: tokenizer, mountPath: /tokenizer, readOnly: true}
            {{- end }}
            {{- if .Values.gateway.tlsSecret }}
            - {name: tls, mountPath: /etc/picker/tls, readOnly: true}
            {{- end }}
            {{- include "picker.settingsMounts" . | indent 12 }}
      volumes:
        - name: config
          configMap: {name: {{ $name }}}
        {{- with .Values.existingSecret }}
        - name: secret
          secret:
            secretName: {{ quote . }}
            items: [{key: secret, path: secret}]
        {{- else }}
        - name: secret
          emptyDir: {medium: Memory}
        # Where charts up to 0.2.0 kept the secret.
        - name: earlier-secret
          secret: {secretName: {{ $name }}, optional: true, items: [{key: secret, path: secret}]}
        {{- end }}
        # Mounted by hand, so that the container that faces clients has no token.
        - name: token
          projected:
            sources:
              - serviceAccountToken: {path: token}
              - configMap: {name: kube-root-ca.crt}
        - name: tmp
          emptyDir: {}
        {{- if $standalone }}
        # In memory, so that Envoy still gets its pod list when the node's disk is full.
        - name: envoy
          emptyDir: {medium: Memory}
        {{- end }}
        {{- if eq $storage "claim" }}
        - name: log
          persistentVolumeClaim: {claimName: {{ $name }}}
        {{- else if eq $storage "emptyDir" }}
        - name: log
          emptyDir: {sizeLimit: {{ int .Values.log.sizeGi }}Gi}
        {{- end }}
        {{- with .Values.tokenizer.volume }}
        - name: tokenizer
          {{- toYaml . | nindent 10 }}
        {{- end }}
        {{- with .Values.pool.apiKeySecret }}
        - name: api-key
          secret:
            secretName: {{ quote . }}
            items: [{key: api-key, path: api-key}]
        {{- end }}
        {{- with (.Values.listen).apiKeysSecret }}
        - name: client-keys
          secret:
            secretName: {{ quote . }}
            items: [{key: api-keys, path: api-keys}]
        {{- end }}
        {{- with (.Values.listen).tlsSecret }}
        - name: listen-tls
          secret: {secretName: {{ quote . }}}
        {{- end }}
        {{- with .Values.gateway.tlsSecret }}
        - name: tls
          secret: {secretName: {{ quote . }}}
        {{- end }}
        {{- range $name, $source := .Values.volumes }}
        - name: mnt-{{ $name }}
          {{- toYaml $source | nindent 10 }}
        {{- end }}
