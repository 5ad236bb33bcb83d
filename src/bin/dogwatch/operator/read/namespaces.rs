//! What a session's Namespace says: its annotations, and whether it is being deleted.
//!
//! Namespaces are fetched, not watched: a Role can grant `get` on its own namespace, but no watch.
//! Everything must also work without that right.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Once;
use std::time::Duration;

use futures::{StreamExt, stream};
use k8s_openapi::api::core::v1::Namespace;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use k8s_openapi::jiff::Timestamp;
use kube::core::Status;
use kube::{Api, Client};
use parking_lot::Mutex;
use serde_json::json;
use tokio::time::Instant;

use super::access::is_allowed;
use super::{clock, make_room};

pub const TERMINATING: &str = "its namespace is being deleted, so nothing is written there";
/// How long a session in a terminating namespace is left alone.
pub const RECHECK: Duration = Duration::from_secs(300);
/// The cause that the API server gives when it refuses to create something there.
const CAUSE: &str = "NamespaceTerminating";
/// How old a reading of the namespace may be before an Event is posted. Kubernetes begins to empty a
/// namespace five seconds after its deletion, so a reading of this age still sees the deletion before the
/// Events that it causes.
const RECENT: Duration = Duration::from_secs(1);
/// How long a session counts as just created, and how old a reading may be before a session's first write. It
/// covers a slow API server, where one more read would add most to the user's wait.
const JUST_CREATED: Duration = Duration::from_secs(20);
/// After a refusal, the right to get a namespace is not tried again before a write for this long. At worst,
/// one write goes to a terminating namespace and is refused.
const FORBIDDEN: Duration = Duration::from_secs(60);
const FORGET: Duration = Duration::from_secs(3600);

#[derive(Clone)]
struct Known {
    read: Instant,
    is_forbidden: bool,
    is_terminating: bool,
    /// Only the annotations under `dogwatch.dev`.
    annotations: BTreeMap<String, String>,
}

pub struct Namespaces {
    api: Api<Namespace>,
    started: Timestamp,
    known: Mutex<HashMap<String, Known>>,
    /// By namespace, whether it may be read, and when that was asked. The empty name stands for all
    /// namespaces.
    readable: Mutex<HashMap<String, (bool, Instant)>>,
    /// When each session was found to be in a terminating namespace. The key is the session's uid, because a
    /// new namespace of the same name must be served at once.
    closed: Mutex<HashMap<String, Instant>>,
    warned: Once,
}

impl Namespaces {
    pub fn new(client: Client) -> Self {
        Self {
            api: Api::all(client),
            started: clock::now(),
            known: Mutex::default(),
            readable: Mutex::default(),
            closed: Mutex::default(),
            warned: Once::new(),
        }
    }

    /// An annotation of the namespace, as read at most `max_age` ago. The annotation may be what protects a
    /// session from a stop or a restart, so a failed read is an error and not `None`. Only the lack of the
    /// right is no error: see [`Self::is_forbidden`].
    pub async fn annotation(
        &self,
        namespace: &str,
        key: &str,
        max_age: Duration,
    ) -> kube::Result<Option<String>> {
        Ok(self.read(namespace, |known| known.read.elapsed() < max_age).await?.annotations.remove(key))
    }

    /// Whether the latest attempt to read `namespace` was refused for lack of the right.
    pub fn is_forbidden(&self, namespace: &str) -> bool {
        self.known.lock().get(namespace).is_some_and(|known| known.is_forbidden)
    }

    /// Those of `names` that are seen to be terminating. For `plan` and `explain`, which ask once.
    pub async fn terminating(&self, names: impl Iterator<Item = &str>) -> HashSet<String> {
        let names: HashSet<_> = names.map(str::to_owned).collect();
        let history = stream::iter(names).map(async |name| {
            self.read(&name, |_| true).await.is_ok_and(|known| known.is_terminating).then_some(name)
        });
        history.buffer_unordered(16).filter_map(std::future::ready).collect().await
    }

    /// Fails, as a create would, if the session's namespace is being deleted. Call it before each write for
    /// `session`.
    ///
    /// `is_new` says that the session has yet to be served, and a user is waiting. If it was created a moment
    /// ago, its namespace was open then, and is not read. If it is older, a reading from a moment ago will
    /// do: its first write is a create, which the API server itself refuses in a terminating namespace.
    pub async fn admit(&self, session: &ObjectMeta, is_new: bool) -> kube::Result<()> {
        let is_just_created = session.creation_timestamp.as_ref().is_some_and(|created| {
            created.0 >= self.started && clock::now().duration_since(created.0).unsigned_abs() < JUST_CREATED
        });
        let (namespace, uid) = (session.namespace.as_deref(), session.uid.as_deref());
        match (is_new, is_just_created) {
            (true, true) if !self.is_closed(uid) => Ok(()),
            (true, _) => self.check(namespace, uid, JUST_CREATED).await,
            (false, _) => self.check(namespace, uid, Duration::ZERO).await,
        }
    }

