//! The Notebook controller's flags, and the Kubeflow controller's variables behind them.

use std::time::Duration;

use crate::operator::idle::usage;
use crate::operator::text::values::{self, Error, Setting, Text, show, show_limit};

#[derive(Debug, Default, clap::Args)]
#[group(skip)]
#[command(next_help_heading = "Notebooks")]
pub struct Flags {
    /// Give pods that have no security context fsGroup 100 [default: $ADD_FSGROUP, or true]
    #[arg(long, env = "DOGWATCH_ADD_FSGROUP", value_name = "BOOL", num_args = 0..=1, default_missing_value = "true")]
    add_fsgroup: Option<Text>,

    /// How notebooks are exposed: none, istio or gateway-api [default: istio if $USE_ISTIO, else none]
    #[arg(long, env = "DOGWATCH_ROUTING", value_name = "MODE")]
    routing: Option<Text>,

    /// The gateway that routes attach to [default: $ISTIO_GATEWAY, or kubeflow/kubeflow-gateway]
    #[arg(long, env = "DOGWATCH_GATEWAY", value_name = "NAMESPACE/NAME")]
    gateway: Option<Text>,

    /// The host that routes match [default: $ISTIO_HOST, or *]
    #[arg(long, env = "DOGWATCH_GATEWAY_HOST", value_name = "HOST")]
    gateway_host: Option<Text>,

    /// Label the Notebook metrics with namespaces and names, which anyone who reaches the admin port can read
    #[arg(long, env = "DOGWATCH_NOTEBOOK_METRICS_NAMES", value_name = "BOOL", num_args = 0..=1, default_missing_value = "true")]
    notebook_metrics_names: Option<Text>,

    /// Stop idle notebooks [default: $ENABLE_CULLING, or false]
    #[arg(long, env = "DOGWATCH_ENABLE_CULLING", value_name = "BOOL", num_args = 0..=1, default_missing_value = "true")]
    enable_culling: Option<Text>,

    /// How long a notebook may be idle [default: $CULL_IDLE_TIME minutes, or 24h]
    #[arg(long, env = "DOGWATCH_CULL_IDLE_TIME", value_name = "DURATION")]
    cull_idle_time: Option<Text>,

    /// A shorter idle limit for notebooks that hold a GPU
    #[arg(long, env = "DOGWATCH_CULL_IDLE_TIME_GPU", value_name = "DURATION")]
    cull_idle_time_gpu: Option<Text>,

    /// The shortest idle limit that an annotation may ask for [default: 5m]
    #[arg(long, env = "DOGWATCH_CULL_IDLE_TIME_MIN", value_name = "DURATION")]
    cull_idle_time_min: Option<Text>,

    /// The longest idle limit that an annotation may ask for, or never [default: annotations only shorten]
    #[arg(long, env = "DOGWATCH_CULL_IDLE_TIME_MAX", value_name = "DURATION")]
    cull_idle_time_max: Option<Text>,

    /// How often each notebook is probed [default: $IDLENESS_CHECK_PERIOD minutes, or 1m]
    #[arg(long, env = "DOGWATCH_IDLENESS_CHECK_PERIOD", value_name = "DURATION")]
    idleness_check_period: Option<Text>,

    /// Count CPU use above this, such as 100m, as activity; needs the metrics API [default: off]
    #[arg(long, env = "DOGWATCH_CULL_CPU_THRESHOLD", value_name = "CPU")]
    cull_cpu_threshold: Option<Text>,

    /// Stop a notebook that has answered no probe for this long [default: off]
    #[arg(long, env = "DOGWATCH_CULL_UNREACHABLE_TIME", value_name = "DURATION")]
    cull_unreachable_time: Option<Text>,

    /// Stop a notebook whose pod has been failing for this long [default: off]
    #[arg(long, env = "DOGWATCH_CULL_FAILED_TIME", value_name = "DURATION")]
    cull_failed_time: Option<Text>,
}

#[derive(Clone, Debug)]
pub struct Settings {
    pub add_fs_group: bool,
    pub routing: Option<Routing>,
    pub metrics_names: bool,
    pub culling: Option<Culling>,
}

#[derive(Clone, Debug)]
pub struct Routing {
    pub api: RouteApi,
    /// `namespace/name`, or a bare name for a gateway in each notebook's own namespace.
    pub gateway: String,
    pub host: String,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RouteApi {
    Istio,
    Gateway,
}

/// A limit of `None` is no limit.
#[derive(Clone, Debug)]
pub struct Culling {
    pub idle: Option<Duration>,
    pub idle_gpu: Option<Duration>,
    pub idle_min: Duration,
    pub idle_max: Ceiling,
    pub period: Duration,
    pub cpu_millicores: Option<f64>,
    pub unreachable: Option<Duration>,
    pub failed: Option<Duration>,
}

/// How far an annotation may raise the idle limit.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Ceiling {
    NotAtAll,
    UpTo(Duration),
    Unlimited,
}

