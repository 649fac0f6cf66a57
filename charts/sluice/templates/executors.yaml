{{- range $executor := .Values.executors }}
{{- $name := printf "%s-executor-%s" (include "sluice.name" $) .name }}
{{- $poolNamespace := .poolNamespace | default $.Release.Namespace }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "sluice.namedMetadata" (list $ $name $.Release.Namespace) | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "sluice.namedMetadata" (list $ $name $poolNamespace) | nindent 2 }}
rules:
  # Judge each request by the policy as the API server has it.
  - apiGroups: [sluice.dev]
    resources: [lifecyclepolicies]
    verbs: [get, list]
  # Hold a policy that the operator wrote to what its set says.
  - apiGroups: [sluice.dev]
    resources: [lifecyclepolicysets]
    verbs: [get]
  # Check the bucket of a policy that names a claim.
  - apiGroups: [objectbucket.io]
    resources: [objectbucketclaims]
    verbs: [get]
  # Obey quarantines and open blockers.
  - apiGroups: [sluice.dev]
    resources: [lifecycleblockers]
    verbs: [list]
  # Learn how to reach the store.
  - apiGroups: [sluice.dev]
    resources: [storagepools]
    resourceNames: [{{ quote .pool }}]
    verbs: [get]
  # Read the pool's CA bundle, and the copies of quarantines.
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [get, list]
  {{- with .readableSecrets }}
  # Read the certificates that the pool keeps in Secrets.
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: {{ toJson . }}
    verbs: [get]
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "sluice.namedMetadata" (list $ $name $poolNamespace) | nindent 2 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: {{ $name }}
subjects:
  - kind: ServiceAccount
    name: {{ $name }}
    namespace: {{ quote $.Release.Namespace }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "sluice.namedMetadata" (list $ $name $.Release.Namespace) | nindent 2 }}
spec:
  selector:
    {{- include "sluice.selector" $ | nindent 4 }}
    app.kubernetes.io/component: executor-{{ .name }}
  ports:
    - name: grpc
      port: 9443
      targetPort: grpc
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "sluice.namedMetadata" (list $ $name $.Release.Namespace) | nindent 2 }}
spec:
  replicas: {{ dig "replicaCount" 1 $executor }}
  selector:
    matchLabels:
      {{- include "sluice.selector" $ | nindent 6 }}
      app.kubernetes.io/component: executor-{{ .name }}
  template:
    metadata:
      labels:
        {{- include "sluice.labels" $ | nindent 8 }}
        app.kubernetes.io/component: executor-{{ .name }}
        {{- with $.Values.podLabels }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      {{- with $.Values.podAnnotations }}
      annotations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      serviceAccountName: {{ $name }}
      # Time to answer the calls under way.
      terminationGracePeriodSeconds: 60
      securityContext:
        runAsNonRoot: true
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: executor
          image: {{ printf "%s:%s" $.Values.image.repository ($.Values.image.tag | default $.Chart.AppVersion) | quote }}
          imagePullPolicy: {{ $.Values.image.pullPolicy }}
          args:
            - executor
            - --listen=0.0.0.0:9443
            - --namespace={{ $poolNamespace }}
            - --pool={{ .pool }}
            - --credentials=/etc/sluice/credentials
            - --tls=/etc/sluice/tls
            {{- range $.Values.allowedEndpoints }}
            - {{ printf "--allow-endpoint=%s" . | quote }}
            {{- end }}
          env:
            - name: RUST_LOG
              value: {{ quote $.Values.logLevel }}
          ports:
            - name: grpc
              containerPort: 9443
          # The kubelet's gRPC probe cannot present a client certificate.
          readinessProbe:
            tcpSocket:
              port: grpc
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: credentials, mountPath: /etc/sluice/credentials, readOnly: true}
            - {name: tls, mountPath: /etc/sluice/tls, readOnly: true}
          {{- with $.Values.resources }}
          resources:
            {{- toYaml . | nindent 12 }}
          {{- end }}
      volumes:
        - name: credentials
          secret:
            secretName: {{ quote .credentialsSecret }}
        - name: tls
          secret:
            secretName: {{ quote .tlsSecret }}
      {{- range $field := list "imagePullSecrets" "priorityClassName" "nodeSelector" "tolerations" "affinity" }}
      {{- with index $.Values $field }}
      {{- dict $field . | toYaml | nindent 6 }}
      {{- end }}
      {{- end }}
{{- end }}
