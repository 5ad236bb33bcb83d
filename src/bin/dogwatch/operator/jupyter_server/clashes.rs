//! Finds sessions whose URL belongs to a session in another namespace.
//!
//! An ingress controller merges the rules of all namespaces, so the later session can get the earlier
//! one's requests, with their tokens and cookies. A replica cannot refuse it: it caches only the
//! namespaces of its shards, and two replicas may build the two sessions at the same moment. So `doctor`
//! and `plan`, which read the whole scope, report it.

use std::{collections::HashMap, path::Path};

use jiff::Timestamp;
use k8s_openapi::api::networking::v1::Ingress;
use kube::{Client, ResourceExt, api::ListParams};

use super::resource::{JupyterServer, PARENT_NAME, PARENT_UID};
use crate::operator::{read::listing, text::report::Clash};

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Route {
    created: Option<Timestamp>,
    host: String,
    path: String,
    namespace: String,
    session: String,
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
    let rules = ingress.spec.iter().flat_map(|spec| spec.rules.iter().flatten());
    rules.flat_map(move |rule| {
        rule.http.iter().flat_map(|http| &http.paths).map(move |path| Route {
            created: ingress.creation_timestamp().map(|time| time.0),
            host: rule.host.clone().unwrap_or_default(),
            path: path.path.clone().unwrap_or_else(|| "/".into()),
            namespace: ingress.namespace().unwrap_or_default(),
            session: ingress.labels().get(PARENT_NAME).cloned().unwrap_or_else(|| ingress.name_any()),
        })
    })
}
