{{- with .Values.monitoring.serviceMonitor }}
{{- if .enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- include "sluice.metadata" $ | fromYaml | merge (dict "labels" (deepCopy .labels)) | toYaml | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "sluice.selector" $ | nindent 6 }}
  {{- with $.Values.gateways }}
  {{- $namespaces := list $.Release.Namespace }}
  {{- range . }}
  {{- $namespaces = append $namespaces (.namespace | default $.Release.Namespace) }}
  {{- end }}
  namespaceSelector:
    matchNames: {{ uniq $namespaces | toJson }}
  {{- end }}
  endpoints:
    - port: http
      interval: {{ .interval }}
      # `namespace` is then the resource's, and not the operator's.
      honorLabels: true
{{- end }}
{{- end }}
{{- with .Values.monitoring.alerts }}
{{- if .enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "sluice.metadata" $ | fromYaml | merge (dict "labels" (deepCopy .labels)) | toYaml | nindent 2 }}
spec:
  {{- $.Files.Get "files/alerts.yaml" | nindent 2 }}
{{- end }}
{{- end }}
{{- with .Values.monitoring.dashboard }}
{{- if .enabled }}
{{- $own := dict "name" (printf "%s-dashboard" (include "sluice.name" $)) "labels" (deepCopy .labels) }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "sluice.metadata" $ | fromYaml | merge $own | toYaml | nindent 2 }}
data:
  sluice.json: |
    {{- $.Files.Get "files/dashboard.json" | nindent 4 }}
{{- end }}
{{- end }}
