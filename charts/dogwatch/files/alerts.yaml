# A plain Prometheus rule file. The chart narrows the job matcher to its own release.
# docs/runbook.md has an entry for each alert.
groups:
  - name: dogwatch
    rules:
      - alert: DogwatchAbsent
        expr: absent(dogwatch_shards_held{job=~".*dogwatch.*"})
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: No dogwatch replica is being scraped.
          description: Either no replica runs, or Prometheus cannot reach any and the other alerts are blind.

      - alert: DogwatchShardUnowned
        expr: |
          count by (namespace, job) (
            max by (namespace, job, shard) (dogwatch_shard_held{job=~".*dogwatch.*"}) == 0
          )
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: Some namespaces are served by no replica.
          description: "{{ $value }} shard(s) of {{ $labels.job }} have no holder. Sessions there do not start or stop."

      - alert: DogwatchChangeUnserved
        expr: max by (namespace, job, controller) (dogwatch_oldest_wait_seconds{job=~".*dogwatch.*"}) > 120
        for: 3m
        labels:
          severity: warning
        annotations:
          summary: A change to a session has not been acted on.
          description: "The {{ $labels.controller }} controller has left one for {{ $value | humanizeDuration }}."

      - alert: DogwatchReconcilesFailing
        expr: sum by (namespace, job, controller) (dogwatch_failing_objects{job=~".*dogwatch.*"}) > 0
        for: 3m
        labels:
          severity: warning
        annotations:
          summary: Reconciles keep failing.
          description: "{{ $value }} object(s) of the {{ $labels.controller }} controller fail. `dogwatch status` names one."

      - alert: DogwatchQueueStalled
        expr: |
          workqueue_depth{job=~".*dogwatch.*"} > 0
          and increase(workqueue_work_duration_seconds_count{job=~".*dogwatch.*"}[2m]) == 0
        for: 3m
        labels:
          severity: critical
        annotations:
          summary: A replica has work waiting, and finishes none.
          description: "{{ $value }} object(s) wait for the {{ $labels.controller }} controller on {{ $labels.instance }}."

      - alert: DogwatchNoSpare
        expr: sum by (namespace, job) (dogwatch_replica_healthy{job=~".*dogwatch.*"}) < 2
        for: 3m
        labels:
          severity: warning
        annotations:
          summary: No replica could take over from another.
          description: "{{ $labels.job }} has {{ $value }} healthy replica(s)."

      - alert: DogwatchNoStandby
        # Longer than it takes to fill them. A ring with no spare has an alert of its own.
        expr: |
          sum by (namespace, job) (dogwatch_shards_without_standby{job=~".*dogwatch.*"}) > 0
          and sum by (namespace, job) (dogwatch_replica_healthy{job=~".*dogwatch.*"}) >= 2
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: A takeover would have to list the cluster first.
          description: "{{ $value }} shard(s) of {{ $labels.job }} have no ready standby."

      - alert: DogwatchReplicaFaulty
        # Longer than the longest probation, which follows a fault that is over.
        expr: dogwatch_replica_healthy{job=~".*dogwatch.*"} == 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: A replica stays unfit to serve.
          description: "{{ $labels.instance }} takes no shards. `dogwatch status` names the cause."

      - alert: DogwatchManySessionsStopped
        expr: sum by (namespace, job) (increase(dogwatch_stops_total{job=~".*dogwatch.*"}[5m])) >= 20
        labels:
          severity: warning
        annotations:
          summary: Many sessions were stopped or deleted at once.
          description: '{{ $value | printf "%.0f" }} in 5 minutes. If that is a mistake, run `dogwatch pause`.'

      - alert: DogwatchStopsHeld
        expr: sum by (namespace, job, reason) (increase(dogwatch_stops_held_total{job=~".*dogwatch.*"}[1h])) > 0
        for: 6h
        labels:
          severity: warning
        annotations:
          summary: Sessions that are due to be stopped keep running.
          description: "Stops have been held back for 6 hours ({{ $labels.reason }})."

      - alert: DogwatchPodStuck
        expr: sum by (namespace, job, node) (dogwatch_stuck_pods{job=~".*dogwatch.*"}) > 0
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: Sessions can neither stop nor start, because their pods do not end.
          description: "{{ $value }} pod(s) are stuck terminating on node {{ $labels.node }}."

      - alert: DogwatchPredecessorActive
        # One sign may be a person's edit.
        expr: sum by (namespace, job, kind) (increase(dogwatch_predecessor_writes_total{job=~".*dogwatch.*"}[15m])) >= 2
        labels:
          severity: critical
        annotations:
          summary: Another operator is at work on the same sessions, and may stop or delete them.
          description: "It writes objects of the kind {{ $labels.kind }}. `dogwatch status` names its Deployment."

      - alert: DogwatchFeedQuarantined
        expr: sum by (namespace, job) (dogwatch_quarantined_feeds{job=~".*dogwatch.*"}) > 0
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: A watch fails on every replica.
          description: "{{ $value }} feed(s) of {{ $labels.job }} are quarantined. `dogwatch status` names the cause."

      - alert: DogwatchWritesForbidden
        expr: |
          sum by (namespace, job) (
            rate(dogwatch_refused_writes_total{job=~".*dogwatch.*", reason="rbac"}[10m])
          ) > 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: dogwatch lacks a right that it needs in order to write.
          description: "RBAC keeps refusing writes by {{ $labels.job }}. `dogwatch doctor` names the missing right."

      - alert: DogwatchWriteLoop
        # An object that is backed off drops out of the gauge now and then.
        expr: |
          sum by (namespace, job, controller) (
            max_over_time(dogwatch_write_loops{job=~".*dogwatch.*"}[5m])
          ) > 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: Something keeps undoing what dogwatch writes.
          description: "The {{ $labels.controller }} controller is in a write loop. WriteLoop Events name the other writer."

      - alert: DogwatchShardsBouncing
        # One failure moves each shard at most once. Drains and rebalancing are deliberate.
        expr: |
          sum by (namespace, job) (
            increase(dogwatch_handovers_total{job=~".*dogwatch.*", reason=~"fault|expired"}[30m])
          )
          > 1.5 * count by (namespace, job) (
            max by (namespace, job, shard) (dogwatch_shard_held{job=~".*dogwatch.*"})
          )
        labels:
          severity: warning
        annotations:
          summary: Shards keep moving because of faults.
          description: '{{ $value | printf "%.0f" }} hand-overs in {{ $labels.job }} were forced in the last 30 minutes.'

      - alert: DogwatchIdleProbesUnknown
        expr: |
          sum by (namespace, job, kind) (
            rate(dogwatch_idle_probes_total{job=~".*dogwatch.*", result="unknown"}[15m])
          )
          / sum by (namespace, job, kind) (rate(dogwatch_idle_probes_total{job=~".*dogwatch.*"}[15m]))
          > 0.5
        for: 30m
        labels:
          severity: warning
        annotations:
          summary: Most idle probes get no usable answer, so idle sessions keep running.
          description: "{{ $value | humanizePercentage }} of {{ $labels.kind }} probes end as unknown."

  # For `dogwatch wrap`. The chart leaves this group out, and `dogwatch inject --pod-monitor` prints it.
  - name: dogwatch-wrap
    rules:
      - alert: DogwatchOperatorDown
        expr: max by (namespace, job) (dogwatch_operator_state{job=~".*dogwatch.*", state="running"}) == 0
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: A wrapped operator is at work on no replica.
          description: "`dogwatch status` shows its state on each replica of {{ $labels.job }}."

      - alert: DogwatchOperatorFailing
        # An operator in a crash loop is seen running now and then, which resets the alert above.
        expr: sum by (namespace, job) (increase(dogwatch_operator_faults_total{job=~".*dogwatch.*"}[30m])) >= 3
        labels:
          severity: warning
        annotations:
          summary: A wrapped operator keeps failing.
          description: 'It has failed {{ $value | printf "%.0f" }} times in 30 minutes. `dogwatch status` names the last cause.'

      - alert: DogwatchOperatorUnresponsive
        # Well before the default --hang-timeout, at which the operator is ended and the state changes.
        expr: dogwatch_operator_state{job=~".*dogwatch.*", state="unresponsive"} == 1
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: A wrapped operator seems to hang.
          description: "`dogwatch status` says what it has not done on {{ $labels.instance }}."

      - alert: DogwatchOperatorImpaired
        expr: max by (namespace, job, reason) (dogwatch_operator_problem{job=~".*dogwatch.*"}) > 0
        for: 3m
        labels:
          severity: warning
        annotations:
          summary: A wrapped operator runs, but cannot be doing all its work.
          description: "{{ $labels.job }} reports {{ $labels.reason }}. `dogwatch status` names the cause."

      - alert: DogwatchOperatorWritesFailing
        # A healthy operator meets 404, 409 and 429 in its daily work, so those do not count.
        expr: |
          sum by (namespace, job, code) (
            rate(rest_client_requests_total{job=~".*dogwatch.*", method=~"POST|PUT|PATCH|DELETE", code=~"400|401|403|422|5.."}[10m])
          ) > 0
          and on (namespace, job) dogwatch_operator_state{job=~".*dogwatch.*"}
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: The API server keeps refusing a wrapped operator's writes.
          description: "Writes by {{ $labels.job }} get {{ $labels.code }}. The operator's log should say which."
