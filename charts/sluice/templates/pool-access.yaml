{{- /* Rights on Secrets and ConfigMaps. They hold only where they are bound. */}}
{{- $name := printf "%s-pools" (include "sluice.name" .) }}
{{- $namespaces := .Values.poolNamespaces | default (list (.Values.watchNamespace | default .Release.Namespace)) }}
{{- if and .Values.watchNamespace (without $namespaces .Values.watchNamespace) }}
{{- fail "poolNamespaces names a namespace other than watchNamespace, which the operator would not watch" }}
{{- end }}
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ include "sluice.roleKind" . }}
metadata:
  {{- include "sluice.roleMetadata" (list . "pools") | nindent 2 }}
rules:
  # Read the credentials and certificates that a StoragePool names. Without list, no other Secret can be discovered.
  - apiGroups: [""]
    resources: [secrets]
    verbs: [get]
  # Keep checkpoints and copies of quarantines, and read a pool's CA bundle.
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [get, list, create, update, delete]
{{- if and .Values.poolsInAllNamespaces (not .Values.watchNamespace) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  {{- include "sluice.roleMetadata" (list . "pools") | nindent 2 }}
{{ include "sluice.poolBinding" . }}
{{- else }}
{{- range $namespaces }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "sluice.namedMetadata" (list $ $name .) | nindent 2 }}
{{ include "sluice.poolBinding" $ }}
{{- end }}
{{- end }}
