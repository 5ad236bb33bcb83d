//! The admin routes. They only read what the rest of the replica publishes.

use std::fmt::Write;
use std::sync::Arc;

use axum::extract::{RawQuery, State};
use axum::routing::get;
use axum::{Json, Router};
use http::{StatusCode, header};

use crate::ring::board::{Board, Checks};

type Shared = State<Arc<Board>>;

pub(crate) fn routes(board: Arc<Board>) -> Router {
    let livez = async |State(board): Shared, query| verdict("livez", &board.liveness(), query);
    let readyz = async |State(board): Shared, query| verdict("readyz", &board.readiness(), query);
    let metrics =
        async |State(board): Shared| ([(header::CONTENT_TYPE, prometheus::TEXT_FORMAT)], board.metrics());
    Router::new()
        .route("/livez", get(livez))
        .route("/healthz", get(livez))
        .route("/readyz", get(readyz))
        .route("/metrics", get(metrics))
        .route("/shards", get(async |State(board): Shared| Json(board.shards())))
        .with_state(board)
}

/// Answers as the API server's own probes do. A failure always says why.
fn verdict(probe: &str, checks: &Checks, RawQuery(query): RawQuery) -> (StatusCode, String) {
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
