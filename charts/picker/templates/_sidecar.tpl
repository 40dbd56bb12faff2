{{- define "picker.sidecar" -}}
- name: envoy-config
  {{- include "picker.image" . | nindent 2 }}
  command:
    - sh
    - -c
    - |
      any=`python3 -c 'import socket; print("[::]" if socket.has_dualstack_ipv6() else "0.0.0.0")'`
      picker envoy-config --config /etc/picker/config/picker.yaml \
        --envoy-memory-mb `expr "${ENVOY_LIMIT_MB:-1024}" \* 3 / 4` \
        --listen "$any:8080" > /run/envoy/envoy.yaml
  env:
    - name: ENVOY_LIMIT_MB
      valueFrom:
        resourceFieldRef: {containerName: envoy, resource: limits.memory, divisor: 1Mi}
    {{- with .Values.env }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
  resources:
    {{- toYaml .Values.resources | nindent 4 }}
  securityContext:
    {{- include "picker.containerSecurity" . | nindent 4 }}
  volumeMounts:
    - {name: envoy, mountPath: /run/envoy}
    {{- include "picker.settingsMounts" . | indent 4 }}
# The kubelet stops a native sidecar only after the picker has drained and exited.
- name: envoy
  restartPolicy: Always
  image: {{ .Values.envoy.image | quote }}
  args:
    - --config-path
    - /run/envoy/envoy.yaml
    - --config-yaml
    - "admin: {address: {pipe: {path: /run/envoy/admin}}}"
    - --disable-hot-restart
    # By default it starts a worker for each core of the node.
    - --concurrency
    - "2"
    - --log-level
    - warn
  ports:
    - {name: {{ include "picker.scheme" . }}, containerPort: 8080}
  startupProbe:
    tcpSocket: {port: 8080}
    periodSeconds: 1
    failureThreshold: 60
  readinessProbe:
    tcpSocket: {port: 8080}
    periodSeconds: 2
  resources:
    {{- toYaml .Values.envoy.resources | nindent 4 }}
  securityContext:
    {{- include "picker.containerSecurity" . | nindent 4 }}
  volumeMounts:
    - {name: envoy, mountPath: /run/envoy}
    {{- include "picker.certificateMount" . | indent 4 }}
    {{- include "picker.userMounts" . | indent 4 }}
{{- end -}}
