//! The ways to describe a controller, and kube's own helpers on top of them.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use dogwatch::{Action, Cache, Ring, Settings, Watch};
use futures::SinkExt;
use k8s_openapi::api::core::v1::{ConfigMap, Namespace, Node, Secret};
use kube::api::{DynamicObject, Patch, PatchParams};
use kube::core::PartialObjectMeta;
use kube::runtime::events::{Event, EventType, Recorder};
use kube::runtime::finalizer::{self, finalizer};
use kube::runtime::reflector::ObjectRef;
use kube::{Api, Client, Resource, ResourceExt};
use parking_lot::Mutex;
use serde_json::json;

use crate::common::{equal, eventually, throughout};
use crate::support::*;

struct Context {
    client: Client,
    recorder: Recorder,
    configs: Cache<ConfigMap>,
    /// Each pass's widget, and the ConfigMaps that it found beside it.
    passes: Mutex<Vec<(String, Vec<String>)>>,
}

impl Context {
    fn passes_of(&self, name: &str) -> Vec<Vec<String>> {
        self.passes
            .lock()
            .iter()
            .filter(|(widget, _)| widget == name)
            .map(|(_, configs)| configs.clone())
            .collect()
    }
}

async fn with_finalizer(
    widget: Arc<Widget>,
    context: Arc<Context>,
) -> Result<Action, finalizer::Error<kube::Error>> {
    finalizer(&api_for(&widget, &context.client), "example.com/clean-up", widget, async |event| match event {
        finalizer::Event::Apply(widget) => {
            let configs =
                context.configs.list(&widget.namespace().unwrap()).iter().map(|it| it.name_any()).collect();
            context.passes.lock().push((widget.name_any(), configs));
            match widget.name_any().as_str() {
                "ticks" => Ok(Action::requeue(Duration::from_millis(250))),
                "fails" => Err(kube::Error::Service("this test's reconciler fails on purpose".into())),
                _ => Ok(Action::await_change()),
            }
        }
        finalizer::Event::Cleanup(widget) => {
            let (reason, action) = ("CleanedUp".into(), "CleanUp".into());
            let event = Event { type_: EventType::Normal, reason, action, note: None, secondary: None };
            context.recorder.publish(&event, &widget.object_ref(&())).await.map(|()| Action::await_change())
        }
    })
    .await
}

