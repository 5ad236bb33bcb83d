//! Scripted stand-ins for notebook servers, behind one address as behind a gateway.

use std::collections::HashMap;
use std::sync::Arc;

use axum::Router;
use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::http::header::LOCATION;
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use k8s_openapi::jiff::Timestamp;
use kube::api::{Api, DynamicObject, Patch, PatchParams};
use parking_lot::Mutex;
use serde_json::json;

use crate::common::eventually;
use crate::team::HOUR;

#[derive(Clone)]
pub enum Answer {
    Body(String),
    Status(u16),
    /// To an idle server, so that following it would get the notebook stopped.
    Redirect,
    /// To this location.
    RedirectTo(&'static str),
    /// A kernel that is used between any two probes, by a clock that is ten hours behind.
    Behind,
    Hang,
    /// No kernels, but the Notebook is edited first.
    AfterTouching(Box<Api<DynamicObject>>),
}

impl Answer {
    pub fn no_kernels() -> Self {
        Self::Body("[]".into())
    }

    pub fn kernel(state: &str, last_activity: &str) -> Self {
        Self::Body(json!([{"id": "1", "execution_state": state, "last_activity": last_activity}]).to_string())
    }
}

#[derive(Default)]
struct Script {
    /// By notebook and endpoint. Anything else gets 403, as from Istio.
    answers: HashMap<(String, String), Answer>,
    probes: HashMap<String, usize>,
}

#[derive(Clone)]
pub struct Servers {
    pub url: String,
    script: Arc<Mutex<Script>>,
}

impl Servers {
    pub async fn start() -> Self {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let servers =
            Self { url: format!("http://{}", listener.local_addr().unwrap()), script: Arc::default() };
        let routes = Router::new()
            .route("/notebook/{namespace}/{name}/api/{endpoint}", get(serve))
            .route("/notebook/{namespace}/{name}/api/kernels/", get(async || "[]"))
            .route("/notebook/{namespace}/{name}/login", get(async || "[]"))
            .route("/elsewhere", get(async || "[]"))
            .with_state(servers.clone());
        tokio::spawn(axum::serve(listener, routes).into_future());
        servers
    }

    pub fn answer(&self, name: &str, endpoint: &str, answer: Answer) {
        self.script.lock().answers.insert((name.into(), endpoint.into()), answer);
    }

    pub fn kernels(&self, name: &str, answer: Answer) {
        self.answer(name, "kernels", answer);
    }

    pub fn probes(&self, name: &str) -> usize {
        self.script.lock().probes.get(name).copied().unwrap_or(0)
    }

    /// Waits until the notebook has been probed `count` more times. A stopped one never is.
    pub async fn checked(&self, name: &str, count: usize) {
        let target = self.probes(name) + count;
        eventually(&format!("{name} is still being probed"), async || self.probes(name) >= target).await;
    }
}

async fn serve(
    State(servers): State<Servers>,
    Path((_, name, endpoint)): Path<(String, String, String)>,
) -> Response {
    let answer = {
        let mut script = servers.script.lock();
        *script.probes.entry(name.clone()).or_default() += usize::from(endpoint == "kernels");
        script.answers.get(&(name.clone(), endpoint)).cloned()
    };
    match answer.unwrap_or(Answer::Status(403)) {
        Answer::Body(body) => body.into_response(),
        Answer::Status(code) => (StatusCode::from_u16(code).unwrap(), "[]").into_response(),
        Answer::Redirect => (StatusCode::FOUND, [(LOCATION, "/elsewhere")]).into_response(),
        Answer::RedirectTo(location) => (StatusCode::FOUND, [(LOCATION, location)]).into_response(),
        Answer::Behind => {
            let last_activity = Timestamp::now() - 10 * HOUR;
            json!([{"execution_state": "idle", "last_activity": last_activity}]).to_string().into_response()
        }
        Answer::AfterTouching(api) => {
            let touch =
                Patch::Merge(json!({"metadata": {"labels": {"touched": fastrand::u64(..).to_string()}}}));
            api.patch(&name, &PatchParams::default(), &touch).await.unwrap();
            "[]".into_response()
        }
        Answer::Hang => std::future::pending().await,
    }
}
