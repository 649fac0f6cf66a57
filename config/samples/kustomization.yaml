# As they stand, these write nothing to a store.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - access.yaml
  - pools.yaml
  - policy.yaml
  - decommission.yaml
  - rebalance.yaml
