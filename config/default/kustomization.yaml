# The operator with the chart's default values. Apply crds/ first.
# Pools outside sluice-system need the RoleBinding of ../samples/access.yaml in their namespace.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - namespace.yaml
  - operator.yaml
