//! Metrics as Prometheus reads them, and the Events of hand-overs and quarantines.

use std::collections::BTreeSet;
use std::process::Command;

use dogwatch::testbed::{Fault, Port, Requests};
use k8s_openapi::api::core::v1::Event;
use kube::Api;
use serde_json::Value;

use crate::common::{ALERTS, LEASE_NAMESPACE, Prometheus, Replica, equal, eventually};
use crate::support::{finish, has_line, namespace_of, plane_with_notebooks, run_pod, serve, shares};

const DASHBOARD: &str = include_str!("../../charts/dogwatch/files/dashboard.json");

#[tokio::test]
#[ignore = "needs prometheus and promtool"]
async fn the_dashboard_and_the_alerts_find_their_data_in_a_real_prometheus() {
    let plane = plane_with_notebooks().await;
    let nowhere = Port::reserve().unwrap();
    let culling =
        format!("--enable-culling --idleness-check-period=1s --probe-via=http://{}", nowhere.addr());
    let start = |identity| Replica::builder(&plane, identity).args(culling.split(' ')).start();
    let (a, b) = tokio::join!(start("a"), start("b"));
    shares(&plane, &[("a", 6), ("b", 6)]).await;
    let namespace = namespace_of(&plane, "a").await;
    serve(&plane, &namespace, "early").await;
    run_pod(&plane, &namespace, "early").await;
    let prometheus = Prometheus::start(plane.dir(), &[a.admin_addr().await, b.admin_addr().await], ALERTS);
    // Rates need a sample from before the work.
    prometheus.answer("count(up == 1) == 2").await;
    serve(&plane, &namespace, "private-name").await;
    a.proxy.inject_now(Requests::watches(), Fault::Forbidden);
    shares(&plane, &[("b", 12)]).await;

    let dashboard: Value = serde_json::from_str(DASHBOARD).unwrap();
    let panels = dashboard["panels"].as_array().unwrap().iter();
    let queries: Vec<_> = panels.filter_map(|panel| panel["targets"].as_array()).flatten().collect();
    assert!(queries.len() > 10);
    for query in queries.iter().map(|target| target["expr"].as_str().unwrap()) {
        prometheus.answer(&query.replace("$job", "dogwatch").replace("$__rate_interval", "2m")).await;
    }
    // The rules' unit tests feed them made-up series; these must be the series that exist.
    let rules = ALERTS.split_once("- name: dogwatch-wrap").unwrap().0;
    let selectors = rules.match_indices("{job=").map(|(at, _)| {
        let start = rules[..at].rfind(|it: char| !it.is_ascii_lowercase() && it != '_').unwrap() + 1;
        &rules[start..=at + rules[at..].find('}').unwrap()]
    });
    let selectors: BTreeSet<_> = selectors.collect();
    assert!(selectors.len() > 5);
    for selector in selectors {
        prometheus.answer(selector).await;
    }
    prometheus.answer("sum(dogwatch_shards_held) == 12").await;

    for replica in [&a, &b] {
        let (_, exposition) = replica.get("/metrics").await;
        assert!(!exposition.contains("private-name"), "a label holds an object's name");
        let path = plane.dir().join("metrics.txt");
        std::fs::write(&path, exposition).unwrap();
        let mut promtool = Command::new("promtool");
        promtool.args(["check", "metrics"]).stdin(std::fs::File::open(path).unwrap());
        finish(promtool).await.exits(0);
    }
}

#[tokio::test]
async fn hand_overs_and_quarantines_are_counted_and_posted_as_events() {
    let plane = plane_with_notebooks().await;
    let (a, b) = tokio::join!(Replica::start(&plane, "a"), Replica::start(&plane, "b"));
    shares(&plane, &[("a", 6), ("b", 6)]).await;
    let events = Api::<Event>::namespaced(plane.client(), LEASE_NAMESPACE);
    let posted = async |kind: &str, reason: &str, words: &[&str]| {
        eventually(&format!("a {reason} Event"), async || {
            let events = events.list(&Default::default()).await.unwrap().items;
            let text = |it: &Event| format!("{:?} {:?} {:?}", it.type_, it.reason, it.message);
            let lines = events.iter().map(text).collect::<Vec<_>>().join("\n");
            has_line(&lines, &[&[kind, reason], words].concat()).then_some(()).ok_or(lines)
        })
        .await;
    };

    a.proxy.inject_now(Requests::watches().resource("pods"), Fault::Forbidden);
    posted("Warning", "HandedOver", &["from a", "pods"]).await;
    let faults = async || b.metric("dogwatch_handovers_total", &[("reason", "fault")]).await;
    eventually("six hand-overs are counted", async || equal(faults().await, 6.0)).await;
    assert!(b.metric("dogwatch_takeover_seconds_count", &[]).await >= 6.0);
    assert_eq!(b.metric("dogwatch_quarantined_feeds", &[]).await, 0.0);

    let shared = b.proxy.inject_now(Requests::watches().resource("pods"), Fault::Forbidden);
    posted("Warning", "Quarantined", &["pods"]).await;
    eventually("the quarantine is counted", async || b.metric("dogwatch_quarantined_feeds", &[]).await > 0.0)
        .await;
    shared.lift();
    eventually("it ends", async || equal(b.metric("dogwatch_quarantined_feeds", &[]).await, 0.0)).await;
}
