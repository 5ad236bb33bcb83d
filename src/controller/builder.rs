//! Describing a controller.

use std::fmt::Display;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Duration;

use futures::stream::BoxStream;
use futures::{FutureExt, Stream, StreamExt, TryFuture, TryFutureExt};
use kube::runtime::controller::Action;
use kube::runtime::reflector::ObjectRef;

use super::pass::Verdict;
use super::registry::Registry;
use super::{Controller, Spec, Watch, Watchable};
use crate::feed::{Change, Key, Object, WatchedKind};
use crate::protocol::secs;

/// The objects to reconcile because of one object of a related kind.
type Mapper = Box<dyn Fn(&Object) -> Vec<Key> + Send + Sync>;

/// A controller of `K` being described; see [`Ring::controller`](crate::Ring::controller). It takes
/// effect with [`reconcile`](Self::reconcile).
///
/// Related objects must be in the namespace of the object that they relate to, since only then are
/// they in its shard. A relation that cannot be is refused by [`Ring::run`](crate::Ring::run).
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
    relations: Vec<(Arc<WatchedKind>, Mapper)>,
    triggers: Vec<BoxStream<'static, Key>>,
    kind: std::marker::PhantomData<fn() -> K>,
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
            may_block: true,
        };
        Self { registry, spec, relations: Vec::new(), triggers: Vec::new(), kind: std::marker::PhantomData }
    }

    /// Its name in logs and metrics, unique in the ring. Default: the kind, in lower case.
    pub fn named(mut self, name: &str) -> Self {
        self.spec.name = name.into();
        self
    }

    /// Reconciles the owner of a `Child` when that changes. Owners are matched by group and kind,
    /// whatever version the reference names.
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
    /// and the new version, and must not block. Objects in another namespace are not reconciled.
    pub fn watches<Other: Watchable, Refs: IntoIterator<Item = ObjectRef<K>>>(
        self,
        watch: impl Into<Watch<Other>>,
        mapper: impl Fn(&Other) -> Refs + Send + Sync + 'static,
    ) -> Self {
        self.relate(&watch.into(), move |other| mapper(other).into_iter().map(|it| key_of(&it)).collect())
    }

    fn relate<Other: Watchable>(
        mut self,
        watch: &Watch<Other>,
        mapper: impl Fn(&Other) -> Vec<Key> + Send + Sync + 'static,
    ) -> Self {
        let kind = self.registry.kind(watch);
        self.spec.essential.extend(watch.is_essential.then(|| Arc::clone(&kind)));
        self.spec.related.push(Arc::clone(&kind));
        self.relations
            .push((kind, Box::new(move |object| object.downcast_ref().map(&mapper).unwrap_or_default())));
        self
    }

    /// Reconciles each object that `triggers` yields, if this replica serves it. Every replica needs
    /// the same triggers, since each drops those of the others' shards.
    pub fn reconcile_on(mut self, triggers: impl Stream<Item = ObjectRef<K>> + Send + 'static) -> Self {
        self.triggers.push(triggers.map(|reference| key_of(&reference)).boxed());
        self
    }

    /// How many objects one replica reconciles at once. Namespaces take turns. Default: 16.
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
        let callbacks = Arc::new((reconciler, error_policy));
        let run = move |object: Object| {
            let (callbacks, context) = (Arc::clone(&callbacks), Arc::clone(&context));
            let pass = async move {
                let Ok(object) = object.downcast::<K>() else { return Verdict::Cancelled };
                match TryFutureExt::into_future(callbacks.0(Arc::clone(&object), Arc::clone(&context))).await
                {
                    Ok(action) => Verdict::Done(action),
                    Err(error) => Verdict::Failed(error.to_string(), callbacks.1(object, &error, context)),
                }
            };
            pass.boxed()
        };
        let controller = self.registry.add(self.spec, Box::new(run), self.triggers);

        let weak = Arc::downgrade(&controller);
        controller.spec.primary.listen(Box::new(move |shard, change| {
            weak.upgrade().inspect(|it| it.take_change(shard, change, || [change.key.clone()]));
        }));
        for (kind, mapper) in self.relations {
            let weak = Arc::downgrade(&controller);
            kind.listen(Box::new(move |shard, change| {
                weak.upgrade()
                    .inspect(|it| it.take_change(shard, change, || related_keys(it, &mapper, change)));
            }));
        }
    }
}

fn related_keys<'a>(
    controller: &'a Controller,
    mapper: &'a Mapper,
    change: &'a Change,
) -> impl Iterator<Item = Key> + 'a {
    let keys = change.old.iter().chain(&change.new).flat_map(|object| {
        catch_unwind(AssertUnwindSafe(|| mapper(object))).unwrap_or_else(|_| {
            tracing::error!(controller = &*controller.spec.name, object = %change.key, "a mapper panicked");
            Vec::new()
        })
    });
    // Dropped even if the two namespaces happen to share a shard: what works must not depend on a hash.
    keys.filter(|key| {
        let is_local = key.home() == change.key.home();
        if !is_local {
            controller.warned_of_crossing.call_once(|| {
                tracing::error!(
                    controller = &*controller.spec.name, from = %change.key, to = %key,
                    "a relation leads to another namespace; such relations are ignored",
                );
            });
        }
        is_local
    })
}

fn key_of<K: Watchable>(reference: &ObjectRef<K>) -> Key {
    Key::new(reference.namespace.as_deref().unwrap_or_default(), &reference.name)
}
