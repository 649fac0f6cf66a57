apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "sluice.metadata" . | nindent 2 }}
  {{- with (.Values.serviceAccount).annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ include "sluice.roleKind" . }}
metadata:
  {{- include "sluice.roleMetadata" (list . "operator") | nindent 2 }}
rules:
  # Watch what users ask for, and read it afresh before each batch of deletes.
  - apiGroups: [sluice.dev]
    resources: [storagepools, lifecyclepolicies, lifecyclepolicysets, pooldecommissions, poolrebalances]
    verbs: [get, list, watch]
  # Report conditions and progress.
  - apiGroups: [sluice.dev]
    resources:
      - storagepools/status
      - lifecyclepolicies/status
      - lifecyclepolicysets/status
      - pooldecommissions/status
      - poolrebalances/status
    verbs: [update]
  # Open blockers, watch for answers and act on them (there is no status subresource), and remove those long resolved.
  - apiGroups: [sluice.dev]
    resources: [lifecycleblockers]
    verbs: [list, watch, create, update, delete]
  # A PoolDecommission owns one BucketMove for each bucket, which has its checkpoint (there is no status subresource).
  - apiGroups: [sluice.dev]
    resources: [bucketmoves]
    verbs: [get, list, watch, create, update, delete]
  # A PoolRebalance owns one PoolDecommission for each bucket that it moves.
  - apiGroups: [sluice.dev]
    resources: [pooldecommissions]
    verbs: [create, patch]
  {{- if include "sluice.allowsPolicySets" . }}
  # A LifecyclePolicySet owns one LifecyclePolicy for each bucket.
  - apiGroups: [sluice.dev]
    resources: [lifecyclepolicies]
    verbs: [create, update, delete]
  {{- end }}
  # Find the bucket of a policy that names a claim.
  - apiGroups: [objectbucket.io]
    resources: [objectbucketclaims]
    verbs: [get]
  # Record transitions.
  - apiGroups: [events.k8s.io]
    resources: [events]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ include "sluice.roleKind" . }}Binding
metadata:
  {{- include "sluice.roleMetadata" (list . "operator") | nindent 2 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: {{ include "sluice.roleKind" . }}
  name: {{ include "sluice.name" . }}-operator
subjects:
  {{- include "sluice.subjects" . | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "sluice.metadata" . | nindent 2 }}
rules:
  # One Lease for each bucket keeps two replicas from working on it at once.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [get, list, watch, create, update, delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "sluice.metadata" . | nindent 2 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: {{ include "sluice.name" . }}
subjects:
  {{- include "sluice.subjects" . | nindent 2 }}
