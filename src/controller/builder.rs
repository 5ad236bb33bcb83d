//! Describing a controller.

use std::fmt::Display;
use std::sync::Arc;
use std::time::Duration;

use futures::future::{BoxFuture, OptionFuture};
use futures::stream::BoxStream;
use futures::{FutureExt, Stream, StreamExt, TryFuture, TryFutureExt};
use kube::runtime::controller::{self, Action};
use kube::runtime::reflector::ObjectRef;
use kube::runtime::watcher;

use super::pass::Verdict;
use super::registry::Registry;
use super::relation::Relation;
use super::{Cache, Spec, Watch, Watchable};
use crate::feed::{Key, Object, WatchedKind};
use crate::protocol::secs;

const UNREAD_RESULTS: usize = 1024;

/// An item of kube's own stream of results.
type Outcome<K, E> = Result<(ObjectRef<K>, Action), controller::Error<E, watcher::Error>>;

/// A controller of `K` being described; see [`Ring::controller`](crate::Ring::controller). It takes
/// effect with [`reconcile`](Self::reconcile).
///
/// By default a related object must be in the namespace of the object that it relates to, since only
/// then is it in that one's shard. [`Watch::everywhere`] lifts that for one kind, and
/// [`unsharded`](Self::unsharded) for all. [`Ring::run`](crate::Ring::run) refuses a relation that cannot work.
///
/// ```
/// # use std::sync::Arc;
/// # use std::time::Duration;
/// use dogwatch::{Action, Ring};
/// use k8s_openapi::api::apps::v1::{Deployment, ReplicaSet};
/// use k8s_openapi::api::core::v1::ConfigMap;
/// use kube::ResourceExt;
/// use kube::runtime::{reflector::ObjectRef, watcher};
///
/// async fn reconcile(_: Arc<Deployment>, _: Arc<()>) -> Result<Action, kube::Error> {
///     Ok(Action::await_change())
/// }
///
/// fn register(ring: &Ring) {
///     ring.controller::<Deployment>(watcher::Config::default())
///         .owns::<ReplicaSet>(watcher::Config::default())
///         .watches(watcher::Config::default(), |config: &ConfigMap| {
///             Some(ObjectRef::new(config.labels().get("app")?).within(&config.namespace()?))
///         })
///         .concurrency(4)
///         .reconcile(reconcile, |_, _, _| Action::requeue(Duration::from_secs(5)), Arc::new(()));
/// }
/// ```
#[must_use = "a controller does nothing until `reconcile` is called"]
pub struct ControllerBuilder<'ring, K: Watchable> {
    registry: &'ring Registry,
    spec: Spec,
    watch: Watch<K>,
    relations: Vec<(Arc<WatchedKind>, Relation)>,
    /// `None` stands for every object.
    triggers: Vec<BoxStream<'static, Option<Key>>>,
    shutdowns: Vec<BoxFuture<'static, ()>>,
}

impl<'ring, K: Watchable> ControllerBuilder<'ring, K> {
    pub(crate) fn new(registry: &'ring Registry, watch: &Watch<K>) -> Self {
        let primary = registry.kind(&Watch { is_essential: true, ..watch.clone() });
        let spec = Spec {
            name: primary.identity.api.kind.to_lowercase().into(),
            essential: vec![Arc::clone(&primary)],
            related: Vec::new(),
            primary,
            concurrency: 16,
            timeout: secs(300),
            debounce: Duration::ZERO,
            may_block: true,
            unsharded: false.into(),
        };
        let (relations, triggers, shutdowns) = Default::default();
        Self { registry, spec, watch: watch.clone(), relations, triggers, shutdowns }
    }

    /// Runs this controller whole on one replica, the holder of shard 0, with the proof, gate, standby and
    /// takeover of that shard. It may then relate any objects, and every cache is complete in its
    /// reconciles. All of a ring's unsharded controllers run on the same replica.
    ///
    /// Its tenure is not that of a namespace: a sharded controller can write to the same object at the
    /// same time, from another replica.
    ///
    /// ```
    /// # use k8s_openapi::api::core::v1::{Node, Pod};
    /// # use kube::runtime::watcher::Config;
    /// # fn register(ring: &dogwatch::Ring) {
    /// let controller = ring.controller::<Node>(Config::default()).unsharded().owns::<Pod>(Config::default());
    /// # }
    /// ```
    pub fn unsharded(self) -> Self {
        self.spec.unshard();
        self
    }

