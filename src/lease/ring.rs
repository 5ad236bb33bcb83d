//! The requests for one ring's Leases.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering};

use futures::stream::{self, BoxStream, StreamExt};
use http::Method;
use http_body_util::BodyExt;
use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::ObjectReference;
use kube::ResourceExt;
use parking_lot::Mutex;

use super::api::{Leases, Refusal};
use super::format;
use super::listing::{Listed, Listing};
use crate::client::{Failure, get, with_query, within};
use crate::feed::wire::{self, EventType, Garbled, Lines, Split};
use crate::protocol::{
    LONGEST_REQUEST, LeaseId, Moment, Record, Revision, Snapshot, Stored, Wait, Write, revision, secs,
};

/// A replica's own beats test this watch, so it can be long.
const WATCH_SECONDS: u64 = 900;

pub(crate) enum Watched {
    /// `None` is a deletion.
    Changed(LeaseId, Option<Stored>, Revision),
    Ended(Result<(), Refusal>),
}

pub(crate) struct RingLeases {
    leases: Leases,
    ring: String,
    /// Each Lease as it was last seen, for the sake of others' labels and annotations.
    last_seen: Mutex<BTreeMap<LeaseId, Lease>>,
    /// A Lease that lost its label is missing from LISTs, yet cannot be created. For this many more the whole
    /// namespace is listed.
    wide_lists: AtomicU8,
    /// The names of the Leases that could not be read whole.
    damaged: Mutex<BTreeSet<String>>,
}

impl RingLeases {
    pub(crate) fn new(leases: Leases, ring: String) -> Self {
        let (last_seen, wide_lists, damaged) = Default::default();
        Self { leases, ring, last_seen, wide_lists, damaged }
    }

    fn path(&self, is_wide: bool, more: &[(&str, &str)]) -> String {
        let selector = if is_wide { String::new() } else { format!("{}={}", format::RING_LABEL, self.ring) };
        with_query(&self.leases.path, more.iter().copied().chain([("labelSelector", &*selector)]))
    }

    /// A second try goes on a new connection. Only if it is answered were the old ones dead, and not the server slow.
    async fn by<T>(
        &self,
        sent: Moment,
        wait: Wait,
        request: impl AsyncFnOnce(&Leases) -> Result<T, Refusal>,
    ) -> Result<T, Refusal> {
        let apart = wait.is_second_try.then(|| self.leases.for_second_try());
        let answer = request(apart.as_ref().unwrap_or(&self.leases)).await;
        if apart.is_some() && answer.is_ok() {
            self.suspect_connections(sent);
        }
        answer
    }

    pub(crate) async fn list(self: &Arc<Self>, sent: Moment, wait: Wait) -> Result<Snapshot, Refusal> {
        let widened =
            self.wide_lists.fetch_update(Ordering::Relaxed, Ordering::Relaxed, |n| n.checked_sub(1));
        let path = self.path(widened.is_ok(), &[]);
        let listing =
            async |leases: &Leases| leases.call(Method::GET, &path, Vec::new(), sent + wait.deadline).await;
        let Listing { metadata, items } = self.by(sent, wait, listing).await?;
        self.damaged.lock().retain(|name| items.iter().any(|it| it.lease.name_any() == *name));
        let leases: BTreeMap<_, _> = items.into_iter().filter_map(|listed| self.take_in(listed)).collect();
        self.last_seen.lock().retain(|id, _| leases.contains_key(id));
        Ok(Snapshot { revision: revision(metadata.resource_version.as_deref().unwrap_or_default()), leases })
    }

