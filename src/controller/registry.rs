//! Everything that was registered with a ring, and whether it can be sharded.

use std::sync::Arc;

use futures::StreamExt;
use futures::future::BoxFuture;
use futures::stream::BoxStream;
use k8s_openapi::api::core::v1::Namespace;
use kube::core::PartialObjectMeta;
use kube::runtime::watcher;
use parking_lot::Mutex;

use super::selection::Selection;
use super::work::Controllers;
use super::{Cache, Controller, Reconciler, Spec, Watch, Watchable};
use crate::feed::{Key, WatchedKind};
use crate::ring::{NamedTask, Replica};
use crate::{Error, Settings};

pub(crate) struct Registry {
    replica: Arc<Replica>,
    selection: Arc<Selection>,
    contents: Mutex<Contents>,
}

#[derive(Default)]
struct Contents {
    kinds: Vec<Arc<WatchedKind>>,
    controllers: Vec<Arc<Controller>>,
    tasks: Vec<NamedTask>,
}

impl Registry {
    pub(crate) fn new(replica: Arc<Replica>) -> Self {
        Self { replica, selection: Arc::default(), contents: Mutex::default() }
    }

    pub(super) fn kind<K: Watchable>(&self, watch: &Watch<K>) -> Arc<WatchedKind> {
        let (kinds, identity) = (&mut self.contents.lock().kinds, watch.identity());
        let kind = kinds.iter().find(|kind| kind.identity == identity).cloned().unwrap_or_else(|| {
            let kind = Arc::new(watch.to_kind(Arc::clone(&self.replica.context)));
            kinds.push(Arc::clone(&kind));
            kind
        });
        if watch.is_essential {
            kind.make_essential();
        }
        kind
    }

    pub(crate) fn cache<K: Watchable>(&self, watch: Watch<K>) -> Cache<K> {
        Cache {
            gate: Arc::clone(&self.replica.gate),
            selection: Arc::clone(&self.selection),
            kind: self.kind(&watch),
            watch,
        }
    }

    pub(crate) fn add_task(&self, name: String, task: BoxFuture<'static, ()>) {
        self.contents.lock().tasks.push((name, task));
    }

    pub(super) fn add(
        &self,
        spec: Spec,
        reconciler: Reconciler,
        triggers: Vec<BoxStream<'static, Key>>,
    ) -> Arc<Controller> {
        let controller = Arc::new(Controller::new(
            spec,
            reconciler,
            Arc::clone(&self.replica),
            Arc::clone(&self.selection),
        ));
        self.add_task(
            format!("controller {}", controller.spec.name),
            Box::pin(Arc::clone(&controller).dispatch_for_ever()),
        );
        for triggers in triggers {
            let controller = Arc::clone(&controller);
            let name = format!("triggers of controller {}", controller.spec.name);
            // A stream of triggers is free to end.
            let triggers = triggers.chain(futures::stream::pending());
            self.add_task(name, Box::pin(triggers.map(move |key| controller.enqueue(key)).collect()));
        }
        self.contents.lock().controllers.push(Arc::clone(&controller));
        controller
    }

    /// Ends registration.
    pub(crate) fn close(self, settings: &Settings) -> Result<(Controllers, Vec<NamedTask>), Error> {
        let selected = settings.namespace_selector.as_deref().map(|selector| {
            self.kind(&Watch::<PartialObjectMeta<Namespace>>::new(
                watcher::Config::default().labels(selector),
            ))
        });
        let contents = self.contents.into_inner();
        if contents.controllers.is_empty() {
            return Err(Error::Setting { setting: "ring", problem: "it has no controller".into() });
        }
        // A kind that is only read, through a cache, may be read by any controller.
        let is_unclaimed = |kind: &&Arc<WatchedKind>| {
            !contents.controllers.iter().any(|controller| controller.spec.uses(kind))
        };
        let shared: Vec<_> = contents.kinds.iter().filter(is_unclaimed).cloned().collect();
        for (index, controller) in contents.controllers.iter().enumerate() {
            let Spec { name, .. } = &controller.spec;
            let is_twin = contents.controllers[..index].iter().any(|other| other.spec.name == *name);
            let problem =
                is_twin.then(|| "another controller has this name; tell them apart with `named`".to_owned());
            let read =
                shared.iter().filter(|kind| !selected.iter().any(|selected| Arc::ptr_eq(selected, kind)));
            if let Some(problem) = problem.or_else(|| objection(&controller.spec, read, settings)) {
                return Err(Error::Controller { controller: name.to_string(), problem });
            }
            controller.share(&shared);
        }

        if let Some(selected) = selected {
            let controllers: Vec<_> = contents.controllers.iter().map(Arc::downgrade).collect();
            selected.listen(Box::new(move |shard, change| {
                for controller in
                    controllers.iter().filter(|_| change.old.is_none()).filter_map(|it| it.upgrade())
                {
                    let objects = || controller.spec.primary.in_namespace(&change.key.name);
                    controller.take_change(shard, change, || objects().into_iter().map(|(key, _)| key));
                }
            }));
            let _ = self.selection.0.set(selected);
        }
        let Contents { kinds, controllers, tasks } = contents;
        Ok((Controllers::new(&self.replica, controllers, kinds, settings.namespaces.clone()), tasks))
    }
}

/// Why the controller cannot be sharded, if it cannot.
fn objection<'a>(
    spec: &'a Spec,
    read: impl Iterator<Item = &'a Arc<WatchedKind>>,
    settings: &Settings,
) -> Option<String> {
    let primary = &spec.primary.identity;
    if spec.concurrency == 0 || spec.timeout.is_zero() {
        return Some("its concurrency and its time-out must be above zero".into());
    }
    // A Namespace hashes its name, so it shares a shard with everything in it.
    let is_namespace =
        |kind: &WatchedKind| kind.identity.api.group.is_empty() && kind.identity.api.kind == "Namespace";
    let follows_namespaces = |kind: &WatchedKind| kind.identity.is_namespaced || is_namespace(kind);
    let read: Vec<_> = read.collect();
    for kind in spec.related.iter().chain(read.iter().copied().filter(|_| follows_namespaces(&spec.primary)))
    {
        if !follows_namespaces(kind) || !follows_namespaces(&spec.primary) {
            let (related, primary) = (&kind.identity.api.kind, &primary.api.kind);
            return Some(format!(
                "a {related} and the {primary} that it relates to would be in different shards, because a \
                 cluster-scoped object is placed by its own name; read it with the client instead"
            ));
        }
    }
    let mut kinds = [&spec.primary].into_iter().chain(&spec.related).chain(read);
    if let Some(kind) =
        kinds.clone().find(|kind| !kind.identity.is_namespaced && !settings.namespaces.is_empty())
    {
        return Some(format!(
            "{} is cluster-scoped, but the ring serves only listed namespaces",
            kind.identity.api.kind
        ));
    }
    kinds.find_map(|kind| {
        let selector = &kind.identity.label_selector;
        (!selector.is_empty() && !crate::objects::selector::is_valid(selector))
            .then(|| format!("{selector:?} is not a label selector"))
    })
}
