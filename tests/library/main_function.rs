//! What an operator's `main` and its manifests need.

use std::sync::Arc;

use dogwatch::testbed::Rights;
use dogwatch::{Ring, Watch};
use k8s_openapi::api::core::v1::{Node, Secret};
use k8s_openapi::api::rbac::v1::PolicyRule;
use serde_json::json;

use crate::common::eventually;
use crate::support::*;

fn described(rules: &[PolicyRule]) -> Vec<String> {
    let describe =
        |rule: &PolicyRule| format!("{} {}", rule.verbs.join(","), rule.resources.as_ref().unwrap()[0]);
    rules.iter().map(describe).collect()
}

#[tokio::test(flavor = "multi_thread")]
async fn the_example_manifests_apply_and_their_role_is_what_the_ring_asks_for() {
    let plane = plane_with_widgets().await;
    plane.create_namespaces(["operators"]).await.unwrap();
    let applied = plane.apply(include_str!("../../examples/deploy.yaml")).await.unwrap();
    let role = applied.iter().find(|it| it.types.as_ref().unwrap().kind == "Role").unwrap();
    let settings = || settings("a").lease_namespace("operators");

    let mut admin = None;
    let on_loopback = settings().admin_addr(([127, 0, 0, 1], 0).into());
    let _member = Member::start_with_rights(&plane, "a", on_loopback, |ring| {
        widgets(ring);
        admin = Some(ring.serve_admin().unwrap());
        let mut rules = ring.rules();
        let own = rules.namespaced.remove("operators").unwrap();
        assert_eq!((json!(own), rules.namespaced.len()), (role.data["rules"].clone(), 0));
        assert_eq!(described(&rules.cluster), ["create events", "list,watch widgets"]);
        let writes = Rights::from(rules.cluster).allow(&["patch"], &["widgets.example.com/status"]);
        vec![writes, Rights::from(own).in_namespace("operators")]
    })
    .await;
    serve_new_widgets(&plane, "w").await;
    let admin = admin.unwrap();
    #[cfg(feature = "cli")]
    for route in ["livez", "readyz"] {
        let url = format!("http://{admin}/{route}");
        eventually(route, async || crate::common::http_get(&url).await.unwrap().0 == 200).await;
    }

    let ring = Ring::new(settings().admin_addr(admin).namespaces(["east"]), plane.config()).unwrap();
    let taken = ring.serve_admin().unwrap_err().to_string();
    assert!(taken.contains(&admin.to_string()), "{taken}");
    ring.controller::<Widget>(all())
        .watches(Watch::new(all()).everywhere(), named_by::<Node>)
        .watches(Watch::new(all()).within("operators").everywhere(), named_by::<Secret>)
        .reconcile(serve, retry, Arc::new(ring.client()));
    let rules = ring.rules();
    assert_eq!(described(&rules.cluster), ["list,watch nodes"]);
    assert_eq!(described(&rules.namespaced["east"]), ["create events", "list,watch widgets"]);
    let own = ["list,watch,create,update,delete leases", "create events", "list,watch secrets"];
    assert_eq!(described(&rules.namespaced["operators"]), own);
}
