{{- /* The metrics name every namespace's buckets. The kubelet's probes come from the pod's node, which no NetworkPolicy shuts out. */}}
{{- $values := .Values.networkPolicy | default dict }}
{{- if dig "enabled" true $values }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "sluice.metadata" . | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "sluice.selector" . | nindent 6 }}
      app.kubernetes.io/component: operator
  policyTypes: [Ingress]
  {{- /* A rule with an empty `from` would let everyone in. */}}
  {{- with $values.scrapeFrom }}
  ingress:
    - ports:
        - {port: http, protocol: TCP}
      from:
        {{- toYaml . | nindent 8 }}
  {{- end }}
{{- end }}
