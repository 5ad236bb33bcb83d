//! Keeps a session from the URL of one in another namespace.
//!
//! An ingress controller merges the rules of all namespaces, so the later session could get the earlier
//! one's requests, with their tokens and cookies. Every replica therefore keeps the hosts and paths of all
//! sessions, and [refuses](check) the later one. That misses two sessions that are built at the same moment,
//! and those that Amalthea built. `doctor` and `plan` [`find`] these.

use std::{collections::HashMap, path::Path};

use dogwatch::{Cache, Watch};
use jiff::Timestamp;
use k8s_openapi::api::networking::v1::Ingress;
use kube::{Client, ResourceExt, api::ListParams, runtime::watcher::Config};
use serde::Deserialize;
use serde_json::Value;

use super::{
    problem::{Class, Error, Problem},
    resource::{CHILD_KEY, JupyterServer, PARENT_NAME, PARENT_UID},
};
use crate::operator::{read::listing, text::report::Clash};

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Route {
    created: Option<Timestamp>,
    host: String,
    path: String,
    namespace: String,
    session: String,
}

/// The Ingresses of all shards. In listed scope one namespace can take its Role away, which must not pause
/// the sessions of the others. So this feed is auxiliary, and its selector keeps it apart from the feed of
/// Ingresses that a session's own reconcile needs.
pub fn feed() -> Watch<Ingress> {
    Watch::new(Config::default().labels(CHILD_KEY)).everywhere().auxiliary().trim(|ingress: &mut Ingress| {
        let metadata = &mut ingress.metadata;
        (metadata.annotations, metadata.labels, metadata.managed_fields, ingress.status) =
            (None, None, None, None);
    })
}

/// Fails if `child` is an Ingress with a new route that overlaps one in another namespace. A path under
/// another's would take some of its requests. A path above it would keep all others from that host.
pub fn check(server: &JupyterServer, child: &Value, ingresses: &Cache<Ingress>) -> Result<(), Error> {
    // Another kind fails to decode. So does a malformed Ingress, which the API server then refuses.
    let Ok(wanted) = Ingress::deserialize(child) else { return Ok(()) };
    if !ingresses.is_proven(server.namespace()) {
        return Err(Error::Stale);
    }
    let (own, all) = (ingresses.get(server.namespace(), &wanted.name_any()), ingresses.state());
    let others = || all.iter().filter(|it| it.metadata.namespace.as_deref() != Some(server.namespace()));
    for (host, path) in
        rules(&wanted).filter(|rule| !own.iter().flat_map(|it| rules(it)).any(|had| had == *rule))
    {
        let overlaps =
            |theirs: &str| Path::new(path).starts_with(theirs) || Path::new(theirs).starts_with(path);
        if others().flat_map(|it| rules(it)).any(|theirs| theirs.0 == host && overlaps(theirs.1)) {
            let message = format!("{host}{path} overlaps the URL of a session in another namespace");
            return Err(Problem::new("NameTaken", Class::Transient, message).into());
        }
    }
    Ok(())
}

/// Goes by the Ingresses, since patches can change or add them, and by the spec of each session in `unbuilt`.
pub async fn find(
    client: &Client,
    namespaces: &[String],
    unbuilt: &[&JupyterServer],
) -> anyhow::Result<Vec<Clash>> {
    let of_sessions = ListParams::default().labels(PARENT_UID);
    let ingresses =
        listing::list::<Ingress>(client, &(), namespaces, &of_sessions).await?.unwrap_or_default();
    let mut routes: Vec<_> = ingresses.iter().flat_map(routes_of).collect();
    routes.extend(unbuilt.iter().map(|server| Route {
        created: Some(Timestamp::MAX),
        host: server.spec.routing.host.clone(),
        path: server.spec.routing.base_path(),
        namespace: server.namespace().into(),
        session: server.name().into(),
    }));
    routes.sort();

    let (mut first, mut clashes) = (HashMap::<_, &Route>::new(), Vec::new());
    for route in &routes {
        // The longest prefix wins, so a path under another's takes a part of its requests.
        let mut earlier =
            Path::new(&route.path).ancestors().filter_map(|path| first.get(&(&route.host, path)));
        if let Some(Route { host, path, namespace, session, .. }) =
            earlier.find(|it| it.namespace != route.namespace)
        {
            let detail = format!("asks for {host}{}, and {namespace}/{session} has {host}{path}", route.path);
            clashes.push(Clash { namespace: route.namespace.clone(), name: route.session.clone(), detail });
        }
        first.entry((&route.host, Path::new(&route.path))).or_insert(route);
    }
    clashes.sort_by_cached_key(|clash| (clash.namespace.clone(), clash.name.clone()));
    Ok(clashes)
}

fn routes_of(ingress: &Ingress) -> impl Iterator<Item = Route> {
    rules(ingress).map(|(host, path)| Route {
        created: ingress.creation_timestamp().map(|time| time.0),
        host: host.into(),
        path: path.into(),
        namespace: ingress.namespace().unwrap_or_default(),
        session: ingress.labels().get(PARENT_NAME).cloned().unwrap_or_else(|| ingress.name_any()),
    })
}

/// Each host and path.
fn rules(ingress: &Ingress) -> impl Iterator<Item = (&str, &str)> {
    ingress.spec.iter().flat_map(|spec| spec.rules.iter().flatten()).flat_map(|rule| {
        let paths = rule.http.iter().flat_map(|http| &http.paths);
        paths.map(|it| (rule.host.as_deref().unwrap_or_default(), it.path.as_deref().unwrap_or("/")))
    })
}
