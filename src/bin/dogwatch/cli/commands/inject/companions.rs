//! The objects that go beside a wrapped Deployment. All are named `RING-dogwatch`.

use anyhow::Context;
use dogwatch::objects::names::is_label;
use serde_json::{Value, json};

use super::fields::items;
use super::launch::PORT_NAME;
use super::related::{BUDGET, POLICY, selects};
use super::scheduling::selector;
use super::traffic;

const ALERTS: &str = include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/charts/dogwatch/files/alerts.yaml"));
const ANY_JOB: &str = r#"job=~".*dogwatch.*""#;

/// The alerts of `dogwatch run` that are about the ring, and not about sessions or reconciles.
const RING_ALERTS: [&str; 5] = [
    "DogwatchAbsent",
    "DogwatchShardUnowned",
    "DogwatchReplicaFaulty",
    "DogwatchFeedQuarantined",
    "DogwatchShardsBouncing",
];
/// These would always fire for a ring of one replica.
const SPARE_ALERTS: [&str; 2] = ["DogwatchNoSpare", "DogwatchNoStandby"];

pub const KINDS: [&str; 6] = ["Role", "RoleBinding", BUDGET, POLICY, "PodMonitor", "PrometheusRule"];

pub struct Companions<'a> {
    pub ring: &'a str,
    pub deployment: &'a Value,
}

impl Companions<'_> {
    /// The rights that a ring needs beside its operator's own.
    pub fn rights(&self, account: &str) -> [Value; 2] {
        let mut subject = self.in_namespace(account);
        subject["kind"] = "ServiceAccount".into();
        let (group, api_version) = ("rbac.authorization.k8s.io", "rbac.authorization.k8s.io/v1");
        let rules = json!([
            {"apiGroups": ["coordination.k8s.io"], "resources": ["leases"], "verbs": ["get", "list", "watch", "create", "update", "delete"]},
            {"apiGroups": [""], "resources": ["events"], "verbs": ["create"]},
        ]);
        let role = json!({"apiGroup": group, "kind": "Role", "name": self.name()});
        let metadata = self.in_namespace(&self.name());
        [
            json!({"apiVersion": api_version, "kind": "Role", "metadata": metadata, "rules": rules}),
            json!({"apiVersion": api_version, "kind": "RoleBinding", "metadata": metadata, "roleRef": role, "subjects": [subject]}),
        ]
    }

    pub fn budget(&self) -> Value {
        // A replica that is not ready serves nothing, so it must not hold up a node's drain.
        let spec = json!({"maxUnavailable": 1, "unhealthyPodEvictionPolicy": "AlwaysAllow", "selector": selector(self.ring)});
        json!({"apiVersion": "policy/v1", "kind": BUDGET, "metadata": self.in_namespace(&self.name()), "spec": spec})
    }

    /// Lets standbys pass calls on to the holder. A policy shuts out all that no policy allows, so this one has
    /// only the directions in which one of `policies` does that already.
    pub fn network_policy(&self, policies: &[Value]) -> Option<Value> {
        let containers = items(&self.deployment["spec"]["template"]["spec"]["containers"]);
        let ports: Vec<_> =
            containers.iter().flat_map(traffic::relayed_ports).map(|port| json!({"port": port})).collect();
        let isolates = |direction: &str| {
            let mut specs = policies.iter().filter(|it| selects(it, self.deployment)).map(|it| &it["spec"]);
            specs.any(|spec| match items(&spec["policyTypes"]) {
                [] => direction == "Ingress" || !items(&spec["egress"]).is_empty(),
                named => named.iter().any(|it| it == direction),
            })
        };
        let mut spec = json!({"podSelector": selector(self.ring)});
        let mut directions = Vec::new();
        for (direction, field, peers) in [("Ingress", "ingress", "from"), ("Egress", "egress", "to")] {
            if isolates(direction) && !ports.is_empty() {
                spec[field] = json!([{peers: [{"podSelector": selector(self.ring)}], "ports": ports}]);
                directions.push(direction);
            }
        }
        spec["policyTypes"] = Some(directions).filter(|it| !it.is_empty())?.into();
        let metadata = self.in_namespace(&self.name());
        Some(
            json!({"apiVersion": "networking.k8s.io/v1", "kind": POLICY, "metadata": metadata, "spec": spec}),
        )
    }

    /// A PodMonitor, and the rules for what it scrapes.
    pub fn monitoring(&self, labels: &[(String, String)]) -> anyhow::Result<[Value; 2]> {
        let mut metadata = self.in_namespace(&self.name());
        labels.iter().for_each(|(key, value)| metadata["labels"][key] = value.as_str().into());
        // A PodMonitor's job is named after its namespace, which a manifest need not state. So it is renamed.
        let job = json!({"action": "replace", "targetLabel": "job", "replacement": self.name()});
        let endpoint = json!({"port": PORT_NAME, "interval": "30s", "relabelings": [job]});
        let monitor = json!({"selector": selector(self.ring), "podMetricsEndpoints": [endpoint]});
        let rules = json!({"groups": [{"name": self.name(), "rules": self.rules()?}]});
        Ok([("PodMonitor", monitor), ("PrometheusRule", rules)].map(|(kind, spec)| {
            json!({"apiVersion": "monitoring.coreos.com/v1", "kind": kind, "metadata": metadata, "spec": spec})
        }))
    }

    fn rules(&self) -> anyhow::Result<Vec<Value>> {
        let mut matchers = format!(r#"job="{}""#, self.name());
        if let Some(namespace) = self.deployment["metadata"]["namespace"].as_str().filter(|it| is_label(it)) {
            matchers += &format!(r#", namespace="{namespace}""#);
        }
        let file: Value = serde_saphyr::from_str(&ALERTS.replace(ANY_JOB, &matchers))
            .context("cannot read the alert rules")?;
        let has_spare = self.deployment["spec"]["replicas"].as_u64().is_some_and(|count| count > 1);
        let applies = |rule: &&Value| {
            let alert = rule["alert"].as_str().unwrap_or_default();
            RING_ALERTS.contains(&alert) || (has_spare && SPARE_ALERTS.contains(&alert))
        };
        let [of_run, of_wrap] = [0, 1].map(|group| items(&file["groups"][group]["rules"]));
        Ok(of_run.iter().filter(applies).chain(of_wrap).cloned().collect())
    }

    fn name(&self) -> String {
        format!("{}-dogwatch", self.ring)
    }

    /// If the Deployment has no namespace, everything goes into whichever it is applied to.
    fn in_namespace(&self, name: &str) -> Value {
        match self.deployment["metadata"]["namespace"].as_str() {
            Some(namespace) => json!({"name": name, "namespace": namespace}),
            None => json!({"name": name}),
        }
    }
}
