//! The JupyterServer controller's flags, and Amalthea's variables behind them.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use serde::Deserialize;

use super::metrics;
use super::pod_status::RestartLimits;
use super::resource::{GROUP, KIND, VERSION};
use crate::operator::idle::usage;
use crate::operator::text::values::{self, Error, Setting, Text, show};

/// Amalthea's variables for things that dogwatch does not do, and what to know instead.
const IGNORED: [(&str, &str); 4] = [
    ("AUDITLOG_ENABLED", "no audit log is written to S3"),
    ("METRICS_PORT", "metrics are served on --admin-addr"),
    ("KOPF_CREATE_RETRIES", "a failed creation is retried until it works"),
    ("KOPF_CREATE_TIMEOUT", "a failed creation is retried until it works"),
];

#[derive(Debug, Default, clap::Args)]
#[group(skip)]
#[command(next_help_heading = "JupyterServers")]
pub struct Flags {
    /// The proxy of sessions without OIDC [default: traefik:v2.5]
    #[arg(long, env = "DOGWATCH_JUPYTER_PROXY_IMAGE", value_name = "IMAGE")]
    jupyter_proxy_image: Option<Text>,

    /// The proxy of sessions with OIDC [default: quay.io/oauth2-proxy/oauth2-proxy:v7.6.0]
    #[arg(long, env = "DOGWATCH_JUPYTER_OAUTH2_PROXY_IMAGE", value_name = "IMAGE")]
    jupyter_oauth2_proxy_image: Option<Text>,

    /// Labels for new children and pods, as a YAML or JSON map [default: $AMALTHEA_SELECTOR_LABELS]
    #[arg(long, env = "DOGWATCH_JUPYTER_SELECTOR_LABELS", value_name = "MAP")]
    jupyter_selector_labels: Option<Text>,

    /// The scheduler of new pods [default: $SERVER_SCHEDULER_NAME]
    #[arg(long, env = "DOGWATCH_JUPYTER_SCHEDULER_NAME", value_name = "NAME")]
    jupyter_scheduler_name: Option<Text>,

    /// More resources that patches may create, as a JSON list of {name, group} [default: $EXTRA_CHILD_RESOURCES]
    #[arg(long, env = "DOGWATCH_JUPYTER_EXTRA_CHILD_RESOURCES", value_name = "LIST")]
    jupyter_extra_child_resources: Option<Text>,

    /// The longest wait before a refused write is tried again [default: $KOPF_CREATE_BACKOFF seconds, or 1m]
    #[arg(long, env = "DOGWATCH_JUPYTER_RETRY_PERIOD", value_name = "DURATION")]
    jupyter_retry_period: Option<Text>,

    /// How often each session is probed [default: $JUPYTER_SERVER_IDLE_CHECK_INTERVAL_SECONDS, or 5m]
    #[arg(long, env = "DOGWATCH_JUPYTER_IDLE_CHECK_PERIOD", value_name = "DURATION")]
    jupyter_idle_check_period: Option<Text>,

    /// Count CPU use above this as activity; set it to off where there is no metrics API
    /// [default: $CPU_USAGE_MILLICORES_IDLE_THRESHOLD millicores, or 200m]
    #[arg(long, env = "DOGWATCH_JUPYTER_CPU_THRESHOLD", value_name = "CPU")]
    jupyter_cpu_threshold: Option<Text>,

    /// Report CPU, memory and disk use in the status; needs the metrics API and exec
    /// [default: $JUPYTER_SERVER_RESOURCE_CHECK_ENABLED, or false]
    #[arg(long, env = "DOGWATCH_JUPYTER_RESOURCE_USAGE", value_name = "BOOL", num_args = 0..=1, default_missing_value = "true")]
    jupyter_resource_usage: Option<Text>,

    /// How often usage is measured [default: $JUPYTER_SERVER_RESOURCE_CHECK_INTERVAL_SECONDS, or 30s]
    #[arg(long, env = "DOGWATCH_JUPYTER_RESOURCE_USAGE_PERIOD", value_name = "DURATION")]
    jupyter_resource_usage_period: Option<Text>,

    /// Restarts after which a crashing container has failed [default: $JUPYTER_SERVER_CONTAINER_RESTART_LIMIT, or 3]
    #[arg(long, env = "DOGWATCH_JUPYTER_RESTART_LIMIT", value_name = "COUNT")]
    jupyter_restart_limit: Option<Text>,

    /// The same for init containers [default: $JUPYTER_SERVER_INIT_CONTAINER_RESTART_LIMIT, or 1]
    #[arg(long, env = "DOGWATCH_JUPYTER_INIT_RESTART_LIMIT", value_name = "COUNT")]
    jupyter_init_restart_limit: Option<Text>,

