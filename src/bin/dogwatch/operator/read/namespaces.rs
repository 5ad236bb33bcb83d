//! What a session's Namespace says: its annotations, and whether it is being deleted.
//!
//! Namespaces are fetched, not watched: a Role can grant `get` on its own namespace, but no watch.
//! Everything must also work without that right.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    sync::Once,
    time::Duration,
};

use futures::{StreamExt, stream};
use k8s_openapi::{
    api::authorization::v1::{ResourceAttributes, SelfSubjectAccessReview},
    api::core::v1::Namespace,
    apimachinery::pkg::apis::meta::v1::ObjectMeta,
    jiff::Timestamp,
};
use kube::{Api, Client, core::Status};
use parking_lot::Mutex;
use tokio::time::Instant;

use super::make_room;

pub const TERMINATING: &str = "its namespace is being deleted, so nothing is written there";
/// How long a session in a terminating namespace is left alone.
pub const RECHECK: Duration = Duration::from_secs(300);
/// The cause that the API server gives when it refuses to create something there.
const CAUSE: &str = "NamespaceTerminating";
/// Kubernetes begins to empty a namespace five seconds after its deletion.
const RECENT: Duration = Duration::from_secs(1);
/// Long enough for a slow API server, where a further read would add most to the wait.
const NEWBORN: Duration = Duration::from_secs(20);
/// How long a missing right is not asked for again, where that can cost only a refused write.
const FORBIDDEN: Duration = Duration::from_secs(60);
const FORGET: Duration = Duration::from_secs(3600);

#[derive(Clone)]
struct Known {
    read: Instant,
    is_forbidden: bool,
    is_terminating: bool,
    /// Only ours.
    annotations: BTreeMap<String, String>,
}

pub struct Namespaces {
    api: Api<Namespace>,
    started: Timestamp,
    known: Mutex<HashMap<String, Known>>,
    /// Whether each may be read, and when that was asked. The empty name stands for all.
    readable: Mutex<HashMap<String, (bool, Instant)>>,
    /// By the session's uid, since a namespace's name is reused.
    closed: Mutex<HashMap<String, Instant>>,
    warned: Once,
}

impl Namespaces {
    pub fn new(client: Client) -> Self {
        Self {
            api: Api::all(client),
            started: Timestamp::now(),
            known: Mutex::default(),
            readable: Mutex::default(),
            closed: Mutex::default(),
            warned: Once::new(),
        }
    }

    /// Fails if the annotation may exist but could not be read, since it may be what protects a session.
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

    /// To be asked before each write for `session`. Fails as a create would in a terminating namespace.
    ///
    /// `is_new` says that the session has yet to be served. One that was created a moment ago shows
    /// by that alone that its namespace is open. For an older one a reading of that age does as well:
    /// its first write is a create, which the API server would refuse.
    pub async fn admit(&self, session: &ObjectMeta, is_new: bool) -> kube::Result<()> {
        let is_newborn = session.creation_timestamp.as_ref().is_some_and(|created| {
            created.0 >= self.started && Timestamp::now().duration_since(created.0).unsigned_abs() < NEWBORN
        });
        let (namespace, uid) = (session.namespace.as_deref(), session.uid.as_deref());
        match (is_new, is_newborn) {
            (true, true) if !self.is_closed(uid) => Ok(()),
            (true, _) => self.check(namespace, uid, NEWBORN).await,
            (false, _) => self.check(namespace, uid, Duration::ZERO).await,
        }
    }

    /// As [`Self::admit`], for Events, which come in storms.
    pub async fn admit_event(&self, namespace: Option<&str>, uid: Option<&str>) -> kube::Result<()> {
        self.check(namespace, uid, RECENT).await
    }

    /// Leaves a session alone for a while. Without the right to get namespaces, this is all that is known.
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
        // An old "terminating" may be about an earlier namespace of this name.
        let will_do = |known: &Known| {
            !known.is_terminating
                && known.read.elapsed() < if known.is_forbidden { FORBIDDEN } else { max_age }
        };
        // If the namespace cannot be read, the write itself finds out.
        let namespace = namespace.unwrap_or_default();
        if self.is_closed(uid)
            || ((self.may_read("").await || self.may_read(namespace).await)
                && self.read(namespace, will_do).await.is_ok_and(|known| known.is_terminating))
        {
            return Err(kube::Error::Api(Status::failure(TERMINATING, CAUSE).with_code(403).boxed()));
        }
        Ok(())
    }

    /// The right is optional, so its absence must not fill the audit log and the metrics with 403s.
    async fn may_read(&self, namespace: &str) -> bool {
        let is_current =
            |&(allowed, asked): &(bool, Instant)| asked.elapsed() < if allowed { FORGET } else { FORBIDDEN };
        if let Some((allowed, _)) = self.readable.lock().get(namespace).copied().filter(is_current) {
            return allowed;
        }
        let attributes = ResourceAttributes {
            verb: Some("get".into()),
            resource: Some("namespaces".into()),
            namespace: Some(namespace.into()),
            name: Some(namespace.into()),
            ..Default::default()
        };
        let mut review = SelfSubjectAccessReview::default();
        review.spec.resource_attributes = Some(attributes);
        let reviews = Api::<SelfSubjectAccessReview>::all(self.api.clone().into_client());
        let Ok(answer) = reviews.create(&Default::default(), &review).await else { return false };
        let allowed = answer.status.is_some_and(|status| status.allowed);
        let mut all = self.readable.lock();
        make_room(&mut all, is_current);
        all.insert(namespace.into(), (allowed, Instant::now()));
        allowed
    }

    async fn read(&self, namespace: &str, will_do: impl Fn(&Known) -> bool) -> kube::Result<Known> {
        let before = self.known.lock().get(namespace).cloned();
        if let Some(known) = before.as_ref().filter(|known| will_do(known)) {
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
            // The ServiceAccount of Kubeflow's controller has no such right, and must be enough.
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
