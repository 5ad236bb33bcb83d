//! Everything that was registered with a ring.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use futures::StreamExt;
use futures::future::BoxFuture;
use futures::stream::BoxStream;
use k8s_openapi::api::core::v1::Namespace;
use kube::core::PartialObjectMeta;
use kube::runtime::watcher;
use parking_lot::Mutex;
use tokio_util::sync::{CancellationToken, DropGuard};

use super::selection::Selection;
use super::tenures::{Hook, Singleton, Tenures};
use super::work::{Controllers, Feeds};
use super::{Cache, Controller, Reconciler, Rules, Spec, Watch, Watchable, objections};
use crate::feed::{Key, WatchedKind};
use crate::protocol::Extent;
use crate::ring::{NamedTask, Replica};
use crate::runtime::threads::Threads;
use crate::{Error, Settings};

pub(crate) struct Registry {
    replica: Arc<Replica>,
    selection: Arc<Selection>,
    tenures: Arc<Tenures>,
    /// No further reconcile is started once this is cancelled.
    stopping: CancellationToken,
    /// For the reconciles that may block. Each controller limits how many of its own run.
    threads: Arc<Threads>,
    /// Cancels its token when the ring is over.
    pub(super) ended: DropGuard,
    contents: Mutex<Contents>,
}

#[derive(Default)]
struct Contents {
    kinds: Vec<Arc<WatchedKind>>,
    /// Those that have a [`Cache`].
    cached: Vec<Arc<WatchedKind>>,
    controllers: Vec<Arc<Controller>>,
    tasks: Vec<NamedTask>,
    singletons: Vec<(String, Singleton)>,
}

impl Registry {
    pub(crate) fn new(replica: Arc<Replica>) -> Result<Self, Error> {
        let (selection, tenures, stopping, contents) = Default::default();
        let (threads, ended) =
            (Threads::new("reconcile", 1 << 20)?.into(), CancellationToken::new().drop_guard());
        Ok(Self { replica, selection, tenures, stopping, threads, ended, contents })
    }

    pub(super) fn kind<K: Watchable>(&self, watch: &Watch<K>) -> Arc<WatchedKind> {
        let (kinds, identity) = (&mut self.contents.lock().kinds, watch.identity());
        let kind = kinds.iter().find(|kind| kind.identity == identity).cloned().unwrap_or_else(|| {
            let kind = Arc::new(watch.to_kind(&self.replica));
            kinds.push(Arc::clone(&kind));
            kind
        });
        if watch.is_essential {
            kind.make_essential();
        }
        kind.extend(watch.extent);
        kind
    }

    pub(crate) fn cache<K: Watchable>(&self, watch: Watch<K>) -> Cache<K> {
        let kind = self.kind(&watch);
        self.contents.lock().cached.push(Arc::clone(&kind));
        Cache { gate: Arc::clone(&self.replica.gate), selection: Arc::clone(&self.selection), kind, watch }
    }

    pub(crate) fn add_task(&self, name: String, task: BoxFuture<'static, ()>) {
        self.contents.lock().tasks.push((name, task));
    }

    pub(super) fn add(
        &self,
        spec: Spec,
        reconciler: Reconciler,
        triggers: Vec<BoxStream<'static, Option<Key>>>,
    ) -> Arc<Controller> {
        let controller = Arc::new(Controller::new(
            spec,
            reconciler,
            Arc::clone(&self.replica),
            Arc::clone(&self.selection),
            Arc::clone(&self.tenures),
            self.stopping.clone(),
            Arc::clone(&self.threads),
        ));
        self.add_task(
            format!("controller {}", controller.spec.name),
            Box::pin(Arc::clone(&controller).dispatch_for_ever()),
        );
        for triggers in triggers {
            let controller = Arc::clone(&controller);
            let name = format!("triggers of controller {}", controller.spec.name);
            // A task that ends fails the replica, but a stream of triggers may end without harm.
            let triggers = triggers.chain(futures::stream::pending());
            self.add_task(name, Box::pin(triggers.map(move |key| controller.trigger(key)).collect()));
        }
        self.contents.lock().controllers.push(Arc::clone(&controller));
        controller
    }

    /// The ring leaves once `trigger` has completed and the reconciles under way have ended.
    pub(super) fn stop_on(&self, trigger: BoxFuture<'static, ()>) {
        let stopping = self.stopping.clone();
        let task = async move {
            trigger.await;
            stopping.cancel();
            std::future::pending().await
        };
        self.add_task("shutdown trigger".into(), Box::pin(task));
    }

