# Generated from charts/sluice by `e2e/run generate`. Do not edit.
---
# Source: sluice/templates/network-policy.yaml
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: sluice
  namespace: "sluice-system"
  labels:
    app.kubernetes.io/name: sluice
    app.kubernetes.io/instance: "sluice"
    app.kubernetes.io/version: "0.1.0"
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: sluice
      app.kubernetes.io/instance: "sluice"
      app.kubernetes.io/component: operator
  policyTypes: [Ingress]
  ingress:
    - ports:
        - {port: http, protocol: TCP}
      from:
        - namespaceSelector:
            matchLabels:
              kubernetes.io/metadata.name: monitoring
          podSelector:
            matchLabels:
              app.kubernetes.io/name: prometheus

---
# Source: sluice/templates/rbac.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  name: sluice
  namespace: "sluice-system"
  labels:
    app.kubernetes.io/name: sluice
    app.kubernetes.io/instance: "sluice"
    app.kubernetes.io/version: "0.1.0"
---
# Source: sluice/templates/pool-access.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: sluice-pools
  labels:
    app.kubernetes.io/name: sluice
    app.kubernetes.io/instance: "sluice"
    app.kubernetes.io/version: "0.1.0"
rules:
  # Read the credentials and certificates that a StoragePool names. Without list, no other Secret can be discovered.
  - apiGroups: [""]
    resources: [secrets]
    verbs: [get]
  # Keep checkpoints and copies of quarantines, and read a pool's CA bundle.
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [get, list, create, update, delete]
---
# Source: sluice/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: sluice-operator
  labels:
    app.kubernetes.io/name: sluice
    app.kubernetes.io/instance: "sluice"
    app.kubernetes.io/version: "0.1.0"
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
  # A LifecyclePolicySet owns one LifecyclePolicy for each bucket.
  - apiGroups: [sluice.dev]
    resources: [lifecyclepolicies]
    verbs: [create, update, delete]
  # Find the bucket of a policy that names a claim.
  - apiGroups: [objectbucket.io]
    resources: [objectbucketclaims]
    verbs: [get]
  # Record transitions.
  - apiGroups: [events.k8s.io]
    resources: [events]
    verbs: [create]
---
# Source: sluice/templates/user-roles.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: sluice-viewer
  labels:
    app.kubernetes.io/name: sluice
    app.kubernetes.io/instance: "sluice"
    app.kubernetes.io/version: "0.1.0"
rules:
  # See what Sluice is doing.
  - apiGroups: [sluice.dev]
    resources: [storagepools, lifecyclepolicies, lifecyclepolicysets, lifecycleblockers, pooldecommissions, bucketmoves, poolrebalances]
    verbs: [get, list, watch]
---
# Source: sluice/templates/user-roles.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: sluice-editor
  labels:
    app.kubernetes.io/name: sluice
    app.kubernetes.io/instance: "sluice"
    app.kubernetes.io/version: "0.1.0"
rules:
  # See what Sluice is doing.
  - apiGroups: [sluice.dev]
    resources: [storagepools, lifecyclepolicies, lifecyclepolicysets, lifecycleblockers, pooldecommissions, bucketmoves, poolrebalances]
    verbs: [get, list, watch]
  # Expire and move data on the pools that an admin has set up.
  - apiGroups: [sluice.dev]
    resources: [lifecyclepolicies, lifecyclepolicysets, pooldecommissions, poolrebalances]
    verbs: [create, update, patch, delete]
  # Resolve blockers.
  - apiGroups: [sluice.dev]
    resources: [lifecycleblockers]
    verbs: [update, patch]
---
# Source: sluice/templates/user-roles.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: sluice-admin
  labels:
    app.kubernetes.io/name: sluice
    app.kubernetes.io/instance: "sluice"
    app.kubernetes.io/version: "0.1.0"
rules:
  # See what Sluice is doing.
  - apiGroups: [sluice.dev]
    resources: [storagepools, lifecyclepolicies, lifecyclepolicysets, lifecycleblockers, pooldecommissions, bucketmoves, poolrebalances]
    verbs: [get, list, watch]
  # Expire and move data on the pools that an admin has set up.
  - apiGroups: [sluice.dev]
    resources: [lifecyclepolicies, lifecyclepolicysets, pooldecommissions, poolrebalances]
    verbs: [create, update, patch, delete]
  # Resolve blockers.
  - apiGroups: [sluice.dev]
    resources: [lifecycleblockers]
    verbs: [update, patch]
  # Whoever can write a StoragePool can aim the namespace's Secrets at an endpoint.
  - apiGroups: [sluice.dev]
    resources: [storagepools]
    verbs: [create, update, patch, delete]

---
# Source: sluice/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: sluice-operator
  labels:
    app.kubernetes.io/name: sluice
    app.kubernetes.io/instance: "sluice"
    app.kubernetes.io/version: "0.1.0"
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: sluice-operator
subjects:
  - kind: ServiceAccount
    name: sluice
    namespace: "sluice-system"