    /// Its last item is [`Watched::Ended`].
    pub(crate) fn watch(self: Arc<Self>, from: Revision) -> BoxStream<'static, Watched> {
        let (from, seconds) = (from.to_string(), WATCH_SECONDS.to_string());
        let path =
            self.path(false, &[("watch", "true"), ("resourceVersion", &from), ("timeoutSeconds", &seconds)]);
        let (sender, events) = futures::channel::mpsc::channel(16);
        let reading = async move {
            let (mut sender, deadline) = (sender, Moment::now() + secs(WATCH_SECONDS) + LONGEST_REQUEST);
            let ended = within(deadline, self.read(&path, &mut sender)).await;
            let _ = futures::SinkExt::send(
                &mut sender,
                Watched::Ended(ended.unwrap_or_else(|it| Err(it.into()))),
            )
            .await;
        };
        stream::select(events, stream::once(reading).filter_map(async |()| None)).boxed()
    }

    async fn read(
        self: &Arc<Self>,
        path: &str,
        sender: &mut futures::channel::mpsc::Sender<Watched>,
    ) -> Result<(), Refusal> {
        let answer =
            self.leases.for_second_try().pool.open(get(path), Moment::now() + LONGEST_REQUEST).await?;
        if !answer.status().is_success() {
            return Err(Refusal::Failed(answer.status().to_string()));
        }
        let (mut body, mut lines) = (answer.into_body(), Lines::default());
        while let Some(frame) = body.frame().await {
            let (chunk, mut events) =
                (frame.map_err(Failure::from_error)?.into_data().unwrap_or_default(), Vec::new());
            let pushed = lines.push(&chunk, |event| {
                let listed =
                    serde_json::from_str(wire::event_object(event.bytes)?.get()).map_err(|_| Garbled)?;
                let (is_deleted, revision) =
                    (event.r#type == EventType::Deleted, revision(&event.meta.resource_version));
                let changed = self.take_in(listed).map(|(id, stored)| {
                    self.last_seen.lock().retain(|known, _| !is_deleted || *known != id);
                    Watched::Changed(id, Some(stored).filter(|_| !is_deleted), revision)
                });
                events.extend(changed);
                Ok(())
            });
            for event in events {
                let _ = futures::SinkExt::send(sender, event).await;
            }
            pushed.map_err(|_| Refusal::Failed("the watch has failed".into()))?;
        }
        Ok(())
    }

    /// Names a damaged Lease once. A member's is mended by its next beat, and any other of ours is written back
    /// without its times.
    fn take_in(self: &Arc<Self>, Listed { lease, is_damaged }: Listed) -> Option<(LeaseId, Stored)> {
        let decoded = format::decode(&self.ring, &lease);
        if !is_damaged {
            self.damaged.lock().remove(&lease.name_any());
        } else if self.damaged.lock().insert(lease.name_any()) {
            tracing::warn!(lease = lease.name_any(), "a Lease has a time that cannot be read");
            if decoded.is_some() && format::holder(&lease).is_none() {
                let (this, lease) = (Arc::clone(self), lease.clone());
                tokio::spawn(async move { this.leases.put(&lease, Moment::now() + LONGEST_REQUEST).await });
            }
        }
        if decoded.is_some() && format::ring_of(&lease) != Some(&self.ring) {
            self.widen();
        }
        decoded.inspect(|(id, _)| _ = self.last_seen.lock().insert(id.clone(), lease))
    }

    /// Sends later requests on other connections than those that were there at `sent`.
    pub(crate) fn suspect_connections(&self, sent: Moment) {
        self.leases.pool.note_failure(&Failure::Deadline, sent);
    }

    /// Returns the revision that the write has made, or zero for a delete.
    pub(crate) async fn write(&self, write: &Write, sent: Moment, wait: Wait) -> Result<Revision, Refusal> {
        let Write { id, expected, record, .. } = write;
        let mut lease = format::encode(&self.ring, id, expected.as_ref(), record.as_ref(), Timestamp::now());
        if let Some(earlier) = self.last_seen.lock().get(id) {
            keep_foreign(&earlier.metadata.labels, &mut lease.metadata.labels);
            keep_foreign(&earlier.metadata.annotations, &mut lease.metadata.annotations);
            // A fence is no sign of life.
            if matches!(record, Some(Record::Member(it)) if it.beat.as_ref().is_some_and(|beat| beat.is_fenced))
            {
                lease.spec.clone_from(&earlier.spec);
            }
        }
        let request = async |leases: &Leases| match record {
            None => leases.delete(&lease.metadata, sent + wait.deadline).await.map(|()| 0),
            Some(_) => leases.put(&lease, sent + wait.deadline).await.map(|it| format::version(&it).revision),
        };
        let answer = self.by(sent, wait, request).await;
        if matches!(answer, Err(Refusal::Conflict)) && expected.is_none() {
            self.widen();
        }
        answer
    }

    /// What an Event about the ring names.
    pub(crate) fn reference(&self, namespace: &str) -> ObjectReference {
        ObjectReference {
            api_version: Some("coordination.k8s.io/v1".into()),
            kind: Some("Lease".into()),
            namespace: Some(namespace.to_owned()),
            name: Some(format::name(&self.ring, &LeaseId::Config)),
            uid: self.last_seen.lock().get(&LeaseId::Config).and_then(Lease::uid),
            ..ObjectReference::default()
        }
    }

    fn widen(&self) {
        self.wide_lists.store(2, Ordering::Relaxed);
    }
}

fn keep_foreign(earlier: &Option<BTreeMap<String, String>>, ours: &mut Option<BTreeMap<String, String>>) {
    let foreign = earlier.iter().flatten().filter(|(key, _)| !key.starts_with(format::PREFIX));
    ours.get_or_insert_default().extend(foreign.map(|(key, value)| (key.clone(), value.clone())));
}
