//! The switch that pauses all stopping and deleting: a Lease named `<ring>-paused`. This is a stored format.
//!
//! Only the Lease's existence counts. It lacks the ring's label, so that deleting the ring's Leases by label,
//! does not end a pause.

use std::fmt;

use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::Lease;
use kube::api::{DeleteParams, ListParams, ObjectMeta, PostParams};
use kube::{Api, Client, ResourceExt};
use serde::Serialize;

const REASON: &str = "dogwatch.dev/reason";

#[derive(Clone, Debug, Serialize)]
pub struct Pause {
    pub since: Option<Timestamp>,
    pub reason: Option<String>,
}

impl fmt::Display for Pause {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let since = self.since.map(|time| format!(" since {time:.0}")).unwrap_or_default();
        let reason = self.reason.as_ref().map(|reason| format!(": {reason}")).unwrap_or_default();
        write!(out, "paused{since}{reason}")
    }
}

pub struct PauseSwitch {
    leases: Api<Lease>,
    name: String,
}

impl PauseSwitch {
    pub fn new(client: &Client, namespace: &str, ring: &str) -> Self {
        Self { leases: Api::namespaced(client.clone(), namespace), name: format!("{ring}-paused") }
    }

    /// The pause that is in force, if any. It is read with a LIST, since a replica may lack the right to get
    /// Leases.
    pub async fn read(&self) -> kube::Result<Option<Pause>> {
        let only_it = ListParams::default().fields(&format!("metadata.name={}", self.name));
        Ok(self.leases.list_metadata(&only_it).await?.items.pop().map(|lease| Pause {
            since: lease.creation_timestamp().map(|time| time.0),
            reason: lease.annotations().get(REASON).cloned(),
        }))
    }

    /// A pause that is in force stays as it is.
    pub async fn pause(&self, reason: Option<String>) -> kube::Result<()> {
        let annotations = reason.map(|reason| [(REASON.to_owned(), reason)].into());
        let metadata = ObjectMeta { name: Some(self.name.clone()), annotations, ..ObjectMeta::default() };
        done_unless(409, self.leases.create(&PostParams::default(), &Lease { metadata, spec: None }).await)
    }

    pub async fn resume(&self) -> kube::Result<()> {
        done_unless(404, self.leases.delete(&self.name, &DeleteParams::default()).await)
    }
}

/// `already` is the status by which the API server says that there was nothing to do.
fn done_unless<T>(already: u16, answer: kube::Result<T>) -> kube::Result<()> {
    match answer {
        Err(kube::Error::Api(status)) if status.code == already => Ok(()),
        other => other.map(drop),
    }
}