#[tokio::test(flavor = "multi_thread")]
async fn every_kind_of_trigger_reaches_a_stock_reconciler() {
    let plane = plane_with_widgets().await;
    let [here, there] = NAMESPACES;
    let (mut trigger, triggers) = futures::channel::mpsc::channel(1);
    let mut context = None;
    let member = Member::start(&plane, "a", |ring| {
        let configs = Watch::<ConfigMap>::new(all()).trim(|config| config.data = None);
        let (client, recorder) = (ring.client(), Recorder::new(ring.client(), "widgets".into()));
        let context = context.insert(Arc::new(Context {
            client,
            recorder,
            configs: ring.cache(configs.clone()),
            passes: Mutex::default(),
        }));
        ring.controller::<Widget>(all())
            .owns(configs)
            .watches(all(), |secret: &PartialObjectMeta<Secret>| {
                Some(ObjectRef::new(secret.labels().get("widget")?).within(secret.labels().get("in")?))
            })
            .reconcile_on(triggers)
            .reconcile(with_finalizer, retry, Arc::clone(context));
    })
    .await;
    let context = context.unwrap();
    let passes = async |name: &str, count: usize| {
        eventually(&format!("pass {count} of {name}"), async || equal(context.passes_of(name).len(), count))
            .await;
    };
    put_widget(&plane, here, "w", 1).await;
    passes("w", 1).await;

    // The reference names another version of the owner's kind, as those of older operators do.
    let widgets = Api::<Widget>::namespaced(plane.client(), here);
    let owner = json!({"apiVersion": "example.com/v1beta1", "kind": "Widget", "name": "w", "uid": widgets.get("w").await.unwrap().uid()});
    let metadata = json!({"namespace": here, "name": "child", "ownerReferences": [owner]});
    plane
        .apply(
            &json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": {"a": "b"}})
                .to_string(),
        )
        .await
        .unwrap();
    passes("w", 2).await;
    assert_eq!(context.configs.get(here, "child").unwrap().data, None);
    assert!(
        context.configs.get(there, "child").is_none()
            && context.configs.all().iter().any(|it| it.name_any() == "child")
    );
    Api::<ConfigMap>::namespaced(plane.client(), here).delete("child", &Default::default()).await.unwrap();
    passes("w", 3).await;
    assert_eq!(context.passes_of("w"), [vec![], vec!["child"], vec![]]);

    for namespace in [there, here] {
        let metadata = json!({"namespace": namespace, "name": "s", "labels": {"widget": "w", "in": here}});
        plane
            .apply(&json!({"apiVersion": "v1", "kind": "Secret", "metadata": metadata}).to_string())
            .await
            .unwrap();
        let expected = if namespace == here { 4 } else { 3 };
        passes("w", expected).await;
        throughout(Duration::from_secs(1), "only a Secret beside it counts", async || {
            equal(context.passes_of("w").len(), expected)
        })
        .await;
    }
    trigger.send(ObjectRef::new("w").within(here)).await.unwrap();
    passes("w", 5).await;
    drop(trigger);

    for name in ["ticks", "fails"] {
        put_widget(&plane, there, name, 1).await;
        eventually(&format!("{name} is requeued"), async || context.passes_of(name).len() >= 3).await;
    }
    widgets.delete("w", &Default::default()).await.unwrap();
    eventually("the finalizer lets go", async || widgets.get_opt("w").await.unwrap().is_none()).await;
    assert_eq!(events_about(&plane, "w").await, [["Normal", "CleanedUp", ""]]);
    assert_eq!(
        [member.get("/own").await, member.get("/livez").await],
        [(200, "mine".into()), (200, "ok\n".into())]
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn a_dynamic_cluster_scoped_kind_shares_a_ring_and_concurrency_is_bounded() {
    let plane = plane_with_widgets().await;
    install(&plane, "Gadget", "Cluster").await;
    let (running, most) = (Arc::new(AtomicUsize::new(0)), Arc::new(AtomicUsize::new(0)));
    let register = |identity: &'static str| {
        let (running, most) = (Arc::clone(&running), Arc::clone(&most));
        let slowly = move |widget: Arc<Widget>, client| {
            let (running, most) = (Arc::clone(&running), Arc::clone(&most));
            async move {
                most.fetch_max(running.fetch_add(1, Ordering::SeqCst) + 1, Ordering::SeqCst);
                tokio::time::sleep(Duration::from_millis(700)).await;
                running.fetch_sub(1, Ordering::SeqCst);
                serve(widget, client).await
            }
        };
        let sign = move |gadget: Arc<DynamicObject>, client: Arc<Client>| async move {
            let api = Api::<DynamicObject>::all_with(Client::clone(&client), &gadgets());
            let patch = Patch::Merge(json!({"status": {"servedBy": identity}}));
            api.patch_status(&gadget.name_any(), &PatchParams::default(), &patch)
                .await
                .map(|_| Action::await_change())
        };
        move |ring: &Ring| {
            let client = Arc::new(ring.client());
            ring.controller::<Widget>(all()).concurrency(3).reconcile(slowly, retry, Arc::clone(&client));
            ring.controller(Watch::<DynamicObject>::dynamic(all(), gadgets()).cluster_scoped())
                .reconcile(sign, retry, client);
        }
    };
    let a = Member::start(&plane, "a", register("a")).await;
    let b = Member::start(&plane, "b", register("b")).await;
    eventually("the ring has settled", async || a.held().len() == 1 && b.held().len() == 1).await;

    // A cluster-scoped object goes where a namespace of its name would.
    for (member, identity) in [(&a, "a"), (&b, "b")] {
        let name = member.held()[0];
        plane
            .apply(
                &json!({"apiVersion": "example.com/v1", "kind": "Gadget", "metadata": {"name": name}})
                    .to_string(),
            )
            .await
            .unwrap();
        let api = Api::<DynamicObject>::all_with(plane.client(), &gadgets());
        eventually("the gadget is served", async || {
            equal(api.get(name).await.unwrap().data["status"]["servedBy"].clone(), identity)
        })
        .await;
    }

    let names: Vec<_> = (0..8).map(|number| format!("w{number}")).collect();
    futures::future::join_all(names.iter().map(|name| put_widget(&plane, NAMESPACES[0], name, 1))).await;
    for name in &names {
        eventually("the widget is served", async || is_served(&plane, NAMESPACES[0], name).await).await;
    }
    assert_eq!(most.load(Ordering::SeqCst), 3);
}

#[tokio::test]
async fn what_cannot_be_sharded_is_refused_at_start_up_with_the_reason() {
    async fn idle<K>(_: Arc<K>, _: Arc<()>) -> kube::Result<Action> {
        Ok(Action::await_change())
    }
    let verdict = async |settings: Settings, register: &dyn Fn(&Ring)| {
        let unserved = dogwatch::testbed::Port::reserve().unwrap();
        let ring =
            Ring::new(settings, kube::Config::new(format!("http://{}", unserved.addr()).parse().unwrap()))
                .unwrap();
        register(&ring);
        ring.run_until(async {}).await.map_err(|error| error.to_string())
    };
    let refusal = async |settings, register: &dyn Fn(&Ring), expected: &str| {
        let message = verdict(settings, register).await.unwrap_err();
        assert!(message.contains(expected), "{message}");
    };
    let (cluster, unit) = (|| settings("a"), || Arc::new(()));

    let watches_nodes = |ring: &Ring| {
        ring.controller::<Widget>(all()).watches(all(), |_: &Node| None).reconcile(idle, retry, unit())
    };
    refusal(
        cluster(),
        &watches_nodes,
        "controller widget: a Node and the Widget that it relates to would be in different shards",
    )
    .await;
    let owns_secrets =
        |ring: &Ring| ring.controller::<Node>(all()).owns::<Secret>(all()).reconcile(idle, retry, unit());
    refusal(cluster(), &owns_secrets, "controller node: a Secret and the Node").await;
    let reads_nodes = |ring: &Ring| _ = (widgets(ring), ring.cache::<Node>(all()));
    refusal(cluster(), &reads_nodes, "a Node and the Widget").await;
    let nodes = |ring: &Ring| ring.controller::<Node>(all()).reconcile(idle, retry, unit());
    refusal(
        cluster().namespaces(["a"]),
        &nodes,
        "Node is cluster-scoped, but the ring serves only listed namespaces",
    )
    .await;
    refusal(cluster(), &|ring| (0..2).for_each(|_| widgets(ring)), "another controller has this name").await;
    let mistyped =
        |ring: &Ring| ring.controller::<Widget>(all().labels("a: b")).reconcile(idle, retry, unit());
    refusal(cluster(), &mistyped, "\"a: b\" is not a label selector").await;
    refusal(cluster(), &|_| {}, "it has no controller").await;

    // Each refusal has the line that mends it, and the line does.
    let lines =
        "watch it with `Watch::<Node>::new(config).everywhere()`, or add `.unsharded()` to the controller";
    refusal(cluster(), &watches_nodes, lines).await;
    refusal(cluster().namespaces(["a"]), &nodes, "add `.unsharded()` to the controller").await;
    let elsewhere = |configs: Watch<ConfigMap>| {
        move |ring: &Ring| {
            let controller = ring.controller::<Widget>(all());
            controller.watches(configs.clone(), |_: &ConfigMap| None).reconcile(idle, retry, unit())
        }
    };
    let (listed, within) = (|| cluster().namespaces(["a"]), |name| Watch::new(all()).within(name));
    for settings in [cluster(), listed()] {
        refusal(
            settings,
            &elsewhere(within("b")),
            "ConfigMap is watched in b, and Widget in every namespace",
        )
        .await;
    }
    let configs = |ring: &Ring| ring.controller::<ConfigMap>(within("b")).reconcile(idle, retry, unit());
    refusal(listed(), &configs, "ConfigMap is watched in b, but the ring serves only").await;
    refusal(cluster(), &elsewhere(within("A b")), "\"A b\", in `.within(…)`, is not the name").await;
    let nodes_within = |ring: &Ring| _ = (widgets(ring), ring.cache(Watch::<Node>::new(all()).within("a")));
    refusal(cluster(), &nodes_within, "Node is cluster-scoped; remove `.within(…)`").await;
    assert_eq!(verdict(listed(), &elsewhere(within("b").everywhere())).await, Ok(()));
    let whole = |ring: &Ring| {
        ring.controller::<Node>(all()).unsharded().owns::<Secret>(all()).reconcile(idle, retry, unit())
    };
    assert_eq!(verdict(listed(), &whole).await, Ok(()));
    for register in [&watches_nodes as &dyn Fn(&Ring), &owns_secrets, &reads_nodes, &nodes] {
        assert_eq!(verdict(listed().shards(1), register).await, Ok(()));
    }

    // A Namespace is in the shard of its own contents.
    let namespaces = |ring: &Ring| {
        ring.controller::<Namespace>(all()).owns::<Secret>(all()).reconcile(idle, retry, unit())
    };
    assert_eq!(verdict(cluster(), &namespaces).await, Ok(()));
}
