# Replicas share out buckets through Leases, and take over from one that dies.
replicaCount: 1

image:
  # Build the image from the Dockerfile, push it where your nodes can pull it, and name it here.
  repository: sluice
  # Empty means the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

crds:
  # Set to false if the CRDs are managed elsewhere, or belong to another release. Uninstalling never removes them.
  install: true

# Watch this namespace alone, with a Role in place of a ClusterRole. Empty means all namespaces.
watchNamespace: ""

# The namespaces that hold pools. Only there may the operator read Secrets and keep ConfigMaps. They must exist.
# Empty means watchNamespace if that is set, and else the release's own.
poolNamespaces: []
# Give it those rights in every namespace that it watches, kube-system included.
poolsInAllNamespaces: false

# Globs that a StoragePool's endpoint must match, such as "https://*.storage.example.com". Empty allows any.
allowedEndpoints: []

# Let a StoragePool with `credentials.podIdentity` use the operator's own cloud identity.
# Whoever can write a pool in a watched namespace then has that identity's rights over S3.
allowPodIdentity: false

# Let the operator write the policies of LifecyclePolicySets. A ValidatingAdmissionPolicy keeps it from writing others.
# That is cluster-wide, so a release with watchNamespace has it only if it has executors.
allowPolicySets: true

serviceAccount:
  # For IRSA, eks.amazonaws.com/role-arn. Executors do not get these.
  annotations: {}

# How long a dead replica keeps its buckets before another takes them.
leaseDuration: 15s

# Idle replicas help with a bucket that has more versions than this.
shareAbove: 25000

# A tracing filter, such as "debug" or "info,sluice=debug".
logLevel: info

networkPolicy:
  # Closes the metrics port, which names every namespace's buckets, to all but scrapeFrom and the kubelet.
  enabled: true
  # NetworkPolicy peers. Empty lets nobody scrape.
  scrapeFrom:
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: monitoring}
      podSelector:
        matchLabels: {app.kubernetes.io/name: prometheus}

monitoring:
  # These two need the Prometheus Operator's CRDs. `labels` are those that your Prometheus selects by.
  serviceMonitor:
    enabled: false
    interval: 30s
    labels: {}
  alerts:
    enabled: false
    labels: {}
  # A ConfigMap that Grafana's sidecar finds by its labels.
  dashboard:
    enabled: false
    labels:
      grafana_dashboard: "1"

# Servers that hold a pool's deleting keys, so that the operator's own need not delete. See docs/guides/executor.md.
executors: []
#  - name: old                      # its Service is <release>-executor-old, on port 9443
#    pool: old
#    poolNamespace: storage         # the release's, if left out
#    credentialsSecret: old-deleter # in the release's namespace, with AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY
#    tlsSecret: executor-server     # in the release's namespace, with tls.crt, tls.key and ca.crt
#    readableSecrets: []            # those that the pool names for its CA bundle or its filers
#    replicaCount: 1

# S3 pass-throughs in front of a pool, with which a move switches clients with no stop. See docs/guides/gateway.md.
gateways: []
#  - name: s3                 # the name of its Service
#    namespace: storage       # the pool's; the release's, if left out
#    pool: old
#    replicas: 2
#    service: {type: ClusterIP, port: 9000}
#    tlsSecret: s3-tls        # in that namespace, with tls.crt and tls.key; left out, it serves plain HTTP
#    allowPlaintext: false    # serve plain HTTP even in front of an HTTPS pool, as behind an ingress that has the TLS
#    domains: []              # the names that clients use, if the store does not tell which include a bucket's
#    readableSecrets: []      # those that both pools name; left out, it may read any in that namespace
#    resources: {}            # left out, those below
#    networkPolicy:           # closes the store's pods to all but one another, Sluice and alsoFrom
#      storeSelector: {matchLabels: {app: minio}}
#      storeNamespace: storage
#      alsoFrom: []

resources:
  requests:
    cpu: 100m
    memory: 128Mi
  limits:
    memory: 1Gi

podAnnotations: {}
podLabels: {}
priorityClassName: ""
nodeSelector: {}
tolerations: []
affinity: {}
