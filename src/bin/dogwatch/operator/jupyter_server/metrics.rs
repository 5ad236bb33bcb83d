//! Amalthea's `sessions_*` metrics, under the names that they have on the wire.
//!
//! A change is counted by the replica that wrote it, so sums over replicas are right and a restart
//! counts nothing twice.

use std::collections::HashMap;
use std::time::Duration;

use dogwatch::objects::quantity;
use dogwatch::{Cache, Handle, Tenure};
use kube::ResourceExt;
use parking_lot::Mutex;
use prometheus::{HistogramOpts, HistogramVec, IntCounterVec, Registry};

use super::resource::{JupyterServer, State};
use super::seal;
use crate::operator::kind::shared::{counter, registered};
use crate::operator::read::clock;

pub const DELETION_CHECK_PERIOD: Duration = Duration::from_secs(1);

struct Served {
    namespace: String,
    name: String,
    labels: Vec<String>,
    tenure: Tenure,
    /// Its status has been seen as dogwatch wrote it.
    was_sealed: bool,
}

pub struct Metrics {
    /// By uid.
    served: Mutex<HashMap<String, Served>>,
    /// The labels or annotations of a session that become labels here.
    keys: Vec<String>,
    created: IntCounterVec,
    deleted: IntCounterVec,
    changes: IntCounterVec,
    launch: HistogramVec,
    cpu: HistogramVec,
    memory: HistogramVec,
    disk: HistogramVec,
    gpus: HistogramVec,
}

impl Metrics {
    pub fn new(registry: &Registry, keys: &[String]) -> prometheus::Result<Self> {
        let names: Vec<_> = keys.iter().map(|key| label_name(key)).collect();
        let names: Vec<_> = names.iter().map(String::as_str).collect();
        let counter =
            |name: &str, help: &str, more: &[&str]| counter(registry, name, help, &[&names, more].concat());
        let histogram = |name: &str, help: &str, buckets: &[f64]| {
            registered(
                registry,
                HistogramVec::new(HistogramOpts::new(name, help).buckets(buckets.into()), &names),
            )
        };
        let metrics = Self {
            served: Mutex::default(),
            keys: keys.into(),
            created: counter("sessions_total_created_total", "JupyterServers created.", &[])?,
            deleted: counter("sessions_total_deleted_total", "JupyterServers deleted.", &[])?,
            changes: counter(
                "sessions_status_changes_total",
                "Changes of a JupyterServer's state.",
                &["status_from", "status_to"],
            )?,
            launch: histogram(
                "sessions_launch_duration_seconds",
                "Time from starting to running.",
                &[30., 60., 90., 120., 180., 240., 300., 480.],
            )?,
            cpu: histogram(
                "sessions_cpu_request_millicores_m",
                "CPU that new JupyterServers request.",
                &[100., 500., 1e3, 2e3, 3e3, 4e3],
            )?,
            memory: histogram(
                "sessions_memory_request_bytes_byte",
                "Memory that new JupyterServers request.",
                &[5e8, 1e9, 2e9, 4e9, 8e9, 16e9, 32e9],
            )?,
            disk: histogram(
                "sessions_disk_request_bytes_byte",
                "Storage that new JupyterServers request.",
                &[1e9, 4e9, 16e9, 32e9, 64e9, 128e9],
            )?,
            gpus: histogram(
                "sessions_gpu_request",
                "GPUs that new JupyterServers request.",
                &[0., 1., 2., 3., 4.],
            )?,
        };
        if keys.is_empty() {
            // A series that first appears at 1 shows no `increase()`, so these two are exported from the start.
            metrics.created.with_label_values(keys);
            metrics.deleted.with_label_values(keys);
        }
        Ok(metrics)
    }

    /// Called in a reconcile, so that [`Self::count_deletions`] knows of the session.
    pub fn expect_deletion_of(&self, server: &JupyterServer) {
        let Some(tenure) = Tenure::current() else { return };
        let labels = self.labels(server).into_iter().map(str::to_owned).collect();
        let mut served = self.served.lock();
        let was_sealed =
            !seal::is_broken(&server.status) || served.get(server.id()).is_some_and(|it| it.was_sealed);
        let (namespace, name) = (server.namespace().into(), server.name().into());
        served.insert(server.id().into(), Served { namespace, name, labels, tenure, was_sealed });
    }

    /// Called once the status of `server` has been written anew. Says whether another operator had written it
    /// while this replica served it. An earlier write may be from before the takeover, and proves nothing.
    pub fn was_overwritten(&self, server: &JupyterServer) -> bool {
        let mut served = self.served.lock();
        let was_sealed =
            served.get_mut(server.id()).is_some_and(|it| std::mem::replace(&mut it.was_sealed, true));
        was_sealed && seal::is_broken(&server.status)
    }

    pub fn state_written(&self, before: &JupyterServer, after: &JupyterServer) {
        let (from, to) = (before.state(), after.state());
        if from == to {
            return;
        }
        let labels = self.labels(after);
        let [from_label, to_label] =
            [from, to].map(|state| state.map_or("None".into(), |state| state.to_string()));
        self.changes.with_label_values(&[&labels[..], &[&from_label, &to_label]].concat()).inc();
        if from.is_none() {
            self.created.with_label_values(&labels).inc();
            let resources = after.spec.jupyter_server.resources();
            let requested = |resource| quantity::of(&resources["requests"][resource]);
            for (histogram, amount) in [
                (&self.cpu, requested("cpu").map(|cores| cores * 1e3)),
                (&self.memory, requested("memory")),
                (&self.disk, quantity::of(&after.spec.storage.size)),
                (&self.gpus, requested("nvidia.com/gpu").or(Some(0.0))),
            ] {
                amount.into_iter().for_each(|amount| histogram.with_label_values(&labels).observe(amount));
            }
        }
        if let (Some(since), Some(State::Running)) = (before.since(State::Starting), to) {
            self.launch.with_label_values(&labels).observe(clock::now().duration_since(since).as_secs_f64());
        }
    }

    /// Sessions have no finalizer, so no reconcile sees one being deleted: it only leaves the cache.
    /// So do the sessions of a shard that is handed over, and only those of a shard that is still held count.
    pub fn count_deletions(&self, servers: &Cache<JupyterServer>, handle: &Handle) {
        self.served.lock().retain(|uid, Served { namespace, name, labels, tenure, .. }| {
            if tenure.token().is_cancelled() {
                return false;
            }
            let is_gone = servers.get(namespace, name).is_none_or(|server| server.id() != uid);
            if is_gone && servers.is_proven(namespace) && handle.tenure(namespace).is_some() {
                self.deleted.with_label_values(labels).inc();
            }
            !is_gone
        });
    }

    fn labels<'a>(&self, server: &'a JupyterServer) -> Vec<&'a str> {
        let value =
            |key: &String| server.labels().get(key).map(String::as_str).or_else(|| server.annotation(key));
        self.keys.iter().map(|key| value(key).unwrap_or_default()).collect()
    }
}

/// A key as a Prometheus label: `renku.io/username` is `renku_io_username`.
pub fn label_name(key: &str) -> String {
    let fits = |index, c: char| c.is_ascii_alphabetic() || (index > 0 && c.is_ascii_digit());
    key.chars().enumerate().map(|(index, c)| if fits(index, c) { c } else { '_' }).collect()
}
