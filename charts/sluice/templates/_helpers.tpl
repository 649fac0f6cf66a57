{{- define "sluice.name" -}}
{{- contains "sluice" .Release.Name | ternary .Release.Name (printf "%s-sluice" .Release.Name) -}}
{{- end }}

{{- define "sluice.selector" -}}
app.kubernetes.io/name: sluice
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "sluice.labels" -}}
{{ include "sluice.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
{{- end }}

{{/* The metadata of a resource in the release's namespace. */}}
{{- define "sluice.metadata" -}}
{{ include "sluice.namedMetadata" (list . (include "sluice.name" .) .Release.Namespace) }}
{{- end }}

{{/* Takes (list $ name namespace). */}}
{{- define "sluice.namedMetadata" -}}
name: {{ index . 1 }}
namespace: {{ last . | quote }}
labels:
  {{- include "sluice.labels" (first .) | nindent 2 }}
{{- end }}

{{/* Rights over the watched resources are a Role in namespaced mode, and a ClusterRole otherwise. */}}
{{- define "sluice.roleKind" -}}
{{- empty .Values.watchNamespace | ternary "ClusterRole" "Role" -}}
{{- end }}

{{/* The metadata of such a role or its binding. Takes (list $ suffix). */}}
{{- define "sluice.roleMetadata" -}}
{{- $root := first . -}}
name: {{ include "sluice.name" $root }}-{{ last . }}
{{- with $root.Values.watchNamespace }}
namespace: {{ quote . }}
{{- end }}
labels:
  {{- include "sluice.labels" $root | nindent 2 }}
{{- end }}

{{- define "sluice.subjects" -}}
- kind: ServiceAccount
  name: {{ include "sluice.name" . }}
  namespace: {{ .Release.Namespace | quote }}
{{- end }}

{{/* Empty if not. Values that are reused from a release before this one lack the key. */}}
{{- define "sluice.allowsPolicySets" -}}
{{- if ne (toString .Values.allowPolicySets) "false" }}true{{ end -}}
{{- end }}

{{/* Gives the operator the rights of pool-access.yaml. */}}
{{- define "sluice.poolBinding" -}}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: {{ include "sluice.roleKind" . }}
  name: {{ include "sluice.name" . }}-pools
subjects:
  {{- include "sluice.subjects" . | nindent 2 }}
{{- end }}
