//! What reaches a collector, and what happens when there is none.

use std::collections::BTreeSet;
use std::time::Duration;

use dogwatch::testbed::{ControlPlane, Fault, Port, Requests};

use crate::collector::{Collector, Span};
use crate::common::{Replica, ReplicaBuilder, equal, eventually, field, start_when_calm};
use crate::support::{install_notebook_crd, namespace_of, plane_with_notebooks, serve, shares};

fn exporting<'a>(
    plane: &'a ControlPlane,
    identity: &str,
    protocol: &str,
    to: std::net::SocketAddr,
) -> ReplicaBuilder<'a> {
    Replica::builder(plane, identity)
        .env("OTEL_EXPORTER_OTLP_ENDPOINT", format!("http://{to}"))
        .env("OTEL_EXPORTER_OTLP_PROTOCOL", protocol)
        .env("OTEL_BSP_SCHEDULE_DELAY", "200")
}

async fn wait_for_span(collector: &Collector, what: &str, test: impl Fn(&Span) -> bool) -> Span {
    eventually(what, async || {
        let spans = collector.spans().await;
        spans.iter().find(|span| test(span)).cloned().ok_or_else(|| outline(&spans))
    })
    .await
}

fn outline(spans: &[Span]) -> Vec<String> {
    spans.iter().map(|span| format!("{} {}:{}", &span.trace[..6], span.replica(), span.name)).collect()
}

fn is_reconcile_of(span: &Span, name: &str) -> bool {
    span.name == "reconcile" && span.get("name") == name
}

/// `a` exports over HTTP and `b` over gRPC, so the one trace also shows that both protocols work.
#[tokio::test]
#[ignore = "needs ddapm-test-agent"]
async fn a_takeover_is_one_trace_across_both_replicas() {
    let (plane, collector) = tokio::join!(plane_with_notebooks(), Collector::start());
    let a = exporting(&plane, "a", "http/protobuf", collector.http.addr());
    let b = exporting(&plane, "b", "grpc", collector.grpc.addr())
        .env("OTEL_SERVICE_NAME", "named")
        .env("OTEL_RESOURCE_ATTRIBUTES", "service.name=overruled,team=platform");
    let (a, b) = tokio::join!(a.start(), b.start());
    shares(&plane, &[("a", 6), ("b", 6)]).await;

    for (replica, service, team) in [("a", "dogwatch", ""), ("b", "named", "platform")] {
        let (namespace, name) = (namespace_of(&plane, replica).await, format!("of-{replica}"));
        serve(&plane, &namespace, &name).await;
        let is_create = |call: &Span| {
            call.name == "POST statefulsets.apps" && call.get("url.path").contains(&format!("/{namespace}/"))
        };
        let call = wait_for_span(&collector, "the API call", is_create).await;
        let span = wait_for_span(&collector, "its reconcile", |span| span.id == call.parent).await;
        assert!(is_reconcile_of(&span, &name), "{span:?}");
        assert_eq!((span.replica(), span.get("service.name"), span.get("team")), (replica, service, team));
        assert_eq!((span.get("kind"), span.get("namespace")), ("Notebook", namespace.as_str()));
        assert_eq!(span.get("shard").parse(), Ok(dogwatch::shard_of(&namespace, 12)), "{span:?}");
        assert_eq!(span.get("outcome"), "success", "{span:?}");
    }

    // Wait for a quiet spell in which both replicas beat twice.
    eventually("renewals and healthy windows make no spans", async || {
        let calls = || [&a, &b].map(|it| it.proxy.count(Requests::writes().resource("leases")));
        let (before, calls_before) = (collector.spans().await.len(), calls());
        eventually("renewals", async || calls().iter().zip(calls_before).all(|(now, then)| *now >= then + 2))
            .await;
        let new = collector.spans().await.split_off(before);
        if new.is_empty() { Ok(()) } else { Err(outline(&new)) }
    })
    .await;

    let shard = dogwatch::shard_of(&namespace_of(&plane, "a").await, 12).to_string();
    a.proxy.inject_now(Requests::watches(), Fault::Forbidden);
    shares(&plane, &[("b", 12)]).await;
    let first = eventually("the successor's first reconcile is a child of its acquisition", async || {
        let spans = collector.spans().await;
        let is_acquisition = |id: &str| spans.iter().any(|span| span.id == id && span.name == "acquire");
        let is_first =
            |it: &&Span| is_reconcile_of(it, "of-a") && it.replica() == "b" && is_acquisition(&it.parent);
        spans.iter().find(is_first).cloned().ok_or_else(|| outline(&spans))
    })
    .await;
    assert_eq!(first.get("shard"), shard);
    for (name, replica) in [("detect", "a"), ("warm", "b"), ("release", "a"), ("acquire", "b")] {
        let is_step =
            |span: &Span| span.trace == first.trace && span.name == name && span.replica() == replica;
        wait_for_span(&collector, &format!("{replica}:{name} in trace {}", first.trace), is_step).await;
    }
    eventually("the trace is one tree", async || {
        let mut trace = collector.spans().await;
        trace.retain(|span| span.trace == first.trace);
        let roots = trace.iter().filter(|span| trace.iter().all(|other| other.id != span.parent));
        equal(roots.map(|root| root.parent.as_str()).collect::<Vec<_>>(), [""])
    })
    .await;
    for replica in [&a, &b] {
        let has_id = replica.logs().iter().any(|line| field(line, "trace_id") == Some(&first.trace));
        assert!(has_id, "{} logged nothing under the takeover's trace id", replica.identity());
    }
}

