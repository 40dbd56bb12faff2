apiVersion: v1
kind: Service
metadata:
  {{- include "picker.metadata" . | nindent 2 }}
spec:
  selector:
    {{- include "picker.selector" . | nindent 4 }}
  ports:
    {{- /* In shadow mode the user's own Envoy may send the picker its copies. */}}
    {{- if or (eq .Values.mode "gateway") (include "picker.isShadow" .) }}
    - name: grpc-ext-proc
      port: 9002
      appProtocol: kubernetes.io/h2c
    {{- end }}
    {{- if eq .Values.mode "standalone" }}
    # By number: older clusters do not resolve the port names of a sidecar.
    - name: {{ include "picker.scheme" . }}
      port: 8080
    {{- end }}
    - name: http-metrics
      port: 9090
    {{- with include "picker.eventsPort" . }}
    - name: tcp-kv-events
      port: {{ . }}
    {{- end }}
