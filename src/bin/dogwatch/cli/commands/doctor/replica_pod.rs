//! What a replica's Pod says about how it runs, so that `doctor` need not be told again.

use clap::{Args as _, Command};
use dogwatch::inspect::RingStatus;
use k8s_openapi::api::core::v1::{Container, Pod, PodSpec};
use kube::{Api, Client};

use crate::cli::flags::{ReplicaFlags, names, variables};

pub struct ReplicaPod {
    pub name: String,
    pub service_account: String,
    container: Container,
}

impl ReplicaPod {
    pub async fn find(client: &Client, ring: &RingStatus) -> kube::Result<Option<Self>> {
        let Some((name, spec)) = of_a_member(client, ring).await? else { return Ok(None) };
        let service_account = service_account(&spec);
        let container = spec.containers.into_iter().find(|it| words(it).any(|word| word == "run"));
        Ok(container.map(|container| Self { name, service_account, container }))
    }

    /// A value that only the kubelet can resolve is given as `?`.
    pub fn variables(&self) -> impl Iterator<Item = (String, String)> {
        self.container.env.iter().flatten().map(|variable| {
            let unresolved = variable.value_from.as_ref().map(|_| "?".to_owned());
            (variable.name.clone(), unresolved.or(variable.value.clone()).unwrap_or_default())
        })
    }

    /// Its flags and its `DOGWATCH_*` variables, but for those that only the kubelet can resolve.
    pub fn settings(&self) -> anyhow::Result<ReplicaFlags> {
        let command = run_command();
        let mut flags: Vec<_> =
            words(&self.container).skip_while(|word| *word != "run").skip(1).cloned().collect();
        for variable in self.container.env.iter().flatten() {
            let flag = command.get_arguments().find(|flag| flag.get_env() == Some(variable.name.as_ref()));
            if let Some(flag) = flag.and_then(clap::Arg::get_long).map(|long| format!("--{long}"))
                && let Some(value) = variable.value.as_ref().filter(|value| !value.trim().is_empty())
                && !flags.iter().any(|word| word.split('=').next() == Some(&flag))
            {
                flags.push(format!("{flag}={value}"));
            }
        }
        flags.retain(|word| !(word.starts_with("--") && word.contains("$(")));
        variables::parse_words(command.mut_args(|flag| flag.env(None)), &flags)
    }
}

/// A Pod beside the Leases that is named like a replica, if there is one. A Pod that is being deleted may
/// have the settings of the release before, and is passed over.
pub async fn of_a_member(client: &Client, ring: &RingStatus) -> kube::Result<Option<(String, PodSpec)>> {
    let pods = Api::<Pod>::namespaced(client.clone(), &ring.namespace);
    let mut members: Vec<_> = ring.members.iter().collect();
    members.sort_by_key(|member| !member.live);
    for name in members.iter().filter_map(|member| names::subdomain(&member.identity).ok()) {
        let pod = pods.get_opt(&name).await?.filter(|pod| pod.metadata.deletion_timestamp.is_none());
        if let Some(spec) = pod.and_then(|pod| pod.spec) {
            return Ok(Some((name, spec)));
        }
    }
    Ok(None)
}

pub fn service_account(pod: &PodSpec) -> String {
    pod.service_account_name.clone().unwrap_or_else(|| "default".into())
}

fn words(container: &Container) -> impl Iterator<Item = &String> {
    container.command.iter().chain(&container.args).flatten()
}

fn run_command() -> Command {
    ReplicaFlags::augment_args(Command::new("dogwatch run").no_binary_name(true))
}

/// What `dogwatch run` would make of these flags and this process's variables.
pub fn settings_from(flags: &[String]) -> anyhow::Result<ReplicaFlags> {
    variables::parse_words(run_command().mut_args(variables::ignore_empty_variable), flags)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::operator::SessionKind;

    #[test]
    fn a_pods_flags_win_over_its_variables_and_references_are_passed_over() {
        let container = serde_json::from_value(json!({
            "name": "dogwatch",
            "args": ["run", "--namespace", "a,b", "--lease-namespace=$(POD_NAMESPACE)"],
            "env": [
                {"name": "DOGWATCH_NAMESPACE", "value": "c"},
                {"name": "DOGWATCH_KINDS", "value": "notebook"},
                {"name": "DOGWATCH_SHARDS", "value": ""},
                {"name": "DOGWATCH_IDENTITY", "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}},
            ],
        }));
        let pod = ReplicaPod { name: "a".into(), service_account: "a".into(), container: container.unwrap() };
        let settings = pod.settings().unwrap();
        assert_eq!(settings.scope.namespaces, ["a", "b"]);
        assert_eq!(settings.operator.kinds, [SessionKind::Notebook]);
    }
}
