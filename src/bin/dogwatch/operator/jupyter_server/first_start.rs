//! The evidence that a session has never run, without which no threshold deletes it.
//!
//! A pod can start, be worked in and be lost while no replica looks, and it leaves no trace. So
//! `neverRan` in the status only says that nobody saw it run. It is believed only by a replica that has
//! looked at the session every second since before it had a StatefulSet. That is kept in memory, so a
//! restart, a hand-over, a pause of the process or a broken watch each leave the session in doubt.

use std::collections::HashMap;
use std::time::Duration;

use kube::ResourceExt;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::dependents::Dependents;
use super::pod_status;
use super::resource::JupyterServer;

pub const PERIOD: Duration = Duration::from_secs(1);
/// Too short for a pod to be made, get ready and be lost again.
const LONGEST_GAP: Duration = Duration::from_secs(5);

/// By uid, the sessions that have been watched without a gap and have not run.
#[derive(Default)]
pub struct FirstStarts(Mutex<HashMap<String, FirstStart>>);

struct FirstStart {
    namespace: String,
    name: String,
    /// The uid of its first pod, once it has one.
    pod: Option<String>,
    seen: Instant,
}

impl FirstStarts {
    /// Begins to watch `server` if it is too new to have had a pod.
    pub fn begin(&self, server: &JupyterServer, dependents: &Dependents) {
        if server.state().is_none() && dependents.statefulset.is_none() {
            let (namespace, name) = (server.namespace().into(), server.name().into());
            let start = FirstStart { namespace, name, pod: None, seen: Instant::now() };
            self.0.lock().insert(server.id().into(), start);
        }
    }

    /// To be called every [`PERIOD`]. `look` finds a session by its namespace and name, unless the caches
    /// may be out of date.
    pub fn check<S: AsRef<JupyterServer>>(&self, look: impl Fn(&str, &str) -> Option<(S, Dependents)>) {
        self.0.lock().retain(|uid, start| {
            look(&start.namespace, &start.name).is_some_and(|(server, dependents)| {
                server.as_ref().id() == uid && start.goes_on(server.as_ref(), &dependents)
            })
        });
    }

    /// Whether this replica knows that `server` has never run.
    pub fn never_ran(&self, server: &JupyterServer, dependents: &Dependents) -> bool {
        self.0.lock().get_mut(server.id()).is_some_and(|start| start.goes_on(server, dependents))
    }
}

impl FirstStart {
    /// Takes one more look, and says whether the session is still known never to have run. A pod that has gone
    /// or been replaced may have been ready since the last look, so that ends the evidence.
    fn goes_on(&mut self, server: &JupyterServer, dependents: &Dependents) -> bool {
        let pod = dependents.pod.as_ref().map(|pod| &pod.typed);
        let uid = pod.and_then(ResourceExt::uid);
        let goes_on = self.seen.elapsed() < LONGEST_GAP
            && (server.state().is_none() || server.never_ran())
            && (self.pod.is_none() || self.pod == uid)
            && !pod.is_some_and(pod_status::has_served);
        if goes_on {
            (self.pod, self.seen) = (uid, Instant::now());
        }
        goes_on
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::operator::jupyter_server::dependents;
    use crate::operator::jupyter_server::resource::example;

    #[tokio::test(start_paused = true)]
    async fn a_pause_or_a_lost_pod_is_a_gap() {
        let (server, starts) = (example(json!({})), FirstStarts::default());
        let (pending, none) = (dependents::example(1, Some(json!({}))), dependents::example(1, None));
        starts.begin(&server, &none);
        assert!(!starts.never_ran(&server, &none), "its StatefulSet was there first");

        starts.begin(&server, &Dependents::default());
        assert!(starts.never_ran(&server, &none) && starts.never_ran(&server, &pending));
        assert!(!starts.never_ran(&server, &none));

        starts.begin(&server, &Dependents::default());
        tokio::time::advance(LONGEST_GAP).await;
        assert!(!starts.never_ran(&server, &none));
    }
}