    /// As [`Self::admit`], for Events. Many come at once, so they share a reading that is up to a second old.
    pub async fn admit_event(&self, namespace: Option<&str>, uid: Option<&str>) -> kube::Result<()> {
        self.check(namespace, uid, RECENT).await
    }

    /// Records that a write for this session was refused because its namespace is being deleted. Its writes
    /// then fail here for [`RECHECK`]. Without the right to get namespaces, such a refusal is the only way to
    /// find out.
    pub fn close(&self, uid: Option<&str>) {
        if let Some(uid) = uid.filter(|_| !self.is_closed(uid)) {
            let mut closed = self.closed.lock();
            make_room(&mut closed, |since| since.elapsed() < RECHECK);
            closed.insert(uid.into(), Instant::now());
        }
    }

    fn is_closed(&self, uid: Option<&str>) -> bool {
        uid.is_some_and(|uid| self.closed.lock().get(uid).is_some_and(|since| since.elapsed() < RECHECK))
    }

    async fn check(&self, namespace: Option<&str>, uid: Option<&str>, max_age: Duration) -> kube::Result<()> {
        // A namespace that was terminating may have gone and been created again, so that state is always read
        // afresh.
        let is_usable = |known: &Known| {
            !known.is_terminating
                && known.read.elapsed() < if known.is_forbidden { FORBIDDEN } else { max_age }
        };
        // If the namespace cannot be read, the write itself finds out.
        let namespace = namespace.unwrap_or_default();
        if self.is_closed(uid)
            || ((self.may_read("").await || self.may_read(namespace).await)
                && self.read(namespace, is_usable).await.is_ok_and(|known| known.is_terminating))
        {
            return Err(kube::Error::Api(Status::failure(TERMINATING, CAUSE).with_code(403).boxed()));
        }
        Ok(())
    }

    /// Whether this replica may get the namespace. The right is optional, and trying without it would fill
    /// the audit log and the metrics with 403s. So an access review is asked first.
    async fn may_read(&self, namespace: &str) -> bool {
        let is_current =
            |&(allowed, asked): &(bool, Instant)| asked.elapsed() < if allowed { FORGET } else { FORBIDDEN };
        if let Some((allowed, _)) = self.readable.lock().get(namespace).copied().filter(is_current) {
            return allowed;
        }
        let attributes =
            json!({"verb": "get", "resource": "namespaces", "namespace": namespace, "name": namespace});
        let client = self.api.clone().into_client();
        let Ok(allowed) = is_allowed(&client, None, attributes).await else { return false };
        let mut all = self.readable.lock();
        make_room(&mut all, is_current);
        all.insert(namespace.into(), (allowed, Instant::now()));
        allowed
    }

    async fn read(&self, namespace: &str, is_usable: impl Fn(&Known) -> bool) -> kube::Result<Known> {
        let before = self.known.lock().get(namespace).cloned();
        if let Some(known) = before.as_ref().filter(|known| is_usable(known)) {
            return Ok(known.clone());
        }
        let read = Instant::now();
        let known = match self.api.get_metadata(namespace).await {
            Ok(found) => {
                let mut annotations = found.metadata.annotations.unwrap_or_default();
                annotations.retain(|key, _| key.contains("dogwatch.dev/"));
                let is_terminating = found.metadata.deletion_timestamp.is_some();
                Known { read, is_forbidden: false, is_terminating, annotations }
            }
            // dogwatch must work under the ServiceAccount of Kubeflow's controller, which may not get
            // namespaces. So a 403 is no error.
            Err(kube::Error::Api(status)) if status.code == 403 => {
                self.warned.call_once(|| {
                    tracing::warn!(namespace, "may not get namespaces, so their annotations are not seen");
                });
                let annotations = before.map(|known| known.annotations).unwrap_or_default();
                Known { read, is_forbidden: true, is_terminating: false, annotations }
            }
            Err(error) => return Err(error),
        };
        let mut all = self.known.lock();
        make_room(&mut all, |known| known.read.elapsed() < FORGET);
        all.insert(namespace.into(), known.clone());
        Ok(known)
    }
}

/// Whether a write was refused, by the API server or by [`Namespaces::admit`], because the namespace is
/// being deleted. That is nobody's fault.
pub fn is_terminating(error: &kube::Error) -> bool {
    let kube::Error::Api(status) = error else { return false };
    let mut causes = status.details.iter().flat_map(|details| &details.causes);
    status.reason == CAUSE || causes.any(|cause| cause.reason == CAUSE)
}