    /// A reader of the reconciled kind, for mappers above all.
    ///
    /// ```
    /// # use k8s_openapi::api::core::v1::{Node, Service};
    /// # use kube::runtime::{reflector::ObjectRef, watcher::Config};
    /// # fn register(ring: &dogwatch::Ring) {
    /// let controller = ring.controller::<Service>(Config::default());
    /// let (services, nodes) = (controller.store(), dogwatch::Watch::new(Config::default()).everywhere());
    /// let controller = controller.watches(nodes, move |_: &Node| {
    ///     services.state().into_iter().map(|service| ObjectRef::from_obj(&*service))
    /// });
    /// # }
    /// ```
    #[must_use]
    pub fn store(&self) -> Cache<K> {
        self.registry.cache(self.watch.clone())
    }

    /// Its name in logs and metrics, unique in the ring. Default: the kind, in lower case.
    pub fn named(mut self, name: &str) -> Self {
        self.spec.name = name.into();
        self
    }

    /// Reconciles the owner of a `Child` when that changes. Owners are matched by group and kind,
    /// whatever version the reference names. As in Kubernetes, a namespaced owner is in its child's
    /// namespace; for children elsewhere use [`watches`](Self::watches).
    pub fn owns<Child: Watchable>(self, watch: impl Into<Watch<Child>>) -> Self {
        let owner = self.spec.primary.identity.clone();
        self.relate(&watch.into(), move |child| {
            let meta = child.meta();
            let namespace = meta.namespace.as_deref().filter(|_| owner.is_namespaced).unwrap_or_default();
            let owners = meta.owner_references.iter().flatten().filter(|reference| {
                let group = reference.api_version.rsplit_once('/').map_or("", |(group, _)| group);
                reference.kind == owner.api.kind && group == owner.api.group
            });
            owners.map(|reference| Key::new(namespace, &reference.name)).collect()
        })
    }

    /// Reconciles the objects that `mapper` names when an `Other` changes. It is asked about the old
    /// and the new version, and must not block. If it may not name an object in another namespace and does,
    /// that trigger is lost, and shows in `dogwatch_dropped_relations_total`, `/shards` and `status`.
    pub fn watches<Other: Watchable, Refs: IntoIterator<Item = ObjectRef<K>>>(
        self,
        watch: impl Into<Watch<Other>>,
        mapper: impl Fn(&Other) -> Refs + Send + Sync + 'static,
    ) -> Self {
        let key_of = self.keys();
        self.relate(&watch.into(), move |other| mapper(other).into_iter().map(key_of).collect())
    }

    fn relate<Other: Watchable>(
        mut self,
        watch: &Watch<Other>,
        mapper: impl Fn(&Other) -> Vec<Key> + Send + Sync + 'static,
    ) -> Self {
        let kind = self.registry.kind(watch);
        self.spec.essential.extend(watch.is_essential.then(|| Arc::clone(&kind)));
        self.spec.related.push(Arc::clone(&kind));
        let mapper = move |object: &Object| object.downcast_ref().map(&mapper).unwrap_or_default();
        self.relations.push((kind, Relation { filter: watch.filter(), mapper: Some(Box::new(mapper)) }));
        self
    }

    /// Reconciles each object that `triggers` yields, if this replica serves it. Every replica needs
    /// the same triggers, since each drops those of the others' shards.
    pub fn reconcile_on(mut self, triggers: impl Stream<Item = ObjectRef<K>> + Send + 'static) -> Self {
        self.triggers.push(triggers.map(self.keys()).map(Some).boxed());
        self
    }

    /// Reconciles every object that this replica serves whenever `triggers` yields. Changes still go first.
    ///
    /// ```
    /// # use k8s_openapi::api::core::v1::ConfigMap;
    /// # use kube::runtime::watcher::Config;
    /// # fn register(ring: &dogwatch::Ring) {
    /// let (reload, reloads) = futures::channel::mpsc::channel(1);
    /// let controller = ring.controller::<ConfigMap>(Config::default()).reconcile_all_on(reloads);
    /// # }
    /// ```
    pub fn reconcile_all_on(mut self, triggers: impl Stream<Item = ()> + Send + 'static) -> Self {
        self.triggers.push(triggers.map(|()| None).boxed());
        self
    }