impl Flags {
    pub fn parse(&self) -> Result<Settings, Error> {
        let (routing, culling) = (self.routing()?, self.culling()?);
        Ok(Settings {
            add_fs_group: Setting::flag(&self.add_fsgroup, values::boolean)?
                .or_variable("ADD_FSGROUP", values::boolean)?
                .or(true),
            routing,
            metrics_names: Setting::flag(&self.notebook_metrics_names, values::boolean)?.or(false),
            culling: Setting::flag(&self.enable_culling, values::boolean)?
                .or_variable("ENABLE_CULLING", values::boolean)?
                .or(false)
                .then_some(culling),
        })
    }

    fn routing(&self) -> Result<Option<Routing>, Error> {
        let gateway = Setting::flag(&self.gateway, gateway)?
            .or_variable("ISTIO_GATEWAY", gateway)?
            .or("kubeflow/kubeflow-gateway".into());
        let host = Setting::flag(&self.gateway_host, host)?.or_variable("ISTIO_HOST", host)?.or("*".into());
        let api = Setting::flag(&self.routing, route_api)?
            .or_variable("USE_ISTIO", |text| Ok(values::boolean(text)?.then_some(RouteApi::Istio)))?
            .or(None);
        Ok(api.map(|api| Routing { api, gateway, host }))
    }

    fn culling(&self) -> Result<Culling, Error> {
        let limit = |text| Setting::flag(text, values::limit);
        let idle_minutes = |text: &str| values::minutes(text).map(values::zero_is_off);
        let period_minutes = |text: &str| values::minutes(text).and_then(values::above_zero);
        let culling = Culling {
            idle: limit(&self.cull_idle_time)?
                .or_variable("CULL_IDLE_TIME", idle_minutes)?
                .or_variable("IDLE_TIME", idle_minutes)?
                .or(Some(Duration::from_secs(24 * 3600))),
            idle_gpu: limit(&self.cull_idle_time_gpu)?.or(None),
            idle_min: Setting::flag(&self.cull_idle_time_min, values::period)?.or(Duration::from_secs(300)),
            idle_max: match limit(&self.cull_idle_time_max)?.optional() {
                None => Ceiling::NotAtAll,
                Some(max) => max.map_or(Ceiling::Unlimited, Ceiling::UpTo),
            },
            period: Setting::flag(&self.idleness_check_period, values::period)?
                .or_variable("IDLENESS_CHECK_PERIOD", period_minutes)?
                .or_variable("CULLING_CHECK_PERIOD", period_minutes)?
                .or(Duration::from_secs(60)),
            cpu_millicores: Setting::flag(&self.cull_cpu_threshold, usage::threshold)?.or(None),
            unreachable: limit(&self.cull_unreachable_time)?.or(None),
            failed: limit(&self.cull_failed_time)?.or(None),
        };
        match (culling.idle, culling.idle_max) {
            (Some(idle), Ceiling::UpTo(max)) if max < idle => Err(Error {
                name: "--cull-idle-time-max".into(),
                problem: format!("{} is below the idle limit of {}", show(max), show(idle)),
            }),
            _ => Ok(culling),
        }
    }
}

impl Settings {
    pub fn log(&self) {
        let (routing, culling) = (self.routing.as_ref(), self.culling.as_ref());
        tracing::info!(
            add_fsgroup = self.add_fs_group,
            routing = routing.map_or("none", |routing| match routing.api {
                RouteApi::Istio => "istio",
                RouteApi::Gateway => "gateway-api",
            }),
            gateway = routing.map(|routing| &routing.gateway),
            gateway_host = routing.map(|routing| &routing.host),
            notebook_metrics_names = self.metrics_names,
            enable_culling = culling.is_some(),
            cull_idle_time = culling.map(|culling| show_limit(culling.idle)),
            cull_idle_time_gpu = culling.and_then(|culling| culling.idle_gpu).map(show),
            cull_idle_time_min = culling.map(|culling| show(culling.idle_min)),
            cull_idle_time_max = culling.and_then(|culling| match culling.idle_max {
                Ceiling::NotAtAll => None,
                Ceiling::UpTo(max) => Some(show(max)),
                Ceiling::Unlimited => Some("never".into()),
            }),
            idleness_check_period = culling.map(|culling| show(culling.period)),
            cull_cpu_millicores = culling.and_then(|culling| culling.cpu_millicores),
            cull_unreachable_time = culling.map(|culling| show_limit(culling.unreachable)),
            cull_failed_time = culling.map(|culling| show_limit(culling.failed)),
            "Notebook settings"
        );
    }
}

fn route_api(text: &str) -> Result<Option<RouteApi>, String> {
    match text.to_lowercase().as_str() {
        "none" => Ok(None),
        "istio" => Ok(Some(RouteApi::Istio)),
        "gateway-api" => Ok(Some(RouteApi::Gateway)),
        _ => Err(format!("{text:?} is not none, istio or gateway-api")),
    }
}

fn gateway(text: &str) -> Result<String, String> {
    let is_valid = text.splitn(2, '/').all(|part| values::dns_name(part).is_ok_and(|name| name == part));
    if is_valid { Ok(text.into()) } else { Err(format!("{text:?} is not NAMESPACE/NAME")) }
}

fn host(text: &str) -> Result<String, String> {
    let is_valid = text == "*" || values::dns_name(text.trim_start_matches("*.")).is_ok();
    if is_valid { Ok(text.into()) } else { Err(format!("{text:?} is not a host name or *")) }
}