---
# Source: sluice/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: sluice
  namespace: "sluice-system"
  labels:
    app.kubernetes.io/name: sluice
    app.kubernetes.io/instance: "sluice"
    app.kubernetes.io/version: "0.1.0"
rules:
  # One Lease for each bucket keeps two replicas from working on it at once.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [get, list, watch, create, update, delete]
---
# Source: sluice/templates/pool-access.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: sluice-pools
  namespace: "sluice-system"
  labels:
    app.kubernetes.io/name: sluice
    app.kubernetes.io/instance: "sluice"
    app.kubernetes.io/version: "0.1.0"
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: sluice-pools
subjects:
  - kind: ServiceAccount
    name: sluice
    namespace: "sluice-system"

---
# Source: sluice/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: sluice
  namespace: "sluice-system"
  labels:
    app.kubernetes.io/name: sluice
    app.kubernetes.io/instance: "sluice"
    app.kubernetes.io/version: "0.1.0"
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: sluice
subjects:
  - kind: ServiceAccount
    name: sluice
    namespace: "sluice-system"

---
# Source: sluice/templates/service.yaml
apiVersion: v1
kind: Service
metadata:
  name: sluice
  namespace: "sluice-system"
  labels:
    app.kubernetes.io/name: sluice
    app.kubernetes.io/instance: "sluice"
    app.kubernetes.io/version: "0.1.0"
spec:
  # Headless: each replica has metrics of its own.
  clusterIP: None
  selector:
    app.kubernetes.io/name: sluice
    app.kubernetes.io/instance: "sluice"
    app.kubernetes.io/component: operator
  ports:
    - name: http
      port: 8080
      targetPort: http

---
# Source: sluice/templates/deployment.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: sluice
  namespace: "sluice-system"
  labels:
    app.kubernetes.io/name: sluice
    app.kubernetes.io/instance: "sluice"
    app.kubernetes.io/version: "0.1.0"
spec:
  replicas: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: sluice
      app.kubernetes.io/instance: "sluice"
      app.kubernetes.io/component: operator
  template:
    metadata:
      labels:
        app.kubernetes.io/name: sluice
        app.kubernetes.io/instance: "sluice"
        app.kubernetes.io/version: "0.1.0"
        app.kubernetes.io/component: operator
    spec:
      serviceAccountName: sluice
      # Time to await requests in flight, checkpoint and release Leases.
      terminationGracePeriodSeconds: 60
      securityContext:
        runAsNonRoot: true
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: operator
          image: "sluice:0.1.0"
          imagePullPolicy: IfNotPresent
          args:
            - run
            - --http-address=0.0.0.0:8080
            - --lease-duration=15s
            - --share-above=25000
          env:
            - name: POD_NAME
              valueFrom:
                fieldRef:
                  fieldPath: metadata.name
            - name: POD_NAMESPACE
              valueFrom:
                fieldRef:
                  fieldPath: metadata.namespace
            - name: POD_SERVICE_ACCOUNT
              value: "sluice"
            - name: RUST_LOG
              value: "info"
          ports:
            - name: http
              containerPort: 8080
          livenessProbe:
            httpGet:
              path: /healthz
              port: http
            timeoutSeconds: 5
          readinessProbe:
            httpGet:
              path: /readyz
              port: http
            timeoutSeconds: 5
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          resources:
            limits:
              memory: 1Gi
            requests:
              cpu: 100m
              memory: 128Mi

---
# Source: sluice/templates/policy-sets.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: sluice-policy-writes.sluice-system
  labels:
    app.kubernetes.io/name: sluice
    app.kubernetes.io/instance: "sluice"
    app.kubernetes.io/version: "0.1.0"
spec:
  failurePolicy: Fail
  # The defaults are spelt out, or each apply would count as a change.
  matchConstraints:
    matchPolicy: Equivalent
    namespaceSelector: {}
    objectSelector: {}
    resourceRules:
      - apiGroups: [sluice.dev]
        apiVersions: ["*"]
        resources: [lifecyclepolicies]
        operations: [CREATE, UPDATE, DELETE]
        scope: "*"
  matchConditions:
    - name: by-the-operator
      expression: request.userInfo.username == 'system:serviceaccount:sluice-system:sluice'
  validations:
    - expression: >-
        [object, oldObject].all(policy,
        policy == null || (has(policy.metadata.labels) && 'sluice.dev/policy-set' in policy.metadata.labels))
      message: the operator may write only policies that have the label sluice.dev/policy-set
      reason: Forbidden
---
# Source: sluice/templates/policy-sets.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: sluice-policy-writes.sluice-system
  labels:
    app.kubernetes.io/name: sluice
    app.kubernetes.io/instance: "sluice"
    app.kubernetes.io/version: "0.1.0"
spec:
  policyName: sluice-policy-writes.sluice-system
  validationActions: [Deny]
