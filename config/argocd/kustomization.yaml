# Builds a patch for Argo CD's ConfigMap; docs/guides/gitops.md has the command.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
configMapGenerator:
  - name: argocd-cm
    options:
      disableNameSuffixHash: true
    files:
      - resource.customizations.health.sluice.dev_StoragePool=health.lua
      - resource.customizations.health.sluice.dev_LifecyclePolicy=health.lua
      - resource.customizations.health.sluice.dev_LifecyclePolicySet=health.lua
      - resource.customizations.health.sluice.dev_LifecycleBlocker=health.lua
      - resource.customizations.health.sluice.dev_PoolDecommission=health.lua
      - resource.customizations.health.sluice.dev_PoolRebalance=health.lua
