//! Refusals that touch part of the work: one namespace, one kind, or only the writes.

use dogwatch::shard_of;
use dogwatch::testbed::{ControlPlane, Fault, Requests};
use jiff::Timestamp;
use kube::api::PostParams;
use serde_json::json;

use crate::common::{equal, eventually};
use crate::rig::{
    Chore, Fleet, L, SHARDS, Scope, Work, first_hit, promptly, secs, serving_rights, sleep_until,
};

#[tokio::test]
async fn a_namespace_forbidden_for_all_stops_only_itself() {
    let fleet = Fleet::prepare(Scope::Listed, [0, 0, 1, 2, 3, 4, 5]).await.serve(3, &[]).await;
    let forbidden = &fleet.namespaces[0];
    let incident = fleet.incident("its holder is killed", fleet.holder_of(forbidden));
    for replica in &fleet.replicas {
        replica.grants[1].revoke().await.unwrap();
    }
    for replica in &fleet.replicas {
        replica.proxy.reset_watches();
    }

    // Its neighbour is served while the ring finds out, and for longer than an unrenewed Lease lasts.
    let mut waits = Vec::new();
    while Timestamp::now() < incident.began + L + secs(5) {
        let work =
            Work::make_in(&fleet, &fleet.namespaces[1..2], &[Chore::Create(format!("n-{}", waits.len()))])
                .await;
        waits.push((work.made, work.served(&fleet).await));
        sleep_until(work.made + secs(1)).await;
    }
    let (made, served) = waits.into_iter().max_by_key(|(made, served)| served.duration_since(*made)).unwrap();
    fleet.measure("the longest wait beside a forbidden namespace", made, served, secs(4));
    fleet.ledger().assert_no_hand_over_since(incident.began);
    incident.assert_no_flood();
    assert_eq!(incident.victim.get("/readyz").await.0, 200);

    let (_, status) = fleet.run_status().await;
    let parts = ["watch ", "notebooks.kubeflow.org", &format!("in {forbidden}: 403")];
    assert!(status.lines().any(|line| parts.iter().all(|part| line.contains(part))), "{status}");

    incident.lease_renewed().await;
    let killed = Timestamp::now();
    incident.victim.process.kill();
    let mut work = Work::round(&fleet).await;
    let stopped = work.split_off(forbidden);
    fleet.expect_served("the holder of a forbidden namespace is killed", &work, killed, L).await;
    incident.assert_moved_once();

    let repaired = Timestamp::now();
    for replica in &fleet.replicas {
        replica.grants[1].restore().await.unwrap();
    }
    fleet.expect_served("the forbidden namespace is allowed again", &stopped, repaired, secs(5)).await;
    incident.assert_moved_once();
}

#[tokio::test]
async fn a_namespace_forbidden_for_one_replica_moves_its_shard() {
    let fleet = Fleet::start(Scope::Listed).await;
    let (forbidden, shard) = (&fleet.namespaces[0], shard_of(&fleet.namespaces[0], SHARDS));
    let incident = fleet.incident("a namespace is forbidden for one replica", fleet.holder_of(forbidden));
    incident.victim.grants[1].revoke().await.unwrap();
    incident.victim.proxy.reset_watches();
    let work = Work::round(&fleet).await;
    fleet.expect_served("a namespace is forbidden for one replica", &work, incident.began, L).await;
    assert_ne!(work.finisher(&fleet, forbidden), incident.victim.identity());

    sleep_until(incident.began + L).await;
    assert_eq!(fleet.ledger().moves_since(incident.began).iter().filter(|&&moved| moved == shard).count(), 1);
}

