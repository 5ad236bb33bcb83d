//! The ring's metrics. Where controller-runtime has a name for something, it is used. No label
//! holds the name of an object or a namespace.

use prometheus::core::Collector;
use prometheus::{GaugeVec, HistogramOpts, HistogramVec, IntCounterVec, Opts, Registry, TextEncoder};

const CONTROLLER: &[&str] = &["controller"];
const QUEUE: &[&str] = &["name", "controller"];
const LATENCIES: &[f64] = &[0.005, 0.025, 0.1, 0.25, 0.5, 1.0, 2.0, 4.0, 8.0, 15.0, 30.0, 60.0];
const WAITS: &[f64] = &[0.05, 0.1, 0.25, 0.5, 1.0, 2.0, 4.0, 8.0, 15.0, 30.0, 60.0, 300.0, 1800.0];
const TAKEOVERS: &[f64] = &[0.5, 1.0, 2.0, 3.0, 5.0, 7.5, 10.0, 15.0, 30.0, 60.0, 300.0];

pub(crate) struct Metrics {
    registry: Registry,
    pub(crate) reconciles: IntCounterVec,
    pub(crate) reconcile_errors: IntCounterVec,
    pub(crate) reconcile_panics: IntCounterVec,
    pub(crate) reconcile_timeouts: IntCounterVec,
    pub(crate) reconcile_time: HistogramVec,
    pub(crate) active_workers: GaugeVec,
    pub(crate) most_workers: GaugeVec,
    pub(crate) queue_depth: GaugeVec,
    pub(crate) queue_adds: IntCounterVec,
    pub(crate) queue_retries: IntCounterVec,
    pub(crate) queue_time: HistogramVec,
    pub(crate) work_time: HistogramVec,
    pub(crate) unfinished_work: GaugeVec,
    pub(crate) longest_work: GaugeVec,
    pub(crate) requests: IntCounterVec,
    pub(crate) request_time: HistogramVec,
    pub(crate) shard_held: GaugeVec,
    pub(crate) shards_held: GaugeVec,
    pub(crate) shard_standby: GaugeVec,
    pub(crate) without_standby: GaugeVec,
    pub(crate) proof_age: GaugeVec,
    pub(crate) quarantined: GaugeVec,
    pub(crate) api_slow: GaugeVec,
    pub(crate) api_latency: GaugeVec,
    pub(crate) lease_period: GaugeVec,
    pub(crate) failing: GaugeVec,
    pub(crate) oldest_wait: GaugeVec,
    pub(crate) service_wait: HistogramVec,
    pub(crate) healthy: GaugeVec,
    pub(crate) handovers: IntCounterVec,
    pub(crate) takeover_time: HistogramVec,
    pub(crate) refused_writes: IntCounterVec,
    pub(crate) write_loops_found: IntCounterVec,
    pub(crate) write_loops: GaugeVec,
    pub(crate) undecodable: IntCounterVec,
    pub(crate) relists: IntCounterVec,
    pub(crate) dropped_relations: IntCounterVec,
    #[cfg(feature = "cli")]
    pub(crate) operator_state: GaugeVec,
    #[cfg(feature = "cli")]
    pub(crate) operator_faults: IntCounterVec,
    pub(crate) operator_problem: GaugeVec,
}

