# A Prometheus rule file. Every replica reports every resource, hence `max by`.
groups:
  - name: sluice
    rules:
      - alert: SluiceAbsent
        expr: absent(sluice_build_info)
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: No Sluice operator answers, so nothing expires or moves.
      - alert: SluiceBlockerOpen
        expr: max by (namespace, kind, name, reason) (sluice_blockers{phase="Open"}) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.kind }} {{ $labels.namespace }}/{{ $labels.name }} waits for a person: {{ $labels.reason }}."
          description: "See `kubectl get lifecycleblockers -n {{ $labels.namespace }} -o wide`."
      # A set leaves the troubles of its policies to their own alerts.
      - alert: SluiceResourceStalled
        expr: >-
          max by (namespace, kind, name, reason) (sluice_resource_state{state="Stalled", reason!~"Suspended|PolicyStalled"})
          unless on (namespace, kind, name) sluice_resource_state{kind="LifecyclePolicySet", reason="GuardExceeded"}
          unless on (namespace, kind, name) sluice_blockers{phase="Open"}
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.kind }} {{ $labels.namespace }}/{{ $labels.name }} is stalled: {{ $labels.reason }}."
          description: The message of its Ready condition says what to do.
      - alert: SluiceResourceWaiting
        expr: >-
          max by (namespace, kind, name, reason) (sluice_resource_state{state="Reconciling",
          reason!~"Scanning|Planning|Copying|CuttingOver|RollingBack|UploadsUnderWay|Draining|Settling|Resuming|Measuring|WaitingForMoves|WaitingForPolicies|HeldByMove|OutsideWindow"})
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.kind }} {{ $labels.namespace }}/{{ $labels.name }} cannot work: {{ $labels.reason }}."
          description: It goes on by itself once the cause in its Ready condition has passed.
      # With no `reason`, so that a resource that goes from one to another keeps its clock.
      - alert: SluiceResourceNotReady
        expr: >-
          max by (namespace, kind, name) (sluice_resource_state{state!="Ready", reason!~"Suspended|OutsideWindow|WaitingForMoves"})
          unless on (namespace, kind, name) (
            sluice_resource_state{kind="PoolDecommission"} and on (namespace, name) changes(sluice_move_versions[1h]) > 0
          )
        for: 24h
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.kind }} {{ $labels.namespace }}/{{ $labels.name }} has not been Ready for a day."
          description: The message of its Ready condition says what it waits for.
      - alert: SluiceLateWrites
        expr: max by (namespace, name) (sluice_move_late_writes) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "A client writes to the source of PoolDecommission {{ $labels.namespace }}/{{ $labels.name }} after cutover."
          description: "Those writes are not on the target. `sluice status -n {{ $labels.namespace }}` names the buckets."
      - alert: SluiceExpiryOverdue
        expr: >-
          max by (namespace, name) (sluice_policy_overdue_seconds) > 6 * 3600
          unless on (namespace, name)
          sluice_resource_state{kind="LifecyclePolicy", reason=~"Suspended|OutsideWindow|HeldByMove|Scanning"}
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "LifecyclePolicy {{ $labels.namespace }}/{{ $labels.name }} is {{ $value | humanizeDuration }} behind."
      - alert: SluiceActionsDegraded
        expr: max by (namespace, name, reason) (sluice_policy_degraded_actions{reason!="OperatorPaused"}) > 0
        for: 1h
        labels: {severity: info}
        annotations:
          summary: "LifecyclePolicy {{ $labels.namespace }}/{{ $labels.name }} has degraded actions: {{ $labels.reason }}."
      - alert: SluiceMoveStuck
        expr: >-
          max by (namespace, name) (changes(sluice_move_versions[1h])) == 0
          and on (namespace, name) sluice_move_phase{phase=~"Copying|Draining"}
          unless on (namespace, name) sluice_resource_state{kind="PoolDecommission", reason="OutsideWindow"}
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "PoolDecommission {{ $labels.namespace }}/{{ $labels.name }} has made no progress for over an hour."
      - alert: SluiceStoreErrors
        expr: >-
          sum by (namespace, pool) (rate(sluice_store_request_duration_seconds_count{code=~"5xx|none"}[10m]))
          / sum by (namespace, pool) (rate(sluice_store_request_duration_seconds_count[10m])) > 0.1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the requests to StoragePool {{ $labels.namespace }}/{{ $labels.pool }} fail."
      - alert: SluiceGatewayUndecided
        expr: max by (job) (sluice_gateway_undecided_buckets) > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "Gateway {{ $labels.job }} refuses writes, since a switch has not been decided."
          description: Its move must run, and reach both pools and every replica. `sluice status` says what it waits for.
      - alert: SluiceGatewayRefuses
        expr: sum by (job, reason) (rate(sluice_gateway_refusals_total{reason!~"Malformed|IncompleteBody|TooLarge|Reserved|PreconditionFailed"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Gateway {{ $labels.job }} keeps refusing requests: {{ $labels.reason }}."
      - alert: SluiceMoveLagging
        expr: max by (namespace, name) (sluice_move_lag_seconds) > 300
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "PoolDecommission {{ $labels.namespace }}/{{ $labels.name }} is {{ $value | humanizeDuration }} behind its clients."
