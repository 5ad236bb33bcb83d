//! The admin routes. They only read what the rest of the replica publishes.

use std::fmt::Write;
use std::sync::Arc;

use axum::extract::{RawQuery, State};
use axum::routing::get;
use axum::{Json, Router};
use http::{StatusCode, header};

use super::status::{Probes, Status};

type Shared = State<Arc<Status>>;

pub(crate) fn routes(status: Arc<Status>) -> Router {
    let livez = async |State(status): Shared, query| verdict("livez", &status.liveness(), query);
    let readyz = async |State(status): Shared, query| verdict("readyz", &status.readiness(), query);
    let metrics =
        async |State(status): Shared| ([(header::CONTENT_TYPE, prometheus::TEXT_FORMAT)], status.metrics());
    Router::new()
        .route("/livez", get(livez))
        .route("/healthz", get(livez))
        .route("/readyz", get(readyz))
        .route("/metrics", get(metrics))
        .route("/shards", get(async |State(status): Shared| Json(status.shards())))
        .with_state(status)
}

/// Answers as the API server's own probes do. A failure always says why.
fn verdict(probe: &str, checks: &Probes, RawQuery(query): RawQuery) -> (StatusCode, String) {
    let passes = checks.iter().all(|(_, problem)| problem.is_none());
    let is_verbose =
        form_urlencoded::parse(query.unwrap_or_default().as_bytes()).any(|(key, _)| key == "verbose");
    if passes && !is_verbose {
        return (StatusCode::OK, "ok\n".into());
    }
    let mut text = String::new();
    for (name, problem) in checks {
        let _ = match problem {
            None => writeln!(text, "[+]{name} ok"),
            Some(problem) => writeln!(text, "[-]{name} failed: {problem}"),
        };
    }
    let (status, word) =
        if passes { (StatusCode::OK, "passed") } else { (StatusCode::SERVICE_UNAVAILABLE, "failed") };
    (status, format!("{text}{probe} check {word}\n"))
}