impl Metrics {
    #[rustfmt::skip] // One metric a line.
    pub(crate) fn new() -> prometheus::Result<Self> {
        let registry = Registry::new();
        let counter = |name: &str, labels: &[&str], help: &str| add(&registry, IntCounterVec::new(Opts::new(name, help), labels)?);
        let gauge = |name: &str, labels: &[&str], help: &str| add(&registry, GaugeVec::new(Opts::new(name, help), labels)?);
        let histogram = |name: &str, labels: &[&str], buckets: &[f64], help: &str| {
            add(&registry, HistogramVec::new(HistogramOpts::new(name, help).buckets(buckets.to_vec()), labels)?)
        };
        Ok(Self {
            reconciles: counter("controller_runtime_reconcile_total", &["controller", "result"], "Reconciles, by result.")?,
            reconcile_errors: counter("controller_runtime_reconcile_errors_total", CONTROLLER, "Reconciles that failed.")?,
            reconcile_panics: counter("controller_runtime_reconcile_panics_total", CONTROLLER, "Reconciles that panicked.")?,
            reconcile_timeouts: counter("controller_runtime_reconcile_timeouts_total", CONTROLLER, "Reconciles that ran out of time.")?,
            reconcile_time: histogram("controller_runtime_reconcile_time_seconds", CONTROLLER, LATENCIES, "Time per reconcile.")?,
            active_workers: gauge("controller_runtime_active_workers", CONTROLLER, "Reconciles running now.")?,
            most_workers: gauge("controller_runtime_max_concurrent_reconciles", CONTROLLER, "Reconciles allowed at once.")?,
            queue_depth: gauge("workqueue_depth", QUEUE, "Objects waiting for a reconcile, paused ones included.")?,
            queue_adds: counter("workqueue_adds_total", QUEUE, "Objects added to the queue.")?,
            queue_retries: counter("workqueue_retries_total", QUEUE, "Retries scheduled after a failure.")?,
            queue_time: histogram("workqueue_queue_duration_seconds", QUEUE, LATENCIES, "Time from being queued to being reconciled.")?,
            work_time: histogram("workqueue_work_duration_seconds", QUEUE, LATENCIES, "Time per object taken from the queue.")?,
            unfinished_work: gauge("workqueue_unfinished_work_seconds", QUEUE, "Time spent so far by all running reconciles.")?,
            longest_work: gauge("workqueue_longest_running_processor_seconds", QUEUE, "Time spent so far by the oldest running reconcile.")?,
            requests: counter("rest_client_requests_total", &["code", "method", "host"], "Requests to the API server.")?,
            request_time: histogram("rest_client_request_duration_seconds", &["verb", "host"], LATENCIES, "Time until the API server began to answer.")?,
            shard_held: gauge("dogwatch_shard_held", &["shard"], "1 if this replica may write to the shard, else 0.")?,
            shards_held: gauge("dogwatch_shards_held", &[], "Shards that this replica may write to.")?,
            shard_standby: gauge("dogwatch_shard_standby", &["shard"], "1 if this replica is a ready standby of the shard, else 0.")?,
            without_standby: gauge("dogwatch_shards_without_standby", &[], "Shards that this replica holds, and that should have a ready standby but have none.")?,
            proof_age: gauge("dogwatch_proof_age_seconds", &["resource"], "Age of the oldest proof among the feeds of a resource.")?,
            quarantined: gauge("dogwatch_quarantined_feeds", &[], "Failing feeds and rights in shards that no other replica serves better.")?,
            api_slow: gauge("dogwatch_api_server_slow", &[], "1 while the API server is slow for every replica, else 0.")?,
            api_latency: gauge("dogwatch_api_latency_seconds", &["verb"], "Recent peak of this replica's Lease reads and writes; 0 if under half a second.")?,
            lease_period: gauge("dogwatch_lease_period_seconds", &[], "The lease period now in force, which a slow API server stretches.")?,
            failing: gauge("dogwatch_failing_objects", CONTROLLER, "Objects whose reconciles keep failing.")?,
            oldest_wait: gauge("dogwatch_oldest_wait_seconds", CONTROLLER, "Age of the oldest change that is not served yet.")?,
            service_wait: histogram("dogwatch_service_wait_seconds", CONTROLLER, WAITS, "Time from a change to the end of the reconcile that wrote its result.")?,
            healthy: gauge("dogwatch_replica_healthy", &[], "1 if this replica is fit to take over shards, else 0.")?,
            handovers: counter("dogwatch_handovers_total", &["reason"], "Shards acquired, by the reason for the move.")?,
            takeover_time: histogram("dogwatch_takeover_seconds", &[], TAKEOVERS, "Time from seeing that a shard needs a successor to holding it.")?,
            refused_writes: counter("dogwatch_refused_writes_total", &["reason"], "Writes refused by the gate (not_owner) or by RBAC (rbac).")?,
            write_loops_found: counter("dogwatch_write_loops_total", CONTROLLER, "Write loops found.")?,
            write_loops: gauge("dogwatch_write_loops", CONTROLLER, "Objects whose reconciles are slowed because of a write loop.")?,
            undecodable: counter("dogwatch_undecodable_objects_total", &["resource"], "Versions of objects that did not fit their type.")?,
            relists: counter("dogwatch_relists_total", &["resource", "reason"], "Times a feed had to list again.")?,
            dropped_relations: counter("dogwatch_dropped_relations_total", CONTROLLER, "Triggers that were lost, because a mapper panicked or named an object in another namespace.")?,
            #[cfg(feature = "cli")]
            operator_state: gauge("dogwatch_operator_state", &["state"], "1 for the state that the wrapped operator is in, else 0.")?,
            #[cfg(feature = "cli")]
            operator_faults: counter("dogwatch_operator_faults_total", &["reason"], "Times the wrapped operator has failed.")?,
            operator_problem: gauge("dogwatch_operator_problem", &["reason"], "1 for each reason that keeps the wrapped operator from its work.")?,
            registry,
        })
    }

    pub(crate) fn render(&self) -> String {
        TextEncoder::new().encode_to_string(&self.registry.gather()).unwrap_or_default()
    }
}

/// The labels of a metric that has none.
pub(crate) const UNLABELLED: &[&str] = &[];

fn add<C: Collector + Clone + 'static>(registry: &Registry, collector: C) -> prometheus::Result<C> {
    registry.register(Box::new(collector.clone()))?;
    Ok(collector)
}
