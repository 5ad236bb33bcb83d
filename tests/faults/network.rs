//! What proxies, load balancers and a busy API server do to requests.

use std::time::Duration;

use dogwatch::testbed::{Fault, Requests, Rule};
use futures::future::join_all;
use jiff::Timestamp;

use crate::common::eventually;
use crate::rig::{Chore, Fleet, L, SHARDS, Scope, Work, first_hit, secs, watches_closed};

scopes!(a_proxy_that_loses_its_upstream_drops_events_or_ends_watches: cluster, full listed);
async fn a_proxy_that_loses_its_upstream_drops_events_or_ends_watches(scope: Scope) {
    let mut fleet = Fleet::prepare(scope, 0..SHARDS).await.serve(3, &["--audit-period=10s"]).await;

    let incident = fleet.incident("single events are dropped", 0);
    let victim = incident.victim;
    // If another replica had the events, it would be their witness.
    let drop_events = |it| fleet.inject_everywhere(&Requests::watches().resource(it), Fault::DropEvents);
    // The events of the first work may still be on their way, and must not be the ones that are dropped.
    tokio::time::sleep(secs(2)).await;
    let rules = ["notebooks", "services", "pods"].map(drop_events);
    let chores =
        [Chore::Create("unseen".into()), Chore::DeleteChild("Service"), Chore::ChangePod("unseen".into())];
    let work = Work::make_in(&fleet, &incident.namespaces[..1], &chores).await;
    // A lost event comes again in each window until a bookmark passes it, so the fault lasts until it is found.
    let lift_when_found = async |(rules, resource): (&Vec<Rule>, &str)| {
        let labels = [("resource", resource)];
        eventually(&format!("{resource} are listed again"), async || {
            victim.metric("dogwatch_relists_total", &labels).await > 0.0
        })
        .await;
        rules.iter().for_each(Rule::lift);
        assert!(rules[0].hits() > 0);
    };
    join_all(rules.iter().zip(["notebooks.kubeflow.org", "services", "pods"]).map(lift_when_found)).await;
    // An audit may have listed just before the event was dropped, so the bound allows for two audit periods.
    fleet.expect_served("single events are dropped", &work, work.made, secs(20) + L).await;
    fleet.ledger().assert_no_hand_over_since(incident.began);

    let incident = fleet.incident("watches end at once with 200", 1);
    let pods = fleet.feeds_of(&incident.namespaces[0], Requests::watches().resource("pods"));
    let before = incident.victim.proxy.count(pods.clone());
    let struck = first_hit(&incident.victim.proxy.inject(Requests::watches(), Fault::EndWatch)).await;
    incident.expect_takeover(struck, L).await;
    incident.expect_unready("ended early", "ended early").await;
    incident.expect_no_flood().await;
    let (opened, lasted) =
        (incident.victim.proxy.count(pods) - before, Timestamp::now().duration_since(struck));
    assert!(
        opened <= 5 + 2 * lasted.as_secs().unsigned_abs(),
        "one feed opened {opened} watches in {lasted:#}"
    );
    fleet.restart([1]).await;

    let incident = fleet.incident("a proxy loses its upstream", 2);
    // Leaves idle connections in the pool that writes go through.
    Work::round(&fleet).await.served(&fleet).await;
    let struck = first_hit(&incident.victim.proxy.inject(Requests::all(), Fault::LoseUpstream)).await;
    fleet.expect_served("a proxy loses its upstream", &Work::round(&fleet).await, struck, L).await;
}

scopes!(gone_throttling_and_resets_cause_no_duplicate_and_no_hand_over: listed, full cluster);
async fn gone_throttling_and_resets_cause_no_duplicate_and_no_hand_over(scope: Scope) {
    let fleet = Fleet::start(scope).await;
    let began = Timestamp::now();

    let incident = fleet.incident("watches get 410", 0);
    let proxy = &incident.victim.proxy;
    let rule = proxy.inject_now(Requests::watches(), Fault::Gone);
    proxy.reset_watches();
    let struck = first_hit(&rule).await;
    watches_closed(incident.victim).await;
    let work = Work::round(&fleet).await;
    rule.lift();
    fleet.expect_served("watches get 410", &work, struck, L).await;
    assert!(incident.victim.metric("dogwatch_relists_total", &[("reason", "gone")]).await > 0.0);

    let incident = fleet.incident("watches and writes get 429", 1);
    let (proxy, retry_after) = (&incident.victim.proxy, secs(2));
    let pods = fleet.feeds_of(&incident.namespaces[0], Requests::watches().resource("pods"));
    let before = proxy.count(pods.clone());
    let throttled = proxy.inject_now(pods.clone().times(1), Fault::TooManyRequests(retry_after));
    let writes =
        proxy.inject(Requests::writes().except_leases().times(4), Fault::TooManyRequests(retry_after));
    let struck = first_hit(&throttled).await;
    let retry = async {
        crate::rig::promptly("the watch is tried again", || proxy.count(pods.clone()) > before + 1).await;
        Timestamp::now()
    };
    let ((), retried) = tokio::join!(incident.expect_no_hand_over(struck, L), retry);
    assert!(retried + Duration::from_millis(50) >= struck + retry_after, "{struck}, and again at {retried}");
    assert_eq!(writes.hits(), 4);

    let incident = fleet.incident("connections are reset in the middle of creates", 2);
    let rules = ["statefulsets", "services"].map(|resource| {
        incident
            .victim
            .proxy
            .inject(Requests::verb("create").resource(resource).times(2), Fault::ResetAfterForward)
    });
    incident.expect_no_hand_over(Timestamp::now(), L).await;
    assert_eq!(rules.map(|rule| rule.hits()), [2; 2]);

    for namespace in &fleet.namespaces {
        let mut counts = Vec::new();
        for kind in ["Notebook", "StatefulSet", "Service"] {
            counts.push(
                fleet.api(namespace, kind).list_metadata(&Default::default()).await.unwrap().items.len(),
            );
        }
        assert_eq!(counts, [6; 3], "in {namespace}");
    }
    fleet.settle().await;
    fleet.ledger().assert_no_hand_over_since(began);
}