    /// Let the starting and failed thresholds also delete a session that has run before, as Amalthea does
    #[arg(long, env = "DOGWATCH_JUPYTER_DELETE_USED_SESSIONS", value_name = "BOOL", num_args = 0..=1, default_missing_value = "true")]
    jupyter_delete_used_sessions: Option<Text>,

    /// Let a session's pod use the node's network, where no NetworkPolicy applies to it
    #[arg(long, env = "DOGWATCH_JUPYTER_ALLOW_HOST_NETWORK", value_name = "BOOL", num_args = 0..=1, default_missing_value = "true")]
    jupyter_allow_host_network: Option<Text>,

    /// Labels or annotations of a session to put on the sessions_* metrics, as a JSON list
    /// [default: $METRICS_EXTRA_LABELS]
    #[arg(long, env = "DOGWATCH_JUPYTER_METRICS_LABELS", value_name = "LIST")]
    jupyter_metrics_labels: Option<Text>,
}

#[derive(Clone, Debug)]
pub struct Settings {
    pub passthrough_image: String,
    pub oauth2_proxy_image: String,
    pub selector_labels: BTreeMap<String, String>,
    pub scheduler_name: Option<String>,
    pub extra_resources: Vec<ExtraResource>,
    pub retry_period: Duration,
    pub idle_check_period: Duration,
    pub cpu_millicores: Option<f64>,
    /// `None` if usage is not reported.
    pub usage_period: Option<Duration>,
    pub restart_limits: RestartLimits,
    pub deletes_used: bool,
    pub allows_host_network: bool,
    pub metrics_labels: Vec<String>,
}

#[derive(Clone, Debug, Deserialize, PartialEq)]
#[serde(deny_unknown_fields)]
pub struct ExtraResource {
    /// The plural, as in an RBAC rule.
    pub name: String,
    #[serde(default)]
    pub group: String,
}

impl Flags {
    pub fn parse(&self) -> Result<Settings, Error> {
        for (variable, only) in [("CRD_API_GROUP", GROUP), ("CRD_API_VERSION", VERSION), ("CRD_NAME", KIND)] {
            let same = |text: &str| if text == only { Ok(()) } else { Err(format!("only {only} is served")) };
            values::variable(variable, same)?;
        }
        let seconds = |text: &str| values::seconds(text).and_then(values::above_zero);
        let usage_period = Setting::flag(&self.jupyter_resource_usage_period, values::period)?
            .or_variable("JUPYTER_SERVER_RESOURCE_CHECK_INTERVAL_SECONDS", seconds)?
            .or(Duration::from_secs(30));
        Ok(Settings {
            passthrough_image: Setting::flag(&self.jupyter_proxy_image, image)?.or("traefik:v2.5".into()),
            oauth2_proxy_image: Setting::flag(&self.jupyter_oauth2_proxy_image, image)?
                .or("quay.io/oauth2-proxy/oauth2-proxy:v7.6.0".into()),
            selector_labels: Setting::flag(&self.jupyter_selector_labels, label_map)?
                .or_variable("AMALTHEA_SELECTOR_LABELS", label_map)?
                .or(BTreeMap::new()),
            scheduler_name: Setting::flag(&self.jupyter_scheduler_name, values::dns_name)?
                .or_variable("SERVER_SCHEDULER_NAME", values::dns_name)?
                .optional(),
            extra_resources: Setting::flag(&self.jupyter_extra_child_resources, resources)?
                .or_variable("EXTRA_CHILD_RESOURCES", resources)?
                .or(Vec::new()),
            retry_period: Setting::flag(&self.jupyter_retry_period, values::period)?
                .or_variable("KOPF_CREATE_BACKOFF", |text| values::period(&format!("{text}s")))?
                .or(Duration::from_secs(60)),
            idle_check_period: Setting::flag(&self.jupyter_idle_check_period, values::period)?
                .or_variable("JUPYTER_SERVER_IDLE_CHECK_INTERVAL_SECONDS", seconds)?
                .or(Duration::from_secs(300)),
            cpu_millicores: Setting::flag(&self.jupyter_cpu_threshold, usage::threshold)?
                .or_variable("CPU_USAGE_MILLICORES_IDLE_THRESHOLD", |text| {
                    count(text).map(|limit| Some(limit.into()))
                })?
                .or(Some(200.0)),
            usage_period: Setting::flag(&self.jupyter_resource_usage, values::boolean)?
                .or_variable("JUPYTER_SERVER_RESOURCE_CHECK_ENABLED", values::boolean)?
                .or(false)
                .then_some(usage_period),
            restart_limits: RestartLimits {
                regular: Setting::flag(&self.jupyter_restart_limit, count)?
                    .or_variable("JUPYTER_SERVER_CONTAINER_RESTART_LIMIT", count)?
                    .or(3),
                init: Setting::flag(&self.jupyter_init_restart_limit, count)?
                    .or_variable("JUPYTER_SERVER_INIT_CONTAINER_RESTART_LIMIT", count)?
                    .or(1),
            },
            deletes_used: Setting::flag(&self.jupyter_delete_used_sessions, values::boolean)?.or(false),
            allows_host_network: Setting::flag(&self.jupyter_allow_host_network, values::boolean)?.or(false),
            metrics_labels: Setting::flag(&self.jupyter_metrics_labels, key_list)?
                .or_variable("METRICS_EXTRA_LABELS", key_list)?
                .or(Vec::new()),
        })
    }
}