    /// Once `trigger` completes, no controller of this replica starts another reconcile. When those under
    /// way have ended, it hands its shards over and [`Ring::run`](crate::Ring::run) returns. Until then
    /// nobody serves them, so keep reconciles short. A signal still ends the ring at once.
    ///
    /// ```
    /// # use k8s_openapi::api::core::v1::ConfigMap;
    /// # use kube::runtime::watcher::Config;
    /// # fn register(ring: &dogwatch::Ring, stop: tokio_util::sync::CancellationToken) {
    /// let controller = ring.controller::<ConfigMap>(Config::default()).graceful_shutdown_on(stop.cancelled_owned());
    /// # }
    /// ```
    pub fn graceful_shutdown_on(mut self, trigger: impl Future<Output = ()> + Send + 'static) -> Self {
        self.shutdowns.push(trigger.boxed());
        self
    }

    /// Reconciles a changed object only once it has had no trigger for `period`, or after ten such
    /// periods. At most an hour. Default: zero.
    ///
    /// ```
    /// # use k8s_openapi::api::core::v1::ConfigMap;
    /// # use kube::runtime::watcher::Config;
    /// # fn register(ring: &dogwatch::Ring) {
    /// let controller = ring.controller::<ConfigMap>(Config::default()).debounce(std::time::Duration::from_secs(1));
    /// # }
    /// ```
    pub fn debounce(mut self, period: Duration) -> Self {
        self.spec.debounce = period;
        self
    }

    /// How many objects one replica reconciles at once. Default: 16.
    ///
    /// Namespaces take turns. Objects that keep failing, and namespaces whose reconciles fail slowly, get
    /// three quarters of the workers at most.
    pub fn concurrency(mut self, concurrency: u16) -> Self {
        self.spec.concurrency = usize::from(concurrency);
        self
    }

