//! How we and the API server recognise each other: a token or a client certificate, and the authority
//! of the server's certificate. Clusters replace all three while we run, so files and plugins are asked
//! again. What is written into the configuration itself can be changed only by a restart.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use http::HeaderValue;
use kube::client::middleware::AuthLayer;
use kube::client::{AuthError, ConfigExt};
use parking_lot::Mutex;
use rustls::ClientConfig;

use super::crypto::install_crypto;
use crate::Error;
use crate::protocol::{Moment, secs};

/// Files are read this often even while nothing is refused, so that a rotation usually costs no request.
const FILE_PERIOD: Duration = secs(60);
/// The least time between two reloads, however many requests are refused.
const FILE_PAUSE: Duration = secs(1);
const PLUGIN_PAUSE: Duration = secs(5);

/// An API server that is starting can refuse good credentials for some seconds. Only refusals that go on
/// for this long call for a restart.
const LASTING: Duration = secs(30);

/// Which side has refused the other.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Distrust {
    /// The server answered 401.
    OfUs,
    /// The server's certificate is from no authority that we know.
    OfServer,
}

pub(super) struct Credentials {
    config: kube::Config,
    state: Mutex<State>,
}

struct State {
    layer: Option<Arc<AuthLayer>>,
    tls: Arc<ClientConfig>,
    certificate_renewed_at: Moment,
    /// When the last reload ended or, while one runs, began.
    loaded_at: Moment,
    is_loading: bool,
    /// Set while every request meets distrust, with the time of the first.
    refused: Option<(Distrust, Moment)>,
}

impl Credentials {
    pub(super) fn load(config: &kube::Config) -> Result<Arc<Self>, Error> {
        install_crypto();
        let layer = layer(config)?;
        let state = State {
            tls: tls(config, layer.is_some())?,
            layer,
            certificate_renewed_at: Moment::default(),
            loaded_at: Moment::now(),
            is_loading: false,
            refused: None,
        };
        Ok(Arc::new(Self { config: config.clone(), state: Mutex::new(state) }))
    }

    /// What adds the `Authorization` header.
    pub(super) fn layer(self: &Arc<Self>) -> Option<Arc<AuthLayer>> {
        // A plugin says itself when its token expires, and running it may ask a person to log in.
        if self.config.auth_info.exec.is_none()
            && (self.can_mend(Distrust::OfUs) || self.can_mend(Distrust::OfServer))
        {
            self.reload_after(FILE_PERIOD);
        }
        self.state.lock().layer.clone()
    }

    /// Whether a connection says nothing about who we are, so that a request can be sent as another user.
    pub(super) fn are_only_a_header(&self) -> bool {
        let user = &self.config.auth_info;
        user.client_certificate.is_none()
            && user.client_certificate_data.is_none()
            && self.state.lock().layer.is_some()
    }

    pub(super) fn tls(&self) -> Arc<ClientConfig> {
        Arc::clone(&self.state.lock().tls)
    }

    /// A connection presents its client certificate once, when it is made. Those made before this time
    /// presented one that was refused, and must not be used again.
    pub(super) fn certificate_renewed_at(&self) -> Moment {
        self.state.lock().certificate_renewed_at
    }

    /// Takes in the status of an answer.
    pub(super) fn note_answer(self: &Arc<Self>, status: http::StatusCode) {
        match status {
            http::StatusCode::UNAUTHORIZED => self.note_distrust(Distrust::OfUs),
            _ => self.state.lock().refused = None,
        }
    }

    pub(super) fn note_distrust(self: &Arc<Self>, distrust: Distrust) {
        let mut state = self.state.lock();
        state.refused =
            state.refused.filter(|&(earlier, _)| earlier == distrust).or(Some((distrust, Moment::now())));
        drop(state);
        if self.can_mend(distrust) {
            self.reload_after(if self.config.auth_info.exec.is_some() { PLUGIN_PAUSE } else { FILE_PAUSE });
        }
    }

