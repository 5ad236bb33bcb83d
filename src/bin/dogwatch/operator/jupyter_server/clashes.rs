//! Keeps a session from the URL of one in another namespace.
//!
//! An ingress controller merges the rules of all namespaces, so the later session could get the earlier
//! one's requests, with their tokens and cookies. Every replica therefore keeps the hosts and paths of all
//! sessions, and [refuses](check) the later one. That misses two sessions that are built at the same moment,
//! and those that Amalthea built. `doctor` and `plan` [`find`] these.

use std::collections::HashMap;
use std::path::Path;

use dogwatch::{Ring, Watch};
use jiff::Timestamp;
use k8s_openapi::api::networking::v1::Ingress;
use kube::api::ListParams;
use kube::runtime::watcher::Config;
use kube::{Client, ResourceExt};
use serde_json::{Value, json};

use super::problem::{Class, Error, Problem};
use super::resource::{CHILD_KEY, JupyterServer, PARENT_NAME, PARENT_UID};
use crate::operator::read::feed::Feed;
use crate::operator::read::listing;
use crate::operator::text::report::Clash;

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
/// Ingresses that a session's own reconcile needs. It is indexed by [`url`].
pub fn feed(ring: &Ring) -> Feed<Ingress> {
    let watch = Watch::new(Config::default().labels(CHILD_KEY)).everywhere().auxiliary();
    Feed::indexed(ring, watch, |ingress: &mut Ingress| {
        let metadata = &mut ingress.metadata;
        (metadata.annotations, metadata.labels, metadata.managed_fields, ingress.status) =
            (None, None, None, None);
        urls(ingress)
    })
}

/// Fails if `child` is an Ingress with a new route that overlaps one in another namespace. A path under
/// another's would take some of its requests. A path above it would keep all others from that host.
pub fn check(server: &JupyterServer, child: &Value, ingresses: &Feed<Ingress>) -> Result<(), Error> {
    if child["kind"] != "Ingress" {
        return Ok(());
    }
    if !ingresses.is_proven(server.namespace()) {
        return Err(Error::Stale);
    }
    let own = ingresses.get(server.namespace(), child["metadata"]["name"].as_str().unwrap_or_default());
    let had = own.as_deref().map(urls).unwrap_or_default();
    for (host, path) in rules(child) {
        let wanted = url(&host, &path);
        // The index may still have a URL that an Ingress has given up, so each Ingress is asked too.
        let overlaps = |theirs: String| theirs.starts_with(&wanted) || wanted.starts_with(&theirs);
        let others = || ingresses.overlapping(server.namespace(), &wanted);
        if !had.contains(&wanted) && others().iter().flat_map(|it| urls(it)).any(overlaps) {
            let message = format!("{host}{path} overlaps the URL of a session in another namespace");
            return Err(Problem::new("NameTaken", Class::Transient, message).into());
        }
    }
    Ok(())
}

/// Goes by the Ingresses, since patches can change or add them, and by the spec of each session in `unbuilt`.
/// The result is sorted by namespace and name.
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
    rules(&json!(ingress)).into_iter().map(|(host, path)| Route {
        created: ingress.creation_timestamp().map(|time| time.0),
        host,
        path,
        namespace: ingress.namespace().unwrap_or_default(),
        session: ingress.labels().get(PARENT_NAME).cloned().unwrap_or_else(|| ingress.name_any()),
    })
}

fn urls(ingress: &Ingress) -> Vec<String> {
    rules(&json!(ingress)).iter().map(|(host, path)| url(host, path)).collect()
}

/// With a slash after each segment, so that `/lab` is a prefix of `/lab/api` and not of `/lab2`.
fn url(host: &str, path: &str) -> String {
    let segments = path.split('/').filter(|segment| !segment.is_empty());
    segments.fold(format!("{host}/"), |url, segment| url + segment + "/")
}

/// Each host and path. They are read from JSON, because the API server accepts manifests that do not decode
/// as an [`Ingress`], such as one with a null in a list.
fn rules(ingress: &Value) -> Vec<(String, String)> {
    let rules = ingress["spec"]["rules"].as_array().into_iter().flatten().flat_map(|rule| {
        let host = rule["host"].as_str().unwrap_or_default();
        let paths = rule["http"]["paths"].as_array().into_iter().flatten();
        paths.map(|it| (host.into(), it["path"].as_str().unwrap_or("/").into()))
    });
    rules.collect()
}
