//! Deadlines for the testbed's own requests.

use std::fmt::Display;
use std::time::Duration;

use futures::FutureExt;
use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::Process;
use super::error::{Context, Error, Result};

/// Long enough for a machine that is busy with many other tests.
pub(super) const TIMEOUT: Duration = Duration::from_secs(120);
pub(super) const POLL: Duration = Duration::from_millis(50);

/// Runs one API call under a deadline.
pub(super) async fn call<T>(action: impl Display, call: impl Future<Output = kube::Result<T>>) -> Result<T> {
    timeout(TIMEOUT, call).await.cannot(&action)?.cannot(&action)
}

/// As [`call`], for a create or a delete that may have been done before: the refusal `reason` counts as success.
pub(super) async fn call_unless<T>(
    reason: &str,
    action: impl Display,
    request: impl Future<Output = kube::Result<T>>,
) -> Result<()> {
    let forgive = |answer: kube::Result<T>| match answer {
        Err(kube::Error::Api(status)) if status.reason == reason => Ok(()),
        other => other.map(drop),
    };
    call(action, request.map(forgive)).await
}

/// Repeats `attempt` until it succeeds, and at the deadline reports its last error. `processes` are
/// those that it waits on: if one ends, waiting longer is of no use.
pub(super) async fn retry<T, E: Display, F: Future<Output = std::result::Result<T, E>>>(
    what: impl Display,
    processes: &[&Process],
    mut attempt: impl FnMut() -> F,
) -> Result<T> {
    let (deadline, mut cause) = (Instant::now() + TIMEOUT, "no answer".to_owned());
    while Instant::now() < deadline {
        processes.iter().try_for_each(|process| process.ensure_running())?;
        match timeout_at(deadline, attempt()).await {
            Ok(Ok(value)) => return Ok(value),
            Ok(Err(error)) => cause = error.to_string(),
            Err(_deadline) => break,
        }
        sleep(POLL).await;
    }
    let problem = format!("waited {TIMEOUT:?} in vain for {what}: {cause}");
    Err(match processes {
        [only] => only.failure(&format!("runs, but the testbed {problem}")),
        _ => Error::new(problem),
    })
}

/// Repeats `check` until it answers `true`. An error counts as "not yet".
pub(super) async fn until<F: Future<Output = kube::Result<bool>>>(
    what: impl Display,
    mut check: impl FnMut() -> F,
) -> Result<()> {
    let judge = |answer: kube::Result<bool>| answer.cannot("ask")?.then_some(()).ok_or(Error::new("not yet"));
    retry(what, &[], || check().map(judge)).await
}