    /// How long one reconcile may take before it is cancelled, reported and retried. Default: 5 minutes.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.spec.timeout = timeout;
        self
    }

    /// Runs reconciles as tasks on the runtime, which takes much less processor time than the
    /// thread that each gets by default.
    ///
    /// Only for a reconciler that makes no blocking call and no long computation. One that does
    /// can hold up the replica's watches and renewals, and so cost it its shards.
    pub fn never_blocks(mut self) -> Self {
        self.spec.may_block = false;
        self
    }

    /// Adds the controller to the ring. The arguments are those of kube's
    /// [`Controller::run`](kube::runtime::Controller::run).
    ///
    /// A reconcile is dropped at its next `await` when its [`Tenure`](crate::Tenure) ends. Errors are
    /// logged before they go to `error_policy`; a panic or a time-out is retried with back-off.
    pub fn reconcile<Reconciled, Context>(
        self,
        reconciler: impl Fn(Arc<K>, Arc<Context>) -> Reconciled + Send + Sync + 'static,
        error_policy: impl Fn(Arc<K>, &Reconciled::Error, Arc<Context>) -> Action + Send + Sync + 'static,
        context: Arc<Context>,
    ) where
        Reconciled: TryFuture<Ok = Action, Error: Display> + Send + 'static,
        Context: Send + Sync + 'static,
    {
        self.add(reconciler, error_policy, context, |_, _| None);
    }

    /// Like [`reconcile`](Self::reconcile), and returns the results as kube's `Controller::run` does. The
    /// stream ends with the ring. A reconcile waits for room in it, so read it or drop it.
    ///
    /// It has no item for a reconcile that panicked, timed out or lost its tenure, nor for a feed's
    /// fault. The ring logs those.
    ///
    /// ```
    /// # use std::sync::Arc;
    /// # use dogwatch::{Action, Ring};
    /// # use futures::StreamExt;
    /// # use k8s_openapi::api::core::v1::ConfigMap;
    /// # use kube::runtime::watcher::Config;
    /// # async fn reconcile(_: Arc<ConfigMap>, _: Arc<()>) -> kube::Result<Action> { Ok(Action::await_change()) }
    /// # async fn run(ring: Ring) -> Result<(), dogwatch::Error> {
    /// let controller = ring.controller::<ConfigMap>(Config::default());
    /// let results = controller.run(reconcile, |_, _, _| Action::await_change(), Arc::new(()));
    /// tokio::spawn(results.for_each(async |result| println!("{result:?}")));
    /// ring.run().await
    /// # }
    /// ```
    pub fn run<Reconciled, Context>(
        self,
        reconciler: impl Fn(Arc<K>, Arc<Context>) -> Reconciled + Send + Sync + 'static,
        error_policy: impl Fn(Arc<K>, &Reconciled::Error, Arc<Context>) -> Action + Send + Sync + 'static,
        context: Arc<Context>,
    ) -> BoxStream<'static, Outcome<K, Reconciled::Error>>
    where
        Reconciled: TryFuture<Ok = Action, Error: Display + Send> + Send + 'static,
        Context: Send + Sync + 'static,
    {
        let (sender, mut results) = tokio::sync::mpsc::channel(UNREAD_RESULTS);
        let (dyntype, ended) = (self.watch.dyntype.clone(), self.registry.ended.token().clone());
        self.add(reconciler, error_policy, context, move |object, result| {
            let (reference, sender) = (ObjectRef::from_obj_with(object, dyntype.clone()), sender.clone());
            let outcome = match result {
                Ok(action) => Ok((reference, action)),
                Err(error) => Err(controller::Error::ReconcilerFailed(error, Box::new(reference.erase()))),
            };
            Some(async move { _ = sender.send(outcome).await }.boxed())
        });
        let mut ended = Box::pin(ended.cancelled_owned().fuse());
        let next = move |context: &mut std::task::Context<'_>| {
            if ended.poll_unpin(context).is_ready() {
                results.close();
            }
            results.poll_recv(context)
        };
        futures::stream::poll_fn(next).boxed()
    }

    fn add<Reconciled, Context>(
        self,
        reconciler: impl Fn(Arc<K>, Arc<Context>) -> Reconciled + Send + Sync + 'static,
        error_policy: impl Fn(Arc<K>, &Reconciled::Error, Arc<Context>) -> Action + Send + Sync + 'static,
        context: Arc<Context>,
        publish: impl Fn(&K, Result<Action, Reconciled::Error>) -> Option<BoxFuture<'static, ()>>
        + Send
        + Sync
        + 'static,
    ) where
        Reconciled: TryFuture<Ok = Action, Error: Display> + Send + 'static,
        Context: Send + Sync + 'static,
    {
        let callbacks = Arc::new((reconciler, error_policy, publish));
        let run = move |object: Object| {
            let (callbacks, context) = (Arc::clone(&callbacks), Arc::clone(&context));
            let pass = async move {
                let (reconciler, error_policy, publish) = &*callbacks;
                let Ok(object) = object.downcast::<K>() else { return Verdict::Cancelled };
                let reconciled =
                    TryFutureExt::into_future(reconciler(Arc::clone(&object), Arc::clone(&context)));
                let conclude = |result: Result<Action, Reconciled::Error>| {
                    let verdict = match &result {
                        Ok(action) => Verdict::Done(action.clone()),
                        Err(error) => Verdict::Failed(
                            error.to_string(),
                            error_policy(Arc::clone(&object), error, context),
                        ),
                    };
                    (verdict, publish(&object, result))
                };
                let (verdict, publishing) = reconciled.map(conclude).await;
                OptionFuture::from(publishing).await;
                verdict
            };
            pass.boxed()
        };
        self.shutdowns.into_iter().for_each(|trigger| self.registry.stop_on(trigger));
        let controller = self.registry.add(self.spec, Box::new(run), self.triggers);
        controller.follow(&controller.spec.primary, Relation { filter: self.watch.filter(), mapper: None });
        self.relations.into_iter().for_each(|(kind, relation)| controller.follow(&kind, relation));
    }

    /// Makes keys of references. As in kube, the namespace of one to a cluster-scoped object is ignored.
    fn keys(&self) -> impl Fn(ObjectRef<K>) -> Key + Copy + Send + Sync + use<K> {
        let is_namespaced = self.watch.is_namespaced;
        move |it| Key::new(it.namespace.as_deref().filter(|_| is_namespaced).unwrap_or_default(), &it.name)
    }
}