impl Settings {
    pub fn log(&self) {
        tracing::info!(
            proxy_image = self.passthrough_image,
            oauth2_proxy_image = self.oauth2_proxy_image,
            selector_labels = ?self.selector_labels,
            scheduler_name = self.scheduler_name,
            extra_child_resources = ?self.extra_resources,
            retry_period = show(self.retry_period),
            idle_check_period = show(self.idle_check_period),
            cpu_millicores = self.cpu_millicores,
            resource_usage_period = values::show_limit(self.usage_period),
            restart_limit = self.restart_limits.regular,
            init_restart_limit = self.restart_limits.init,
            delete_used_sessions = self.deletes_used,
            allow_host_network = self.allows_host_network,
            metrics_labels = ?self.metrics_labels,
            "JupyterServer settings"
        );
        for (variable, instead) in IGNORED {
            if matches!(
                values::variable(variable, |text| Ok(values::boolean(text) != Ok(false))),
                Ok(Some(true))
            ) {
                tracing::warn!(variable, instead, "Amalthea's variable has no effect");
            }
        }
    }

    #[cfg(test)]
    pub fn example() -> Self {
        Flags::default().parse().unwrap()
    }
}

/// Where Amalthea would serve.
pub fn namespaces() -> Result<Vec<String>, Error> {
    if values::variable("CLUSTER_WIDE", values::boolean)? == Some(true) {
        return Ok(Vec::new());
    }
    let list = |text: &str| {
        text.split(',').map(str::trim).filter(|name| !name.is_empty()).map(values::dns_name).collect()
    };
    values::variable("NAMESPACES", list).map(Option::unwrap_or_default)
}

fn image(text: &str) -> Result<String, String> {
    if text.contains(char::is_whitespace) {
        Err(format!("{text:?} is not an image"))
    } else {
        Ok(text.into())
    }
}

fn count(text: &str) -> Result<u32, String> {
    text.parse().map_err(|_| format!("{text:?} is not a whole number"))
}

fn label_map(text: &str) -> Result<BTreeMap<String, String>, String> {
    serde_saphyr::from_str(text).map_err(|_| format!("{text:?} is not a map such as {{\"team\": \"data\"}}"))
}

fn key_list(text: &str) -> Result<Vec<String>, String> {
    let keys: Vec<String> = serde_json::from_str(text)
        .map_err(|_| format!(r#"{text:?} is not a JSON list such as ["renku.io/username"]"#))?;
    let mut labels = BTreeSet::from(["", "le", "status_from", "status_to"].map(String::from));
    match keys.iter().find(|key| !labels.insert(metrics::label_name(key))) {
        Some(key) => Err(format!("{key:?} would be a label that is empty or already taken")),
        None => Ok(keys),
    }
}

fn resources(text: &str) -> Result<Vec<ExtraResource>, String> {
    let is_name = |name: &str| values::dns_name(name).is_ok_and(|normal| normal == name);
    let is_valid =
        |extra: &ExtraResource| is_name(&extra.name) && (extra.group.is_empty() || is_name(&extra.group));
    serde_json::from_str::<Vec<_>>(text).ok().filter(|extras| extras.iter().all(is_valid)).ok_or_else(|| {
        format!(r#"{text:?} is not a JSON list such as [{{"name": "jobs", "group": "batch"}}]"#)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn labels_are_read_as_helm_writes_them() {
        let expected = BTreeMap::from([("a/b".to_owned(), "c".to_owned()), ("d".to_owned(), "1".to_owned())]);
        for text in ["a/b: c\nd: \"1\"", "{a/b: c, d: '1'}", r#"{"a/b":"c","d":"1"}"#] {
            assert_eq!(label_map(text), Ok(expected.clone()), "{text}");
        }
        assert!(label_map("a=b").is_err());
    }

    #[test]
    fn extra_resources_are_named_one_by_one() {
        assert_eq!(
            resources(r#"[{"name": "serviceaccounts", "group": ""}]"#).unwrap()[0].name,
            "serviceaccounts"
        );
        for text in [r#"[{"name": "*", "group": "batch"}]"#, r#"[{"name": "Job"}]"#, r#"["jobs"]"#] {
            assert!(resources(text).is_err(), "{text}");
        }
    }
}
