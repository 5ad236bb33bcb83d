//! What a ring refuses to run, each time with the change that would make it work.

use std::sync::Arc;

use super::Spec;
use crate::Settings;
use crate::feed::WatchedKind;
use crate::objects::{names, selector};
use crate::protocol::{Extent, secs};

const UNSHARDED: &str = "add `.unsharded()` to the controller";

/// Why the controller cannot run at all. `read` are the kinds that are only read from a cache.
pub(super) fn to_running(spec: &Spec, read: &[Arc<WatchedKind>]) -> Option<String> {
    if spec.concurrency == 0 || spec.timeout.is_zero() {
        return Some("its concurrency and its time-out must be above zero".into());
    }
    if spec.debounce > secs(3600) {
        return Some("its debounce period must be an hour at most".into());
    }
    [&spec.primary].into_iter().chain(&spec.related).chain(read).find_map(|kind| {
        let (identity, labels) = (&kind.identity, &kind.identity.label_selector);
        match &identity.within {
            _ if !labels.is_empty() && !selector::is_valid(labels) => {
                Some(format!("{labels:?} is not a label selector"))
            }
            Some(_) if !identity.is_namespaced => {
                Some(format!("{} is cluster-scoped; remove `.within(…)` from its watch", identity.api.kind))
            }
            Some(namespace) if !names::is_label(namespace) => {
                Some(format!("{namespace:?}, in `.within(…)`, is not the name of a namespace"))
            }
            _ => None,
        }
    })
}

/// Why it cannot be sharded.
pub(super) fn to_sharding(spec: &Spec, read: &[Arc<WatchedKind>], settings: &Settings) -> Option<String> {
    let primary = &spec.primary.identity;
    // A cluster-scoped object's shard comes from its name. For a Namespace, that is the shard of everything in it.
    let follows_namespaces = |kind: &WatchedKind| {
        let api = &kind.identity.api;
        kind.identity.is_namespaced || (api.group.is_empty() && api.kind == "Namespace")
    };
    let is_sharded = |kind: &&Arc<WatchedKind>| kind.extent() != Extent::Everywhere;
    let fix = |kind: &WatchedKind| {
        format!(
            "watch it with `Watch::<{}>::new(config).everywhere()`, or {UNSHARDED}",
            kind.identity.api.kind
        )
    };

    let read_beside = read.iter().filter(|_| follows_namespaces(&spec.primary));
    for kind in spec.related.iter().chain(read_beside).filter(is_sharded) {
        let related = &kind.identity.api.kind;
        if !follows_namespaces(kind) || !follows_namespaces(&spec.primary) {
            return Some(format!(
                "a {related} and the {} that it relates to would be in different shards, because a \
                 cluster-scoped object is placed by its own name; {}",
                primary.api.kind,
                fix(kind),
            ));
        }
        if let Some(other) = &kind.identity.within
            && primary.within.as_ref() != Some(other)
        {
            let own = primary.within.as_deref().unwrap_or("every namespace");
            return Some(format!(
                "{related} is watched in {other}, and {} in {own}; {}",
                primary.api.kind,
                fix(kind)
            ));
        }
    }

    let listed = &settings.namespaces;
    let outside_scope = |kind: &WatchedKind| match &kind.identity.within {
        _ if listed.is_empty() => None,
        Some(within) => (!listed.contains(within)).then(|| format!("is watched in {within}")),
        None => (!kind.identity.is_namespaced).then(|| "is cluster-scoped".to_owned()),
    };
    let objection = |kind: &WatchedKind, fix: &str| {
        let (name, place) = (&kind.identity.api.kind, outside_scope(kind)?);
        Some(format!("{name} {place}, but the ring serves only listed namespaces; {fix}"))
    };
    objection(&spec.primary, UNSHARDED).or_else(|| {
        spec.related.iter().chain(read).filter(is_sharded).find_map(|kind| objection(kind, &fix(kind)))
    })
}