scopes!(refused_kinds_and_writes_move_shards_but_quota_and_admission_do_not: cluster, full listed);
async fn refused_kinds_and_writes_move_shards_but_quota_and_admission_do_not(scope: Scope) {
    let plane = match policy_version() {
        "v1" => ControlPlane::builder(),
        _ => ControlPlane::builder()
            .api_server_arg("--feature-gates=ValidatingAdmissionPolicy=true")
            .api_server_arg("--runtime-config=admissionregistration.k8s.io/v1beta1=true"),
    };
    let mut fleet = Fleet::prepare_on(plane, scope, 0..SHARDS).await.serve(3, &[]).await;
    quota_and_admission(&fleet).await;

    let incident = fleet.incident("one child kind is forbidden for one replica", 0);
    let (proxy, services) = (&incident.victim.proxy, Requests::all().resource("services"));
    let refused = first_hit(&proxy.inject_now(services.clone(), Fault::Forbidden)).await;
    promptly("its watches of Services end", || proxy.count_open(services.clone()) == 0).await;
    incident.expect_takeover(refused, secs(2)).await;
    fleet.restart([0]).await;

    let incident = fleet.incident("RBAC refuses one replica's writes", 1);
    for reads in fleet.in_scope(&serving_rights(false)) {
        incident.victim.user.grant(reads).await.unwrap();
    }
    for grant in &incident.victim.grants[1..] {
        grant.revoke().await.unwrap();
    }
    let struck = Timestamp::now();
    incident.expect_takeover(struck, L).await;
    incident.expect_logged("WARN", "RBAC refuses").await;
    // Its watches work, so only the refused writes can keep it from taking its share back.
    tokio::time::sleep(2 * L + secs(5)).await;
    incident.assert_moved_once();
}

/// A full quota and an admission policy both answer 403, as RBAC does. No other replica would fare better,
/// so neither may move a shard.
async fn quota_and_admission(fleet: &Fleet) {
    let (full, policed) = (&fleet.namespaces[0], &fleet.namespaces[1]);
    allow_no_service(fleet, full).await;
    fleet.plane.apply(&policy(policed)).await.unwrap();

    let service = json!({"apiVersion": "v1", "kind": "Service", "metadata": {"name": "refused"}, "spec": {"ports": [{"port": 80}]}});
    let (service, dry_run) =
        (serde_json::from_value(service).unwrap(), PostParams { dry_run: true, ..PostParams::default() });
    for namespace in [full, policed] {
        let api = fleet.api(namespace, "Service");
        eventually("Services are refused", async || api.create(&dry_run, &service).await.is_err()).await;
    }

    let work = Work::make_in(fleet, &fleet.namespaces[..2], &[Chore::Create("refused".into())]).await;
    for namespace in [full, policed] {
        eventually("the replica's Service gets 403", async || {
            let writes = &fleet.ledger().writes;
            let last = writes.iter().rfind(|it| it.namespace == *namespace && it.resource == "services");
            equal(last.map(|write| write.code), Some(403))
        })
        .await;
    }
    tokio::time::sleep(secs(6)).await;
    fleet.ledger().assert_no_hand_over_since(work.made);
    for replica in &fleet.replicas {
        assert_eq!(replica.metric("dogwatch_refused_writes_total", &[("reason", "rbac")]).await, 0.0);
    }

    fleet.delete(full, "ResourceQuota", "full").await;
    fleet.plane.apply(&policy("elsewhere")).await.unwrap();
    work.served(fleet).await;
}

pub async fn allow_no_service(fleet: &Fleet, namespace: &str) {
    let none = json!({"count/services": "0"});
    let quota = json!({"apiVersion": "v1", "kind": "ResourceQuota", "metadata": {"name": "full"}, "spec": {"hard": none}});
    fleet.create(namespace, quota).await;
    fleet.namespace(namespace).set_status("ResourceQuota", "full", json!({"hard": none, "used": none})).await;
}

/// Before Kubernetes 1.30 admission policies are in beta, and off.
fn policy_version() -> &'static str {
    let is_old = std::env::var("TESTBED_KUBERNETES_VERSION").is_ok_and(|it| it.starts_with("1.29"));
    if is_old { "v1beta1" } else { "v1" }
}

fn policy(namespace: &str) -> String {
    POLICY.replace("NAMESPACE", namespace).replace("VERSION", policy_version())
}

const POLICY: &str = r#"
apiVersion: admissionregistration.k8s.io/VERSION
kind: ValidatingAdmissionPolicy
metadata: {name: no-services}
spec:
  matchConstraints:
    resourceRules: [{apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [services]}]
  validations: [{expression: "request.namespace != 'NAMESPACE'", reason: Forbidden}]
---
apiVersion: admissionregistration.k8s.io/VERSION
kind: ValidatingAdmissionPolicyBinding
metadata: {name: no-services}
spec: {policyName: no-services, validationActions: [Deny]}
"#;
