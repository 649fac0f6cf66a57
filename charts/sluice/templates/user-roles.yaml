{{- /* Roles for people. Nothing binds them, and they are not aggregated: the right to delete data is granted on purpose. */}}
{{- range $role := list "viewer" "editor" "admin" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ include "sluice.roleKind" $ }}
metadata:
  {{- include "sluice.roleMetadata" (list $ $role) | nindent 2 }}
rules:
  # See what Sluice is doing.
  - apiGroups: [sluice.dev]
    resources: [storagepools, lifecyclepolicies, lifecyclepolicysets, lifecycleblockers, pooldecommissions, bucketmoves, poolrebalances]
    verbs: [get, list, watch]
  {{- if ne $role "viewer" }}
  # Expire and move data on the pools that an admin has set up.
  - apiGroups: [sluice.dev]
    resources: [lifecyclepolicies, lifecyclepolicysets, pooldecommissions, poolrebalances]
    verbs: [create, update, patch, delete]
  # Resolve blockers.
  - apiGroups: [sluice.dev]
    resources: [lifecycleblockers]
    verbs: [update, patch]
  {{- end }}
  {{- if eq $role "admin" }}
  # Whoever can write a StoragePool can aim the namespace's Secrets at an endpoint.
  - apiGroups: [sluice.dev]
    resources: [storagepools]
    verbs: [create, update, patch, delete]
  {{- end }}
{{- end }}
