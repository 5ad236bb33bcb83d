# promtool test rules charts/tests/alerts.yaml
# Each alert fires on its fault, and stays quiet on the harmless event that looks most like it.
rule_files: [../dogwatch/files/alerts.yaml]
evaluation_interval: 1m

tests:
  - name: the last replica disappears
    interval: 1m
    input_series:
      - { series: 'dogwatch_shards_held{job="dogwatch", pod="a"}', values: "6 6 stale" }
      - { series: 'dogwatch_shards_held{job="dogwatch", pod="b"}', values: "0x9 stale" }
    alert_rule_test:
      - { eval_time: 14m, alertname: DogwatchAbsent }
      - eval_time: 15m
        alertname: DogwatchAbsent
        exp_alerts:
          - exp_labels: { severity: critical }
            exp_annotations:
              summary: No dogwatch replica is being scraped.
              description: Either no replica runs, or Prometheus cannot reach any and the other alerts are blind.

  - name: a shard is handed over, and later dropped while another ring holds the same index
    interval: 1m
    input_series:
      - { series: 'dogwatch_shard_held{job="dogwatch", pod="a", shard="0"}', values: "1 0x20" }
      - { series: 'dogwatch_shard_held{job="dogwatch", pod="b", shard="0"}', values: "0 0 1x7 0x10" }
      - { series: 'dogwatch_shard_held{job="dogwatch", pod="a", shard="1"}', values: "1x20" }
      - { series: 'dogwatch_shard_held{job="dogwatch-2", pod="c", shard="0"}', values: "1x20" }
    alert_rule_test:
      - { eval_time: 1m, alertname: DogwatchShardUnowned }
      - { eval_time: 9m, alertname: DogwatchShardUnowned }
      - eval_time: 12m
        alertname: DogwatchShardUnowned
        exp_alerts:
          - exp_labels: { severity: critical, job: dogwatch }
            exp_annotations:
              summary: Some namespaces are served by no replica.
              description: 1 shard(s) of dogwatch have no holder. Sessions there do not start or stop.

  - name: a brief quarantine, then a lasting one
    interval: 1m
    input_series:
      - { series: 'dogwatch_quarantined_feeds{job="dogwatch", pod="a"}', values: "0 4 0 0 0 2x10" }
      - { series: 'dogwatch_quarantined_feeds{job="dogwatch", pod="b"}', values: "0 4 0 0 0 1x10" }
    alert_rule_test:
      - { eval_time: 1m, alertname: DogwatchFeedQuarantined }
      - { eval_time: 4m, alertname: DogwatchFeedQuarantined }
      - eval_time: 7m
        alertname: DogwatchFeedQuarantined
        exp_alerts:
          - exp_labels: { severity: warning, job: dogwatch }
            exp_annotations:
              summary: A watch fails on every replica.
              description: 3 feed(s) of dogwatch are quarantined. `dogwatch status` names the cause.

  - name: the gate refuses writes all along, RBAC once and then for good
    interval: 1m
    input_series:
      - { series: 'dogwatch_refused_writes_total{job="dogwatch", reason="not_owner"}', values: "0+1x60" }
      - { series: 'dogwatch_refused_writes_total{job="dogwatch", reason="rbac"}', values: "0 5x29 5+1x30" }
    alert_rule_test:
      - { eval_time: 20m, alertname: DogwatchWritesForbidden }
      - eval_time: 50m
        alertname: DogwatchWritesForbidden
        exp_alerts:
          - exp_labels: { severity: warning, job: dogwatch }
            exp_annotations:
              summary: dogwatch lacks a right that it needs in order to write.
              description: RBAC keeps refusing writes by dogwatch. `dogwatch doctor` names the missing right.

  - name: one loop ends by itself, and another comes and goes with its back-off
    interval: 1m
    input_series:
      - { series: 'dogwatch_write_loops{job="dogwatch", controller="jupyterserver"}', values: "1 1 0x10" }
      - { series: 'dogwatch_write_loops{job="dogwatch", controller="notebook"}', values: "1 1 0 0 1 0 0 0 1 0 0 1" }
    alert_rule_test:
      - { eval_time: 9m, alertname: DogwatchWriteLoop }
      - eval_time: 11m
        alertname: DogwatchWriteLoop
        exp_alerts:
          - exp_labels: { severity: warning, job: dogwatch, controller: notebook }
            exp_annotations:
              summary: Something keeps undoing what dogwatch writes.
              description: The notebook controller is in a write loop. WriteLoop Events name the other writer.

  - name: upgrades and one failure move every shard, and later faults recur
    interval: 1m
    input_series:
      - { series: 'dogwatch_shard_held{job="dogwatch", pod="a", shard="0"}', values: "1x90" }
      - { series: 'dogwatch_shard_held{job="dogwatch", pod="a", shard="1"}', values: "1x90" }
      - { series: 'dogwatch_shard_held{job="dogwatch", pod="b", shard="0"}', values: "0x90" }
      - { series: 'dogwatch_shard_held{job="dogwatch", pod="b", shard="1"}', values: "0x90" }
      - { series: 'dogwatch_handovers_total{job="dogwatch", pod="a", reason="drain"}', values: "0+2x90" }
      - { series: 'dogwatch_handovers_total{job="dogwatch", pod="a", reason="rebalance"}', values: "0+2x90" }
      - { series: 'dogwatch_handovers_total{job="dogwatch", pod="a", reason="expired"}', values: "0x9 2x59 4x20" }
      - { series: 'dogwatch_handovers_total{job="dogwatch", pod="b", reason="fault"}', values: "0x59 2x30" }
    alert_rule_test:
      - { eval_time: 20m, alertname: DogwatchShardsBouncing }
      - eval_time: 75m
        alertname: DogwatchShardsBouncing
        exp_alerts:
          - exp_labels: { severity: warning, job: dogwatch }
            exp_annotations:
              summary: Shards keep moving because of faults.
              description: 4 hand-overs in dogwatch were forced in the last 30 minutes.

  - name: most Notebook probes fail, a few JupyterServer probes do, and another ring makes none
    interval: 1m
    input_series:
      - { series: 'dogwatch_idle_probes_total{job="dogwatch", kind="Notebook", result="unknown"}', values: "0+9x60" }
      - { series: 'dogwatch_idle_probes_total{job="dogwatch", kind="Notebook", result="idle"}', values: "0+1x60" }
      - { series: 'dogwatch_idle_probes_total{job="dogwatch", kind="JupyterServer", result="unknown"}', values: "0+4x60" }
      - { series: 'dogwatch_idle_probes_total{job="dogwatch", kind="JupyterServer", result="active"}', values: "0+6x60" }
      - { series: 'dogwatch_idle_probes_total{job="dogwatch-2", kind="Notebook", result="unknown"}', values: "0x60" }
    alert_rule_test:
      - { eval_time: 20m, alertname: DogwatchIdleProbesUnknown }
      - eval_time: 45m
        alertname: DogwatchIdleProbesUnknown
        exp_alerts:
          - exp_labels: { severity: warning, job: dogwatch, kind: Notebook }
            exp_annotations:
              summary: Most idle probes get no usable answer, so idle sessions keep running.
              description: 90% of Notebook probes end as unknown.

  - name: a cold start keeps work waiting for three minutes, and later a change is never served
    interval: 1m
    input_series:
      - { series: 'dogwatch_oldest_wait_seconds{job="dogwatch", controller="notebook"}', values: "0+60x3 0x5 0+60x10" }
    alert_rule_test:
      - { eval_time: 3m, alertname: DogwatchChangeUnserved }
      - { eval_time: 4m, alertname: DogwatchChangeUnserved }
      - { eval_time: 15m, alertname: DogwatchChangeUnserved }
      - eval_time: 16m
        alertname: DogwatchChangeUnserved
        exp_alerts:
          - exp_labels: { severity: warning, job: dogwatch, controller: notebook }
            exp_annotations:
              summary: A change to a session has not been acted on.
              description: The notebook controller has left one for 6m 0s.

  - name: reconciles fail for a moment, and later for good
    interval: 1m
    input_series:
      - { series: 'dogwatch_failing_objects{job="dogwatch", instance="a", controller="notebook"}', values: "0 9 9 0 0 2x9" }
      - { series: 'dogwatch_failing_objects{job="dogwatch", instance="b", controller="notebook"}', values: "0x4 1x9" }
    alert_rule_test:
      - { eval_time: 2m, alertname: DogwatchReconcilesFailing }
      - { eval_time: 7m, alertname: DogwatchReconcilesFailing }
      - eval_time: 8m
        alertname: DogwatchReconcilesFailing
        exp_alerts:
          - exp_labels: { severity: warning, job: dogwatch, controller: notebook }
            exp_annotations:
              summary: Reconciles keep failing.
              description: 3 object(s) of the notebook controller fail. `dogwatch status` names one.

  - name: one replica's queue is long and moves, another's is empty, and a third's stands still
    interval: 1m
    input_series:
      - { series: 'workqueue_depth{job="dogwatch", instance="a", controller="notebook"}', values: "900x20" }
      - { series: 'workqueue_work_duration_seconds_count{job="dogwatch", instance="a", controller="notebook"}', values: "0+50x20" }
      - { series: 'workqueue_depth{job="dogwatch", instance="b", controller="notebook"}', values: "0x20" }
      - { series: 'workqueue_work_duration_seconds_count{job="dogwatch", instance="b", controller="notebook"}', values: "7x20" }
      - { series: 'workqueue_depth{job="dogwatch", instance="c", controller="notebook"}', values: "4x20" }
      - { series: 'workqueue_work_duration_seconds_count{job="dogwatch", instance="c", controller="notebook"}', values: "0+9x5 45x14" }
    alert_rule_test:
      - { eval_time: 8m, alertname: DogwatchQueueStalled }
      - eval_time: 11m
        alertname: DogwatchQueueStalled
        exp_alerts:
          - exp_labels: { severity: critical, job: dogwatch, instance: c, controller: notebook }
            exp_annotations:
              summary: A replica has work waiting, and finishes none.
              description: 4 object(s) wait for the notebook controller on c.

  - name: one replica of three dies, and another has a brief fault and then a lasting one
    interval: 1m
    input_series:
      - { series: 'dogwatch_replica_healthy{job="dogwatch", instance="a"}', values: "1 1 stale" }
      - { series: 'dogwatch_replica_healthy{job="dogwatch", instance="b"}', values: "1x7 0 0 1 1 0x9" }
      - { series: 'dogwatch_replica_healthy{job="dogwatch", instance="c"}', values: "1x21" }
    alert_rule_test:
      - { eval_time: 7m, alertname: DogwatchNoSpare }
      - { eval_time: 9m, alertname: DogwatchNoSpare }
      - { eval_time: 14m, alertname: DogwatchNoSpare }
      - eval_time: 15m
        alertname: DogwatchNoSpare
        exp_alerts:
          - exp_labels: { severity: warning, job: dogwatch }
            exp_annotations:
              summary: No replica could take over from another.
              description: dogwatch has 1 healthy replica(s).

  - name: standbys are filled, then cannot be, and then no replica is left to be one
    interval: 1m
    input_series:
      - { series: 'dogwatch_shards_without_standby{job="dogwatch", instance="a"}', values: "0 4x8 0 3x20" }
      - { series: 'dogwatch_replica_healthy{job="dogwatch", instance="a"}', values: "1x31" }
      - { series: 'dogwatch_replica_healthy{job="dogwatch", instance="b"}', values: "1x24 0x6" }
    alert_rule_test:
      - { eval_time: 9m, alertname: DogwatchNoStandby }
      - eval_time: 22m
        alertname: DogwatchNoStandby
        exp_alerts:
          - exp_labels: { severity: warning, job: dogwatch }
            exp_annotations:
              summary: A takeover would have to list the cluster first.
              description: 3 shard(s) of dogwatch have no ready standby.
      - { eval_time: 27m, alertname: DogwatchNoStandby }

  - name: one replica serves its probation, and another stays faulty
    interval: 1m
    input_series:
      - { series: 'dogwatch_replica_healthy{job="dogwatch", instance="a"}', values: "1 0x5 1x9" }
      - { series: 'dogwatch_replica_healthy{job="dogwatch", instance="b"}', values: "1 0x15" }
    alert_rule_test:
      - { eval_time: 6m, alertname: DogwatchReplicaFaulty }
      - eval_time: 11m
        alertname: DogwatchReplicaFaulty
        exp_alerts:
          - exp_labels: { severity: warning, job: dogwatch, instance: b }
            exp_annotations:
              summary: A replica stays unfit to serve.
              description: b takes no shards. `dogwatch status` names the cause.

  - name: a session is stopped every minute, and then many go at once
    interval: 1m
    input_series:
      - { series: 'dogwatch_stops_total{job="dogwatch", instance="a", action="stop"}', values: "0+1x20 20x10" }
      - { series: 'dogwatch_stops_total{job="dogwatch", instance="b", action="delete"}', values: "0x25 0+10x5" }
    alert_rule_test:
      - { eval_time: 20m, alertname: DogwatchManySessionsStopped }
      - eval_time: 31m
        alertname: DogwatchManySessionsStopped
        exp_alerts:
          - exp_labels: { severity: warning, job: dogwatch }
            exp_annotations:
              summary: Many sessions were stopped or deleted at once.
              description: 50 in 5 minutes. If that is a mistake, run `dogwatch pause`.

  - name: the cap delays stops for a while, and a pause is forgotten
    interval: 1m
    input_series:
      - { series: 'dogwatch_stops_held_total{job="dogwatch", reason="cap"}', values: "0+5x30 150x400" }
      - { series: 'dogwatch_stops_held_total{job="dogwatch", reason="paused"}', values: "0+1x430" }
    alert_rule_test:
      - { eval_time: 5h, alertname: DogwatchStopsHeld }
      - eval_time: 7h
        alertname: DogwatchStopsHeld
        exp_alerts:
          - exp_labels: { severity: warning, job: dogwatch, reason: paused }
            exp_annotations:
              summary: Sessions that are due to be stopped keep running.
              description: Stops have been held back for 6 hours (paused).

  - name: a pod is slow to end, and later two stay on a lost node
    interval: 1m
    input_series:
      - { series: 'dogwatch_stuck_pods{job="dogwatch", pod="a"}', values: "0x20" }
      - { series: 'dogwatch_stuck_pods{job="dogwatch", pod="a", node="w2"}', values: "1 stale _x8 2x10" }
    alert_rule_test:
      - { eval_time: 2m, alertname: DogwatchPodStuck }
      - eval_time: 15m
        alertname: DogwatchPodStuck
        exp_alerts:
          - exp_labels: { severity: warning, job: dogwatch, node: w2 }
            exp_annotations:
              summary: Sessions can neither stop nor start, because their pods do not end.
              description: 2 pod(s) are stuck terminating on node w2.

  - name: someone edits a status once, and later the predecessor runs again
    interval: 1m
    input_series:
      - { series: 'dogwatch_predecessor_writes_total{job="dogwatch", kind="JupyterServer"}', values: "0 0 1x28 2+1x10" }
    alert_rule_test:
      - { eval_time: 10m, alertname: DogwatchPredecessorActive }
      - eval_time: 33m
        alertname: DogwatchPredecessorActive
        exp_alerts:
          - exp_labels: { severity: critical, job: dogwatch, kind: JupyterServer }
            exp_annotations:
              summary: Another operator is at work on the same sessions, and may stop or delete them.
              description: It writes objects of the kind JupyterServer. `dogwatch status` names its Deployment.

  - name: a wrapped operator moves to another replica, and later starts on none
    interval: 1m
    input_series:
      - { series: 'dogwatch_operator_state{job="dogwatch", pod="a", state="running"}', values: "1 0x20" }
      - { series: 'dogwatch_operator_state{job="dogwatch", pod="b", state="running"}', values: "0 0 0 1x6 0x10" }
      - { series: 'dogwatch_operator_state{job="dogwatch", pod="b", state="waiting"}', values: "0x9 1x10" }
    alert_rule_test:
      - { eval_time: 2m, alertname: DogwatchOperatorDown }
      - { eval_time: 9m, alertname: DogwatchOperatorDown }
      - eval_time: 15m
        alertname: DogwatchOperatorDown
        exp_alerts:
          - exp_labels: { severity: critical, job: dogwatch }
            exp_annotations:
              summary: A wrapped operator is at work on no replica.
              description: "`dogwatch status` shows its state on each replica of dogwatch."

  - name: a wrapped operator exits once, and later on each replica in turn
    interval: 1m
    input_series:
      - { series: 'dogwatch_operator_faults_total{job="dogwatch", pod="a", reason="exited"}', values: "0 1x39 2x10" }
      - { series: 'dogwatch_operator_faults_total{job="dogwatch", pod="b", reason="exited"}', values: "0x41 1x9" }
      - { series: 'dogwatch_operator_faults_total{job="dogwatch", pod="c", reason="frozen"}', values: "0x42 1x8" }
    alert_rule_test:
      - { eval_time: 10m, alertname: DogwatchOperatorFailing }
      - eval_time: 45m
        alertname: DogwatchOperatorFailing
        exp_alerts:
          - exp_labels: { severity: warning, job: dogwatch }
            exp_annotations:
              summary: A wrapped operator keeps failing.
              description: It has failed 3 times in 30 minutes. `dogwatch status` names the last cause.

  - name: a wrapped operator is silent and gets errors, first briefly and then for good
    interval: 1m
    input_series:
      - { series: 'dogwatch_operator_state{job="dogwatch", instance="a", state="unresponsive"}', values: "0 1 1 0x6 1x10" }
      - { series: 'dogwatch_operator_problem{job="dogwatch", instance="a", reason="errors"}', values: "_ 1 1 stale _x6 1x10" }
    alert_rule_test:
      - { eval_time: 4m, alertname: DogwatchOperatorUnresponsive }
      - { eval_time: 4m, alertname: DogwatchOperatorImpaired }
      - eval_time: 14m
        alertname: DogwatchOperatorUnresponsive
        exp_alerts:
          - exp_labels: { severity: warning, job: dogwatch, instance: a, state: unresponsive }
            exp_annotations:
              summary: A wrapped operator seems to hang.
              description: "`dogwatch status` says what it has not done on a."
      - eval_time: 14m
        alertname: DogwatchOperatorImpaired
        exp_alerts:
          - exp_labels: { severity: warning, job: dogwatch, reason: errors }
            exp_annotations:
              summary: A wrapped operator runs, but cannot be doing all its work.
              description: dogwatch reports errors. `dogwatch status` names the cause.

  - name: a wrapped operator meets conflicts all along, and a refusal once and then for good
    interval: 1m
    input_series:
      - { series: 'dogwatch_operator_state{job="dogwatch", instance="a", state="running"}', values: "1x60" }
      - { series: 'rest_client_requests_total{job="dogwatch", instance="a", method="PUT", code="409"}', values: "0+9x60" }
      - { series: 'rest_client_requests_total{job="dogwatch", instance="a", method="GET", code="403"}', values: "0+9x60" }
      - { series: 'rest_client_requests_total{job="dogwatch", instance="a", method="POST", code="403"}', values: "0 5x29 5+1x30" }
      - { series: 'rest_client_requests_total{job="dogwatch-run", instance="b", method="POST", code="403"}', values: "0+1x60" }
    alert_rule_test:
      - { eval_time: 8m, alertname: DogwatchOperatorWritesFailing }
      - { eval_time: 25m, alertname: DogwatchOperatorWritesFailing }
      - eval_time: 50m
        alertname: DogwatchOperatorWritesFailing
        exp_alerts:
          - exp_labels: { severity: warning, job: dogwatch, code: "403" }
            exp_annotations:
              summary: The API server keeps refusing a wrapped operator's writes.
              description: Writes by dogwatch get 403. The operator's log should say which.
