{{- range $gateway := .Values.gateways }}
{{- $namespace := .namespace | default $.Release.Namespace }}
{{- $name := printf "%s-gateway-%s" (include "sluice.name" $) .name }}
{{- $metadata := include "sluice.namedMetadata" (list $ $name $namespace) }}
{{- $selector := printf "%s\napp.kubernetes.io/component: gateway-%s" (include "sluice.selector" $) .name }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- $metadata | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- $metadata | nindent 2 }}
rules:
  # Learn how to reach the pool and the target that a route names, and find that target while the source is off.
  - apiGroups: [sluice.dev]
    resources: [storagepools]
    verbs: [get, list]
  # Read those pools' keys, with which it reads the routes.
  - apiGroups: [""]
    resources: [secrets]
    {{- with .readableSecrets }}
    resourceNames: {{ toJson . }}
    {{- end }}
    verbs: [get]
  # Read their CA bundles.
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- $metadata | nindent 2 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: {{ $name }}
subjects:
  - kind: ServiceAccount
    name: {{ $name }}
    namespace: {{ quote $namespace }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "sluice.namedMetadata" (list $ (printf "%s-pods" $name) $namespace) | nindent 2 }}
rules:
  # For the operator: a replica that does not answer stops a switch until its pod is gone.
  - apiGroups: [""]
    resources: [pods]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "sluice.namedMetadata" (list $ (printf "%s-pods" $name) $namespace) | nindent 2 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: {{ $name }}-pods
subjects:
  {{- include "sluice.subjects" $ | nindent 2 }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "sluice.namedMetadata" (list $ .name $namespace) | nindent 2 }}
spec:
  type: {{ dig "service" "type" "ClusterIP" $gateway }}
  {{- if ne (dig "service" "type" "ClusterIP" $gateway) "ClusterIP" }}
  # Otherwise a client outside would come from a node's address, which a bucket policy may trust.
  externalTrafficPolicy: Local
  {{- end }}
  selector:
    {{- $selector | nindent 4 }}
  ports:
    - name: s3
      port: {{ dig "service" "port" 9000 $gateway }}
      targetPort: s3
---
# For the metrics, which stay inside the cluster whatever the other Service's type.
apiVersion: v1
kind: Service
metadata:
  {{- $metadata | nindent 2 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    {{- $selector | nindent 4 }}
  ports:
    - name: http
      port: 8081
      targetPort: http
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- $metadata | nindent 2 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      {{- $selector | nindent 6 }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- $metadata | nindent 2 }}
spec:
  replicas: {{ dig "replicas" 2 $gateway }}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels:
      {{- $selector | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "sluice.labels" $ | nindent 8 }}
        app.kubernetes.io/component: gateway-{{ .name }}
        {{- with $.Values.podLabels }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      {{- with $.Values.podAnnotations }}
      annotations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      serviceAccountName: {{ $name }}
      # Time to answer the requests under way, and to hand the changed keys over.
      terminationGracePeriodSeconds: 60
      securityContext:
        runAsNonRoot: true
        seccompProfile:
          type: RuntimeDefault
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- $selector | nindent 14 }}
      containers:
        - name: gateway
          image: {{ printf "%s:%s" $.Values.image.repository ($.Values.image.tag | default $.Chart.AppVersion) | quote }}
          imagePullPolicy: {{ $.Values.image.pullPolicy }}
          args:
            - gateway
            - --namespace={{ $namespace }}
            - --pool={{ .pool }}
            - --listen=0.0.0.0:9000
            - --http-address=0.0.0.0:8081
            - --control-address=0.0.0.0:8443
            - --state-dir=/var/lib/sluice
            - --stop-delay=5s
            {{- if .tlsSecret }}
            - --tls=/etc/sluice/tls
            {{- else if .allowPlaintext }}
            - --allow-plaintext
            {{- end }}
            {{- range .domains }}
            - {{ printf "--domain=%s" . | quote }}
            {{- end }}
            {{- range $.Values.allowedEndpoints }}
            - {{ printf "--allow-endpoint=%s" . | quote }}
            {{- end }}
          env:
            - name: RUST_LOG
              value: {{ quote $.Values.logLevel }}
            {{- range $variable, $field := dict "POD_NAME" "metadata.name" "POD_NAMESPACE" "metadata.namespace" "POD_UID" "metadata.uid" "POD_IP" "status.podIP" }}
            - name: {{ $variable }}
              valueFrom:
                fieldRef:
                  fieldPath: {{ $field }}
            {{- end }}
          ports:
            - {name: s3, containerPort: 9000}
            - {name: http, containerPort: 8081}
            - {name: control, containerPort: 8443}
          livenessProbe:
            httpGet: {path: /healthz, port: http}
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 2
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: state, mountPath: /var/lib/sluice}
            {{- if .tlsSecret }}
            - {name: tls, mountPath: /etc/sluice/tls, readOnly: true}
            {{- end }}
          {{- with .resources | default $.Values.resources }}
          resources:
            {{- toYaml . | nindent 12 }}
          {{- end }}
      volumes:
        # It has the pools' keys, so like a Secret it is never on a disk.
        - name: state
          emptyDir: {medium: Memory, sizeLimit: 16Mi}
        {{- with .tlsSecret }}
        - name: tls
          secret:
            secretName: {{ quote . }}
        {{- end }}
      {{- range $field := list "imagePullSecrets" "priorityClassName" "nodeSelector" "tolerations" "affinity" }}
      {{- with index $.Values $field }}
      {{- dict $field . | toYaml | nindent 6 }}
      {{- end }}
      {{- end }}
{{- with .networkPolicy }}
---
# Clients reach the store only through the gateway.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "sluice.namedMetadata" (list $ $name (.storeNamespace | default $namespace)) | nindent 2 }}
spec:
  podSelector:
    {{- toYaml .storeSelector | nindent 4 }}
  policyTypes: [Ingress]
  ingress:
    - from:
        # The store's own pods.
        - podSelector:
            {{- toYaml .storeSelector | nindent 12 }}
        {{- range list $namespace $.Release.Namespace | uniq }}
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: {{ quote . }}}
          podSelector:
            matchLabels:
              {{- include "sluice.selector" $ | nindent 14 }}
        {{- end }}
        {{- with .alsoFrom }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
{{- end }}
{{- end }}
