# Replace the repository and the image with your own. Flux reads Sluice's conditions with no further set-up.
apiVersion: source.toolkit.fluxcd.io/v1
kind: GitRepository
metadata:
  name: sluice
  namespace: flux-system
spec:
  interval: 10m
  url: https://git.example.com/platform/sluice.git
  ref: {branch: main}
---
apiVersion: kustomize.toolkit.fluxcd.io/v1
kind: Kustomization
metadata:
  name: sluice
  namespace: flux-system
spec:
  interval: 10m
  sourceRef: {kind: GitRepository, name: sluice}
  path: ./config/default
  images:
    - {name: sluice, newName: registry.example.com/sluice}
  # Pruning the CRDs would delete every policy, move and quarantine.
  prune: false
  wait: true
---
apiVersion: kustomize.toolkit.fluxcd.io/v1
kind: Kustomization
metadata:
  name: sluice-resources
  namespace: flux-system
spec:
  interval: 10m
  dependsOn: [{name: sluice}]
  sourceRef: {kind: GitRepository, name: sluice}
  path: ./config/samples
  # It must exist, and hold the pools' Secrets. The samples' access.yaml lets the operator read them.
  targetNamespace: storage
  # Pruning a resource stops its work and deletes no data.
  prune: true
  # A move is not Ready until it reaches its stage, which can take days. For those, set this to false.
  wait: true
  timeout: 10m