    /// Whether a reload could bring what is needed. As for kubectl, a certificate in the configuration
    /// wins over a file, and a token file over a token.
    fn can_mend(&self, distrust: Distrust) -> bool {
        let user = &self.config.auth_info;
        let has_certificate_file =
            user.client_certificate.is_some() && user.client_certificate_data.is_none();
        match distrust {
            Distrust::OfUs => user.token_file.is_some() || user.exec.is_some() || has_certificate_file,
            Distrust::OfServer => self.config.root_cert_file.is_some(),
        }
    }

    /// Why only a restart can make the API server usable again, if that is so.
    pub(super) fn reason_to_restart(&self) -> Option<&'static str> {
        let (state, now) = (self.state.lock(), Moment::now());
        let (distrust, _) = state.refused.filter(|&(_, since)| now.since(since) >= LASTING)?;
        match distrust {
            _ if state.is_loading && now.since(state.loaded_at) >= LASTING => {
                Some("the API server is unusable, and loading the credentials again hangs")
            }
            _ if self.can_mend(distrust) => None,
            Distrust::OfUs => {
                Some("the API server answers 401, and the credentials are read only at the start")
            }
            Distrust::OfServer => Some(
                "the API server's certificate is not trusted, and the authorities are read only at the start",
            ),
        }
    }

    fn reload_after(self: &Arc<Self>, pause: Duration) {
        let (mut state, now) = (self.state.lock(), Moment::now());
        if state.is_loading || now.since(state.loaded_at) < pause {
            return;
        }
        // A plugin can hang. On the runtime's blocking pool it would then hold up the process's exit.
        let this = Arc::clone(self);
        let thread = std::thread::Builder::new().name("credentials".into()).spawn(move || this.reload());
        (state.loaded_at, state.is_loading) = (now, thread.is_ok());
    }

    /// A file may be missing or half written at this moment. What cannot be loaded stays as it was.
    fn reload(&self) {
        let renew = || {
            let layer = layer(&self.config).map(|layer| self.state.lock().layer = layer);
            let has_token = self.state.lock().layer.is_some();
            let tls = tls(&self.config, has_token)?;
            let mut state = self.state.lock();
            state.tls = tls;
            if !has_token && state.refused.is_some() {
                state.certificate_renewed_at = Moment::now();
            }
            layer
        };
        // kube panics if a plugin's token is no valid header value.
        if let Ok(Err(error)) = std::panic::catch_unwind(std::panic::AssertUnwindSafe(renew)) {
            tracing::debug!(%error, "cannot reload the credentials");
        }
        let mut state = self.state.lock();
        (state.loaded_at, state.is_loading) = (Moment::now(), false);
    }
}

fn layer(config: &kube::Config) -> Result<Option<Arc<AuthLayer>>, kube::Error> {
    let mut config = config.clone();
    if let Some(path) = config.auth_info.token_file.take() {
        match read_token(path.as_ref()) {
            Ok(token) => config.auth_info.token = Some(token.into()),
            Err(_) if config.auth_info.token.is_some() => {}
            Err(cause) => return Err(kube::Error::Auth(AuthError::ReadTokenFile(cause, path.into()))),
        }
    }
    match config.auth_layer() {
        Err(kube::Error::Auth(error)) => Err(kube::Error::Auth(without_output(error))),
        other => Ok(other?.map(Arc::new)),
    }
}

fn read_token(path: &Path) -> std::io::Result<String> {
    let token = std::fs::read_to_string(path)?.trim().to_owned();
    let is_token = !token.is_empty() && HeaderValue::try_from(&token).is_ok();
    is_token.then_some(token).ok_or_else(|| std::io::Error::other("expected one line with a token"))
}

fn tls(config: &kube::Config, has_token: bool) -> Result<Arc<ClientConfig>, kube::Error> {
    let mut config = config.clone();
    // kube would run the plugin once more, to see whether it gives a certificate.
    config.auth_info.exec.take_if(|_| has_token);
    Ok(Arc::new(config.rustls_client_config()?))
}

/// kube's errors quote what a plugin printed, which may hold a token.
pub(super) fn without_output(error: AuthError) -> AuthError {
    AuthError::AuthExec(match error {
        AuthError::AuthExecRun { cmd, out } => format!("{cmd} ended with {}", out.status),
        AuthError::AuthExecParse(_) => "the plugin did not print an ExecCredential".into(),
        other => return other,
    })
}
