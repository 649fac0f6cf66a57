{{- /*
RBAC cannot limit the operator to the policies of sets. This does, so that every policy that it can write bears the
label by which an executor knows to hold it to its set. It is cluster-wide, so a namespaced release has it only for an executor.
*/}}
{{- if and (include "sluice.allowsPolicySets" .) (or .Values.executors (not .Values.watchNamespace)) }}
{{- $name := printf "%s-policy-writes.%s" (include "sluice.name" .) .Release.Namespace }}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ $name }}
  labels:
    {{- include "sluice.labels" . | nindent 4 }}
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
      expression: request.userInfo.username == 'system:serviceaccount:{{ .Release.Namespace }}:{{ include "sluice.name" . }}'
  validations:
    - expression: >-
        [object, oldObject].all(policy,
        policy == null || (has(policy.metadata.labels) && 'sluice.dev/policy-set' in policy.metadata.labels))
      message: the operator may write only policies that have the label sluice.dev/policy-set
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ $name }}
  labels:
    {{- include "sluice.labels" . | nindent 4 }}
spec:
  policyName: {{ $name }}
  validationActions: [Deny]
{{- end }}