#[tokio::test]
#[ignore = "needs ddapm-test-agent"]
async fn the_api_server_joins_our_traces_and_an_exit_flushes_them() {
    let collector = Collector::start().await;
    let tracing = tempfile::NamedTempFile::new().unwrap();
    // With no sampling rate of its own, the API server traces only what arrives with a `traceparent`.
    let config = serde_json::json!({
        "apiVersion": "apiserver.config.k8s.io/v1beta1",
        "kind": "TracingConfiguration",
        "endpoint": collector.grpc.addr(),
    });
    std::fs::write(&tracing, config.to_string()).unwrap();
    let flag = format!("--tracing-config-file={}", tracing.path().display());
    let plane = start_when_calm(ControlPlane::builder().api_server_arg(flag)).await;
    install_notebook_crd(&plane).await;

    for (name, protocol, port, propagators) in
        [("mute", "grpc", &collector.grpc, "none"), ("http", "http/protobuf", &collector.http, "")]
    {
        // The API server heeds only the `traceparent` of privileged users. No batch is due for an hour.
        let replica = exporting(&plane, name, protocol, port.addr())
            .env("KUBECONFIG", plane.kubeconfig())
            .env("OTEL_BSP_SCHEDULE_DELAY", "3600000")
            .env("OTEL_PROPAGATORS", propagators);
        let replica = replica.start().await;
        serve(&plane, "team-a", name).await;
        assert!(collector.spans().await.iter().all(|span| span.replica() != name));
        replica.stop().await;
        wait_for_span(&collector, "a flushed span", |span| {
            span.replica() == name && span.name == "reconcile"
        })
        .await;
    }
    eventually("the API server continues the traces of one replica", async || {
        let spans = collector.spans().await;
        let theirs = spans.iter().filter(|span| span.get("service.name") == "apiserver");
        let parents = theirs.filter_map(|child| spans.iter().find(|span| span.id == child.parent));
        let callers: BTreeSet<_> =
            parents.filter(|span| span.get("service.name") == "dogwatch").map(Span::replica).collect();
        equal(callers, BTreeSet::from(["http"]))
    })
    .await;
}

#[tokio::test]
async fn a_dead_or_hanging_collector_holds_nothing_up() {
    let plane = plane_with_notebooks().await;
    let dead = Port::reserve().unwrap();
    // The kernel completes connections to it, and nothing is ever read.
    let hanging = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let start = |identity, protocol, address| {
        let replica =
            exporting(&plane, identity, protocol, address).env("OTEL_EXPORTER_OTLP_TIMEOUT", "600000");
        replica.env("OTEL_BSP_MAX_QUEUE_SIZE", "4").env("OTEL_BSP_MAX_EXPORT_BATCH_SIZE", "2").start()
    };
    let replicas = tokio::join!(
        start("dead-http", "http/protobuf", dead.addr()),
        start("dead-grpc", "grpc", dead.addr()),
        start("hanging-http", "http/protobuf", hanging.local_addr().unwrap()),
        start("hanging-grpc", "grpc", hanging.local_addr().unwrap()),
    );
    let replicas = <[Replica; 4]>::from(replicas);
    shares(&plane, &replicas.each_ref().map(|replica| (replica.identity(), 3))).await;

    for replica in &replicas {
        let namespace = namespace_of(&plane, replica.identity()).await;
        for name in ["one", "two", "three"] {
            serve(&plane, &namespace, name).await;
        }
        let symptom =
            if replica.identity().starts_with("dead") { "cannot export traces" } else { "queue full" };
        eventually(symptom, async || !replica.logged(symptom).is_empty()).await;
    }
    for replica in &replicas {
        replica.process.terminate();
        assert!(replica.process.wait(Duration::from_secs(6)).await.unwrap().success());
        assert!(replica.logged("cannot export traces").len() <= 1, "one line for one fault");
        assert_eq!(replica.logs().len(), replica.process.log().lines().count(), "every line is JSON");
    }
}

#[tokio::test]
#[ignore = "slow"]
async fn full_a_wrapped_operator_s_start_is_part_of_the_takeover_and_its_writes_are_spans() {
    let (plane, collector) = tokio::join!(plane_with_notebooks(), Collector::start());
    let script = r#"kubectl create configmap "$DOGWATCH_IDENTITY" --cache-dir=; exec sleep 600"#;
    let start = |identity| {
        let replica = exporting(&plane, identity, "http/protobuf", collector.http.addr());
        replica.command("wrap").args(["--", "sh", "-c", script]).start()
    };
    let a = start("a").await;
    wait_for_span(&collector, "a's write", |span| span.name == "POST configmaps").await;
    let _b = start("b").await;
    a.process.terminate();
    let is_start = |span: &Span| span.name == "start operator" && span.replica() == "b";
    let started = wait_for_span(&collector, "b's start", is_start).await;
    let acquired = wait_for_span(&collector, "its parent", |span| span.id == started.parent).await;
    assert_eq!(acquired.name, "acquire");
    let is_release = |span: &Span| span.name == "release" && span.trace == started.trace;
    assert_eq!(wait_for_span(&collector, "the release", is_release).await.replica(), "a");
}
