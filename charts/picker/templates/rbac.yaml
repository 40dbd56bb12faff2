apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "picker.metadata" . | nindent 2 }}
automountServiceAccountToken: false
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "picker.metadata" . | nindent 2 }}
rules:
  # The pool's pods, and the picker's own replicas.
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch]
  - apiGroups: [llm-d.ai, inference.networking.x-k8s.io]
    resources: [inferenceobjectives, inferencemodelrewrites]
    verbs: [list, watch]
  {{- if not .Values.existingSecret }}
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [{{ include "picker.name" . }}-shared-secret]
    verbs: [get, patch]
  {{- end }}
  {{- if eq .Values.mode "gateway" }}
  - apiGroups: [inference.networking.k8s.io]
    resources: [inferencepools]
    resourceNames: [{{ include "picker.name" . }}]
    verbs: [list, watch]
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "picker.metadata" . | nindent 2 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: {{ include "picker.name" . }}
subjects:
  - kind: ServiceAccount
    name: {{ include "picker.name" . }}
    namespace: {{ .Release.Namespace | quote }}
