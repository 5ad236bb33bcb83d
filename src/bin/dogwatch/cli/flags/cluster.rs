//! Reaching the cluster the way kubectl does.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use kube::config::{KubeConfigOptions, Kubeconfig, KubeconfigError};
use kube::{Client, Config};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;

const CONNECT_DEADLINE: Duration = Duration::from_secs(5);
const READ_DEADLINE: Duration = Duration::from_secs(20);

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Cluster")]
pub struct ClusterFlags {
    /// The kubeconfig to use [default: $KUBECONFIG, ~/.kube/config, or the pod's service account]
    #[arg(long, env = "DOGWATCH_KUBECONFIG", value_name = "FILE")]
    kubeconfig: Option<PathBuf>,

    /// The kubeconfig context to use [default: the current one]
    #[arg(long, env = "DOGWATCH_CONTEXT", value_name = "NAME")]
    context: Option<String>,
}

impl ClusterFlags {
    /// `Config::infer` falls back on the pod's credentials if the kubeconfig is broken, and could so reach the
    /// wrong cluster. Here a broken kubeconfig is an error.
    pub async fn config(&self) -> anyhow::Result<Config> {
        let from_variable = std::env::var_os("KUBECONFIG").filter(|paths| !paths.is_empty());
        let read = match (&self.kubeconfig, &from_variable) {
            (Some(path), _) => Kubeconfig::read_from(path),
            (None, Some(paths)) => read_those_that_exist(paths),
            (None, None) => Kubeconfig::read(),
        };
        let path = self.kubeconfig.clone().or(from_variable.map(PathBuf::from));
        let kubeconfig = match read {
            Err(error) if path.is_none() && self.context.is_none() && is_absent(&error) => {
                ensure!(
                    std::env::var_os("KUBERNETES_SERVICE_HOST").is_some(),
                    "no cluster to use: there is no ~/.kube/config; pass --kubeconfig or set KUBECONFIG"
                );
                return Config::incluster().context("cannot use the pod's service account");
            }
            other => other,
        };
        let path = path.unwrap_or_else(|| "~/.kube/config".into());
        let unusable = |error| anyhow!("cannot use the kubeconfig {}: {}", path.display(), describe(&error));
        let options = KubeConfigOptions { context: self.context.clone(), ..Default::default() };
        let mut kubeconfig = kubeconfig.map_err(unusable)?;
        set_named_proxies_apart(&mut kubeconfig);
        let root_cert_file = authority_file(&kubeconfig, self.context.as_ref());
        let mut config = Config::from_custom_kubeconfig(kubeconfig, &options).await.map_err(unusable)?;
        config.root_cert_file = root_cert_file;
        Ok(config)
    }

    /// Whether a flag says which cluster to use.
    pub fn is_named(&self) -> bool {
        self.kubeconfig.is_some() || self.context.is_some()
    }

    /// A client for the tools: a person is waiting, so it fails soon rather than retry for minutes.
    pub async fn client(&self) -> anyhow::Result<Client> {
        let mut config = self.config().await?;
        config.connect_timeout = Some(CONNECT_DEADLINE);
        config.read_timeout = Some(READ_DEADLINE);
        config.write_timeout = Some(READ_DEADLINE);
        match dogwatch::tool_client(&config) {
            Err(dogwatch::Error::Client(cause)) => {
                Err(*cause).context("cannot use the kubeconfig's credentials")
            }
            other => Ok(other?),
        }
    }
}

/// The pod's service account, where it is mounted in an unusual place.
pub fn account_in(dir: &Path) -> anyhow::Result<Config> {
    let variable = |name| std::env::var(name).with_context(|| format!("cannot read {name}"));
    let read = |name| {
        std::fs::read_to_string(dir.join(name))
            .with_context(|| format!("cannot read {name} in {}", dir.display()))
    };
    let (host, port) = (variable("KUBERNETES_SERVICE_HOST")?, variable("KUBERNETES_SERVICE_PORT")?);
    let host = if host.contains(':') { format!("[{host}]") } else { host };
    let mut config = Config::new(format!("https://{host}:{port}").parse()?);
    config.default_namespace = read("namespace")?.trim().to_owned();
    let authorities = read("ca.crt")?;
    let authorities =
        CertificateDer::pem_slice_iter(authorities.as_bytes()).map(|it| it.map(|der| der.to_vec()));
    config.root_cert = Some(authorities.collect::<Result<_, _>>().context("ca.crt is damaged")?);
    config.root_cert_file = Some(dir.join("ca.crt"));
    config.auth_info.token_file = Some(dir.join("token").display().to_string());
    Ok(config)
}

/// kube reads a kubeconfig's `certificate-authority` once and forgets the path, which is needed to follow a
/// rotation. As for kubectl, `certificate-authority-data` wins over the file.
fn authority_file(kubeconfig: &Kubeconfig, context: Option<&String>) -> Option<PathBuf> {
    let context = context.or(kubeconfig.current_context.as_ref())?;
    let context = kubeconfig.contexts.iter().find(|it| it.name == *context)?.context.as_ref()?;
    let cluster = kubeconfig.clusters.iter().find(|it| it.name == context.cluster)?.cluster.as_ref()?;
    cluster
        .certificate_authority
        .as_ref()
        .filter(|_| cluster.certificate_authority_data.is_none())
        .map(PathBuf::from)
}

/// Merges the files of `KUBECONFIG`. As for kubectl, one that is missing is skipped, unless all are.
fn read_those_that_exist(paths: &OsStr) -> Result<Kubeconfig, KubeconfigError> {
    let files = std::env::split_paths(paths).filter(|path| !path.as_os_str().is_empty());
    let (absent, found): (Vec<_>, Vec<_>) =
        files.map(Kubeconfig::read_from).partition(|read| read.as_ref().is_err_and(is_absent));
    let merged = found.into_iter().reduce(|earlier, later| earlier?.merge(later?));
    merged.or(absent.into_iter().next()).unwrap_or_else(Kubeconfig::read)
}

/// `NO_PROXY` applies to `HTTPS_PROXY`, but not to a kubeconfig's `proxy-url`. kube puts both into one field,
/// so the ring would take a `proxy-url` that equals the variable for the variable. A path is therefore appended
/// to it, which makes it differ and which the proxy never sees.
fn set_named_proxies_apart(kubeconfig: &mut Kubeconfig) {
    let urls = kubeconfig.clusters.iter_mut().filter_map(|it| it.cluster.as_mut()?.proxy_url.as_mut());
    urls.filter(|url| url.contains("://")).for_each(|url| url.push_str("/proxy-url"));
}

fn is_absent(error: &KubeconfigError) -> bool {
    match error {
        KubeconfigError::ReadConfig(cause, _) => cause.kind() == std::io::ErrorKind::NotFound,
        other => matches!(other, KubeconfigError::FindPath),
    }
}

fn describe(error: &KubeconfigError) -> String {
    match error {
        KubeconfigError::ReadConfig(cause, _) => cause.to_string(),
        KubeconfigError::LoadContext(name) => format!("it has no context `{name}`"),
        // The parser's own message quotes the file, tokens included, so only the position is shown.
        KubeconfigError::Parse(cause) => match cause.location() {
            Some(at) => format!("it is malformed at line {}, column {}", at.line(), at.column()),
            None => "it is malformed".into(),
        },
        KubeconfigError::ParseProxyUrl(_) => "its proxy-url, or else HTTPS_PROXY, is not a URL".into(),
        other => other.to_string(),
    }
}
