# Lets the operator read this namespace's Secrets and keep ConfigMaps in it. The chart's poolNamespaces does the same.
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: sluice-pool-access
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: sluice-pools
subjects:
  - kind: ServiceAccount
    name: sluice
    namespace: sluice-system
