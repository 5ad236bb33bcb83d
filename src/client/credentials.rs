//! Who we are to the API server, kept fresh as client-go keeps it.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use http::HeaderValue;
use kube::client::middleware::AuthLayer;
use kube::client::{AuthError, ConfigExt};
use parking_lot::Mutex;
use rustls::ClientConfig;

use crate::Error;
use crate::protocol::{Moment, secs};

/// A token file is read this often even if the server accepts the token.
const FILE_PERIOD: Duration = secs(60);
/// The least time between two reloads, however many requests are refused.
const FILE_PAUSE: Duration = secs(1);
const PLUGIN_PAUSE: Duration = secs(5);

pub(super) struct Credentials {
    config: kube::Config,
    state: Mutex<State>,
}

struct State {
    layer: Option<Arc<AuthLayer>>,
    tls: Arc<ClientConfig>,
    certificate_renewed_at: Moment,
    /// When the last load ended. `None` while one runs.
    loaded_at: Option<Moment>,
}

impl Credentials {
    pub(super) fn load(config: &kube::Config) -> Result<Arc<Self>, Error> {
        let layer = layer(config)?;
        let state = State {
            tls: tls(config, layer.is_some())?,
            layer,
            certificate_renewed_at: Moment::default(),
            loaded_at: Some(Moment::now()),
        };
        Ok(Arc::new(Self { config: config.clone(), state: Mutex::new(state) }))
    }

    /// What adds the `Authorization` header.
    pub(super) fn layer(self: &Arc<Self>) -> Option<Arc<AuthLayer>> {
        if self.config.auth_info.token_file.is_some() {
            self.reload_after(FILE_PERIOD);
        }
        self.state.lock().layer.clone()
    }

    pub(super) fn tls(&self) -> Arc<ClientConfig> {
        Arc::clone(&self.state.lock().tls)
    }

    /// Connections made before this present a certificate that was refused.
    pub(super) fn certificate_renewed_at(&self) -> Moment {
        self.state.lock().certificate_renewed_at
    }

    /// Takes in a 401.
    pub(super) fn note_refusal(self: &Arc<Self>) {
        if self.config.auth_info.token_file.is_some() {
            self.reload_after(FILE_PAUSE);
        } else if self.config.auth_info.exec.is_some() {
            self.reload_after(PLUGIN_PAUSE);
        }
    }

    fn reload_after(self: &Arc<Self>, pause: Duration) {
        if self.state.lock().loaded_at.take_if(|at| Moment::now().since(*at) >= pause).is_none() {
            return;
        }
        // Not on the runtime's blocking pool: a plugin that hangs would hold up the process's exit.
        let this = Arc::clone(self);
        let _ = std::thread::Builder::new()
            .name("credentials".into())
            .spawn(move || this.reload())
            .inspect_err(|_| self.state.lock().loaded_at = Some(Moment::now()));
    }

    /// What cannot be loaded stays as it was: a token file may be removed once it has been read.
    fn reload(&self) {
        let renew = || {
            match layer(&self.config)? {
                Some(layer) => self.state.lock().layer = Some(layer),
                None => {
                    let tls = tls(&self.config, false)?;
                    let mut state = self.state.lock();
                    (state.layer, state.tls, state.certificate_renewed_at) = (None, tls, Moment::now());
                }
            }
            Ok::<_, kube::Error>(())
        };
        // kube panics on a plugin's token that is no header value.
        if let Ok(Err(error)) = std::panic::catch_unwind(std::panic::AssertUnwindSafe(renew)) {
            tracing::debug!(%error, "cannot reload the credentials");
        }
        self.state.lock().loaded_at = Some(Moment::now());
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
