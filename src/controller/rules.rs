//! The rights that a ring needs.

use std::collections::BTreeMap;
use std::sync::Arc;

use k8s_openapi::api::rbac::v1::PolicyRule;

use crate::Settings;
use crate::feed::WatchedKind;

/// The RBAC rules that a ring and its watches need, from [`Ring::rules`](crate::Ring::rules). What the
/// reconcilers themselves read and write is not among them.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Rules {
    /// For a ClusterRole. Empty if Roles are enough.
    pub cluster: Vec<PolicyRule>,
    /// For a Role in each of these namespaces.
    pub namespaced: BTreeMap<String, Vec<PolicyRule>>,
}

impl Rules {
    pub(super) fn of(settings: &Settings, lease_namespace: &str, kinds: &[Arc<WatchedKind>]) -> Self {
        const LEASES: [&str; 2] = ["coordination.k8s.io", "leases"];
        let mut rules = Self::default();
        rules.add(lease_namespace, rule(LEASES, &["list", "watch", "create", "update", "delete"]));
        if let Some((namespace, name)) = &settings.predecessor {
            let named =
                PolicyRule { resource_names: Some(vec![name.clone()]), ..rule(LEASES, &["get", "update"]) };
            // RBAC cannot limit a create to a name.
            [named, rule(LEASES, &["create"])].into_iter().for_each(|it| rules.add(namespace, it));
        }
        let served = if settings.namespaces.is_empty() { &[String::new()][..] } else { &settings.namespaces };
        for namespace in served.iter().map(String::as_str).chain([lease_namespace]) {
            rules.add(namespace, rule(["", "events"], &["create"]));
        }
        if settings.namespace_selector.is_some() {
            rules.add("", rule(["", "namespaces"], &["list", "watch"]));
        }
        for kind in kinds {
            let api = &kind.identity.api;
            for namespace in kind.identity.places(&settings.namespaces) {
                rules.add(namespace, rule([&api.group, &api.plural], &["list", "watch"]));
            }
        }
        rules
    }

    fn add(&mut self, namespace: &str, rule: PolicyRule) {
        let rules = if namespace.is_empty() {
            &mut self.cluster
        } else {
            self.namespaced.entry(namespace.into()).or_default()
        };
        if !rules.contains(&rule) {
            rules.push(rule);
        }
    }
}

fn rule([group, resource]: [&str; 2], verbs: &[&str]) -> PolicyRule {
    PolicyRule {
        api_groups: Some(vec![group.into()]),
        resources: Some(vec![resource.into()]),
        verbs: verbs.iter().map(|&verb| verb.into()).collect(),
        ..PolicyRule::default()
    }
}
