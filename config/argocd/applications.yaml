# Replace the repository and the image with your own.
apiVersion: argoproj.io/v1alpha1
kind: Application
metadata:
  name: sluice
  namespace: argocd
spec:
  project: default
  source:
    repoURL: https://git.example.com/platform/sluice.git
    targetRevision: main
    path: charts/sluice
    helm:
      valuesObject:
        replicaCount: 2
        image:
          repository: registry.example.com/sluice
  destination:
    server: https://kubernetes.default.svc
    namespace: sluice-system
  syncPolicy:
    automated: {selfHeal: true}
    syncOptions: [CreateNamespace=true, ServerSideApply=true]
---
apiVersion: argoproj.io/v1alpha1
kind: Application
metadata:
  name: sluice-resources
  namespace: argocd
spec:
  project: default
  source:
    repoURL: https://git.example.com/platform/sluice.git
    targetRevision: main
    # Its access.yaml lets the operator read the Secrets of the destination's namespace.
    path: config/samples
  destination:
    server: https://kubernetes.default.svc
    namespace: storage
  syncPolicy:
    # Pruning a resource stops its work and deletes no data.
    automated: {prune: true, selfHeal: true}
    syncOptions: [CreateNamespace=true, SkipDryRunOnMissingResource=true]
    # The CRDs may arrive after the first try.
    retry: {limit: 10}