    pub(crate) fn add_hook(&self, hook: Hook) {
        self.tenures.hooks.write().push(hook);
    }

    pub(crate) fn add_singleton(&self, name: String, task: Singleton) {
        self.contents.lock().singletons.push((name, task));
    }

    pub(crate) fn rules(&self, settings: &Settings) -> Rules {
        Rules::of(settings, &self.replica.lease_namespace, &self.contents.lock().kinds)
    }

    /// Ends registration.
    pub(crate) fn close(self, settings: &Settings) -> Result<(Controllers, Vec<NamedTask>), Error> {
        let read = self.contents.lock().unclaimed();
        let selected = settings.namespace_selector.as_deref().map(|selector| {
            self.cache(Watch::<PartialObjectMeta<Namespace>>::new(
                watcher::Config::default().labels(selector),
            ))
            .kind
        });
        let contents = self.contents.into_inner();
        contents.settle_sharding(&read, settings)?;
        let unclaimed = contents.unclaimed();
        for controller in &contents.controllers {
            controller.share(if controller.spec.is_unsharded() { &contents.cached } else { &unclaimed });
        }
        let is_unsharded = contents.controllers.iter().all(|controller| controller.spec.is_unsharded());
        self.replica.gate.is_all_unsharded.store(is_unsharded, Ordering::Relaxed);

        if let Some(selected) = selected {
            let controllers: Vec<_> = contents.controllers.iter().map(Arc::downgrade).collect();
            let kind = Arc::downgrade(&selected);
            selected.listen(Box::new(move |shard, change| {
                let Some(kind) = kind.upgrade().filter(|_| change.old.is_none()) else { return };
                for controller in controllers.iter().filter_map(|it| it.upgrade()) {
                    let objects = || controller.spec.primary.in_namespace(&change.key.name).into_iter();
                    controller.take_change(&kind, shard, change, || objects().map(|(key, _)| key).collect());
                }
            }));
            let _ = self.selection.0.set(selected);
        }

        let Contents { kinds, controllers, mut tasks, singletons, .. } = contents;
        let (tenures, replica) = (|| Arc::clone(&self.tenures), || Arc::clone(&self.replica));
        tasks.push(("hooks".into(), Box::pin(tenures().call_hooks_for_ever(replica()))));
        let has_singleton = !singletons.is_empty();
        for (name, task) in singletons {
            tasks.push((name, Box::pin(tenures().run_singleton_for_ever(replica(), kinds.clone(), task))));
        }
        let (listed, audit_period) = (settings.namespaces.clone(), settings.audit_period);
        let kinds = kinds.into_iter().map(Feeds::new).collect();
        let (replica, tenures, stopping, _ended) = (replica(), tenures(), self.stopping, self.ended);
        Ok((
            Controllers {
                replica,
                controllers,
                kinds,
                listed,
                audit_period,
                has_singleton,
                tenures,
                stopping,
                _ended,
            },
            tasks,
        ))
    }
}

impl Contents {
    /// The kinds that are only read, through a cache. Any controller may read them.
    fn unclaimed(&self) -> Vec<Arc<WatchedKind>> {
        let is_claimed = |kind| self.controllers.iter().any(|controller| controller.spec.uses(kind));
        self.kinds.iter().filter(|kind| !is_claimed(kind)).cloned().collect()
    }

    /// Decides which controllers are unsharded, and refuses those that cannot run.
    fn settle_sharding(&self, read: &[Arc<WatchedKind>], settings: &Settings) -> Result<(), Error> {
        if self.controllers.is_empty() {
            return Err(Error::Setting { setting: "ring", problem: "it has no controller".into() });
        }
        for (index, controller) in self.controllers.iter().enumerate() {
            let spec = &controller.spec;
            let refusal = |problem| Err(Error::Controller { controller: spec.name.to_string(), problem });
            if self.controllers[..index].iter().any(|other| other.spec.name == spec.name) {
                return refusal("another controller has this name; tell them apart with `named`".into());
            }
            objections::to_running(spec, read).map_or(Ok(()), refusal)?;
            if !spec.is_unsharded()
                && let Some(problem) = objections::to_sharding(spec, read, settings)
            {
                // With one shard any relation works. But an existing ring keeps its count, which may be higher
                // than the one asked for, so the controller is made unsharded to be sure.
                if settings.shards != Some(1) {
                    return refusal(problem);
                }
                spec.unshard();
            }
            if spec.is_unsharded() {
                let kinds = [&spec.primary].into_iter().chain(&spec.related).chain(&self.cached);
                kinds.for_each(|kind| kind.extend(Extent::Unsharded));
            }
        }
        Ok(())
    }
}
