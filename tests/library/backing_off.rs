//! Objects that are rewritten without end.

use std::sync::Arc;
use std::time::Duration;

use dogwatch::Action;
use dogwatch::testbed::Requests;
use futures::StreamExt;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::api::{Patch, PatchParams};
use kube::runtime::{WatchStreamExt, watcher};
use kube::{Api, Client, Resource, ResourceExt};
use serde_json::json;
use tokio_util::task::AbortOnDropHandle;

use crate::common::{eventually, within};
use crate::support::*;

const NAMESPACE: &str = NAMESPACES[0];

async fn reconcile(widget: Arc<Widget>, client: Arc<Client>) -> kube::Result<Action> {
    let name = widget.name_any();
    if name == "stamped" {
        let patch = json!({"metadata": {"annotations": {"seen": jiff::Timestamp::now().to_string()}}});
        api_for(&widget, &client).patch(&name, &PatchParams::default(), &Patch::Merge(patch)).await?;
    } else if name == "contested" {
        let metadata = json!({"name": name, "ownerReferences": [widget.controller_owner_ref(&())]});
        let child = json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": {"colour": "ours"}});
        let configs = Api::<ConfigMap>::namespaced(Client::clone(&client), NAMESPACE);
        configs.patch(&name, &PatchParams::apply("widgets").force(), &Patch::Apply(child)).await?;
    }
    serve(widget, client).await
}

/// A second controller with its own idea of one field.
async fn other_writer(client: Client) {
    let configs = Api::<ConfigMap>::namespaced(client, NAMESPACE);
    let params = PatchParams { field_manager: Some("other-controller".into()), ..PatchParams::default() };
    let mut changes =
        watcher(configs.clone(), watcher::Config::default()).default_backoff().applied_objects().boxed();
    while let Some(config) = changes.next().await {
        if config.is_ok_and(|config| config.data.is_some_and(|data| data["colour"] != "theirs")) {
            let _ = configs
                .patch("contested", &params, &Patch::Merge(json!({"data": {"colour": "theirs"}})))
                .await;
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_timestamp_on_every_pass_and_a_fight_over_one_field_are_slowed_and_reported() {
    let plane = plane_with_widgets().await;
    let member = Member::start(&plane, "a", |ring| {
        ring.controller::<Widget>(watcher::Config::default())
            .owns::<ConfigMap>(watcher::Config::default())
            .reconcile(reconcile, retry, Arc::new(ring.client()));
    })
    .await;
    member.holds(2).await;
    let _other_writer = AbortOnDropHandle::new(tokio::spawn(other_writer(plane.client())));
    let looping = [("stamped", "widgets"), ("contested", "configmaps")];
    for (name, _) in looping {
        put_widget(&plane, NAMESPACE, name, 1).await;
    }
    let writes = |(name, resource): (&str, &str)| {
        let writes = plane.audit(Requests::writes().resource(resource).name(name)).unwrap();
        writes.into_iter().filter(|entry| entry.user == member.user.name()).count()
    };

    let loops = r#"dogwatch_write_loops{controller="widget"}"#;
    within(Duration::from_secs(30), "both loops are found", async || member.metric(loops).await == 2.0).await;
    let before = looping.map(writes);
    serve_new_widgets(&plane, "bystander").await;
    tokio::time::sleep(Duration::from_secs(60)).await;
    for (object, before) in looping.into_iter().zip(before) {
        let in_a_minute = writes(object) - before;
        println!("measured: {in_a_minute} writes a minute to {object:?}, after {before} before it was found");
        assert!((1..12).contains(&in_a_minute), "{in_a_minute} writes to {object:?}");
    }

    for (name, expected) in
        [("stamped", "no other writer"), ("contested", "field manager \"other-controller\"")]
    {
        let events = events_about(&plane, name).await;
        let [[event_type, reason, message]] = events.as_slice() else { panic!("not one Event: {events:?}") };
        assert_eq!((event_type.as_str(), reason.as_str()), ("Warning", "WriteLoop"));
        assert!(message.contains(expected), "{message}");
    }
    assert_eq!(member.metric(r#"dogwatch_write_loops_total{controller="widget"}"#).await, 2.0);

    // Just after a write, ten seconds of waiting lie ahead. An edit must not wait them out.
    for object in looping {
        let before = writes(object);
        eventually("the next slowed write", async || writes(object) > before).await;
        put_widget(&plane, NAMESPACE, object.0, 2).await;
        within(Duration::from_secs(5), "the edit is served", async || {
            is_served(&plane, NAMESPACE, object.0).await
        })
        .await;
    }
}
