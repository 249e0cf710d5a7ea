{{- $name := include "lorakeet.name" . }}
{{- range $component := list "operator" "router" "agent" }}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "lorakeet.metadata" (list $ $component (printf "-%s" $component)) | nindent 2 }}
  {{- with get ($.Values.serviceAccountAnnotations | default dict) $component }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
automountServiceAccountToken: {{ eq $component "operator" }}
---
{{- end }}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}-operator
  labels:
    {{- include "lorakeet.labels" (list . "operator") | nindent 4 }}
rules:
  - {apiGroups: [lorakeet.dev], resources: [adapters], verbs: [get, list, watch]}
  - {apiGroups: [lorakeet.dev], resources: [adapters/status], verbs: [update]}
  - {apiGroups: [""], resources: [events], verbs: [create]}
  # Its uid tells this installation's archive from another's.
  - apiGroups: [apiextensions.k8s.io]
    resources: [customresourcedefinitions]
    resourceNames: [adapters.lorakeet.dev]
    verbs: [get]
  # For an agent's zone.
  - {apiGroups: [""], resources: [nodes], verbs: [get]}
  {{- if .Values.operator.readSecrets }}
  - {apiGroups: [""], resources: [secrets], verbs: [list, watch]}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $name }}-operator
  labels:
    {{- include "lorakeet.labels" (list . "operator") | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $name }}-operator}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}-operator, namespace: {{ .Release.Namespace | quote }}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "lorakeet.metadata" (list . "operator" "-operator") | nindent 2 }}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [list, watch]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [{{ $name }}]
    verbs: [get, update]
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [{{ $name }}-overrides]
    verbs: [get, update]
  {{- with include "lorakeet.generatedSecrets" . | fromJsonArray }}
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [{{ range . }}{{ $name }}-{{ . }}, {{ end }}]
    verbs: [get, update]
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "lorakeet.metadata" (list . "operator" "-operator") | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}-operator}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}-operator, namespace: {{ .Release.Namespace | quote }}}
---
# Not adapters/status: whoever writes that chooses which files are served.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}-adapter-editor
  labels:
    {{- include "lorakeet.labels" (list . "tenant") | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-admin: "true"
    rbac.authorization.k8s.io/aggregate-to-edit: "true"
rules:
  - apiGroups: [lorakeet.dev]
    resources: [adapters]
    verbs: [get, list, watch, create, update, patch, delete, deletecollection]
  - {apiGroups: [lorakeet.dev], resources: [adapters/scale], verbs: [get, update, patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}-adapter-viewer
  labels:
    {{- include "lorakeet.labels" (list . "tenant") | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-view: "true"
rules:
  - {apiGroups: [lorakeet.dev], resources: [adapters], verbs: [get, list, watch]}
  - {apiGroups: [lorakeet.dev], resources: [adapters/scale, adapters/status], verbs: [get]}
