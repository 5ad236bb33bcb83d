//! The testbed's fault proxy as a program, in front of the cluster in KUBECONFIG or around this Pod.
//!
//! ```text
//! fault_proxy 127.0.0.1:6443 127.0.0.1:6444 /tmp/faulty.kubeconfig &
//! curl -X POST '127.0.0.1:6444/inject/silence?verb=watch&resource=pods'
//! curl 127.0.0.1:6444/hits
//! curl -X POST 127.0.0.1:6444/reset-watches
//! curl -X POST 127.0.0.1:6444/lift
//! ```
//!
//! Whoever reaches the control address can inject faults: keep it on loopback.

use std::error::Error;
use std::fs;
use std::io::Write;
use std::net::SocketAddr;
use std::path::Path;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use axum::extract::{self, Query, State};
use axum::http::StatusCode;
use axum::routing::{get, post};
use axum::{Json, Router};
use dogwatch::testbed::{Fault, Proxy, Requests, Rule};
use parking_lot::Mutex;
use serde::Deserialize;
use tokio::signal::unix::{SignalKind, signal};

const SECOND: Duration = Duration::from_secs(1);
const FAULTS: [(&str, Fault); 20] = [
    ("forbidden", Fault::Forbidden),
    ("unauthorized", Fault::Unauthorized),
    ("gone", Fault::Gone),
    ("too-many-requests", Fault::TooManyRequests(SECOND)),
    ("internal-error", Fault::InternalError),
    ("unavailable", Fault::Unavailable),
    ("silence", Fault::Silence),
    ("silence-open", Fault::SilenceOpen),
    ("lose-upstream", Fault::LoseUpstream),
    ("partition", Fault::Partition),
    ("stall", Fault::Stall),
    ("stall-mid-body", Fault::StallMidBody),
    ("end-watch", Fault::EndWatch),
    ("drop-events", Fault::DropEvents),
    ("reset-after-forward", Fault::ResetAfterForward),
    ("not-found", Fault::NotFound),
    ("drip", Fault::Drip),
    ("endless-body", Fault::EndlessBody),
    ("latency", Fault::Latency(SECOND)),
    ("slow-request", Fault::SlowRequest(SECOND)),
];

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
struct Selector {
    /// Comma-separated.
    verb: Option<String>,
    resource: Option<String>,
    namespace: Option<String>,
    #[serde(default)]
    except_leases: bool,
    times: Option<u64>,
    percent: Option<u8>,
    /// For a fault that has a duration, in place of one second.
    millis: Option<u64>,
}

impl Selector {
    fn requests(self) -> Requests {
        let mut requests = self.verb.map_or_else(Requests::all, |verbs| Requests::verbs(verbs.split(',')));
        requests = self.resource.into_iter().fold(requests, Requests::resource);
        requests = self.namespace.into_iter().fold(requests, Requests::namespace);
        requests = self.times.into_iter().fold(requests, Requests::times);
        requests = self.percent.into_iter().fold(requests, Requests::percent);
        if self.except_leases { requests.except_leases() } else { requests }
    }
}

struct Control {
    proxy: Proxy,
    rules: Mutex<Vec<Rule>>,
}

type Shared = State<Arc<Control>>;

/// Answers with the rule's index in `/hits`.
async fn inject(
    State(control): Shared,
    extract::Path(name): extract::Path<String>,
    Query(selector): Query<Selector>,
) -> Result<Json<usize>, (StatusCode, String)> {
    let Some((_, fault)) = FAULTS.into_iter().find(|(known, _)| *known == name) else {
        let known = FAULTS.map(|(name, _)| name).join(", ");
        return Err((StatusCode::NOT_FOUND, format!("no fault is called {name:?}; there are: {known}\n")));
    };
    let fault = match (fault, selector.millis.map(Duration::from_millis)) {
        (fault, None) => fault,
        (Fault::TooManyRequests(_), Some(span)) => Fault::TooManyRequests(span),
        (Fault::Latency(_), Some(span)) => Fault::Latency(span),
        (Fault::SlowRequest(_), Some(span)) => Fault::SlowRequest(span),
        (_, Some(_)) => return Err((StatusCode::BAD_REQUEST, format!("{name} takes no millis\n"))),
    };
    let mut rules = control.rules.lock();
    rules.push(control.proxy.inject(selector.requests(), fault));
    Ok(Json(rules.len() - 1))
}

async fn hits(State(control): Shared) -> Json<Vec<u64>> {
    Json(control.rules.lock().iter().map(Rule::hits).collect())
}

pub(crate) fn control_routes(proxy: Proxy) -> Router {
    Router::new()
        .route("/inject/{fault}", post(inject))
        .route("/hits", get(hits))
        .route("/reset-watches", post(async |State(control): Shared| Json(control.proxy.reset_watches())))
        .route("/lift", post(async |State(control): Shared| control.proxy.lift_all()))
        .with_state(Arc::new(Control { proxy, rules: Mutex::default() }))
}

/// The file can hold a token, so it is private; and it appears whole, so a client can wait for it.
fn publish_kubeconfig(proxy: &Proxy, path: &Path) -> std::io::Result<()> {
    let mut draft = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(path))?;
    draft.write_all(&fs::read(proxy.kubeconfig())?)?;
    draft.persist(path)?;
    Ok(())
}

async fn run() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [listen, control, kubeconfig] = arguments.as_slice() else {
        return Err("usage: fault_proxy PROXY_ADDR CONTROL_ADDR KUBECONFIG_TO_WRITE".into());
    };
    let listen: SocketAddr = listen.parse().map_err(|error| format!("{listen}: {error}"))?;
    let control =
        tokio::net::TcpListener::bind(control).await.map_err(|error| format!("{control}: {error}"))?;
    let proxy = Proxy::builder(kube::Config::infer().await?).listen(listen).start()?;
    publish_kubeconfig(&proxy, Path::new(kubeconfig)).map_err(|error| format!("{kubeconfig}: {error}"))?;
    println!("proxy on {}, control on {}", proxy.addr(), control.local_addr()?);

    // As a container's first process, it would otherwise ignore SIGTERM.
    let mut terminated = signal(SignalKind::terminate())?;
    tokio::select! {
        served = axum::serve(control, control_routes(proxy)) => Ok(served?),
        _ = terminated.recv() => Ok(()),
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    run().await.map_or_else(
        |error| {
            eprintln!("fault_proxy: {error}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}
