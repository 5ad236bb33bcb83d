//! Waiting on conditions instead of sleeping.

use std::fmt::Debug;
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout_at};

/// The limit of a wait that asserts no deadline. It is so long that only a real failure reaches it.
pub const TIMEOUT: Duration = Duration::from_secs(90);
const POLL: Duration = Duration::from_millis(100);

/// What a test may allow for something that is promised within `bound`. Tests that run side by side
/// starve each other's API servers, whose writes then take seconds. So a bound under 10 s gets 5 s more,
/// which keeps it within the lease period. `.ci/full` runs one test at a time and sets `EXACT_BOUNDS`.
pub fn with_leeway(bound: Duration) -> Duration {
    let is_exact = bound >= Duration::from_secs(10) || !shares_the_processor();
    if is_exact { bound } else { bound + Duration::from_secs(5) }
}

pub fn shares_the_processor() -> bool {
    std::env::var_os("EXACT_BOUNDS").is_none()
}

/// What a check returns: `bool`, `Option<T>`, or best `Result<T, E>`, whose error is shown on failure.
pub trait Outcome {
    type Value;
    fn into_result(self) -> Result<Self::Value, String>;
}

impl Outcome for bool {
    type Value = ();
    fn into_result(self) -> Result<(), String> {
        self.then_some(()).ok_or_else(|| "false".to_owned())
    }
}

impl<T> Outcome for Option<T> {
    type Value = T;
    fn into_result(self) -> Result<T, String> {
        self.ok_or_else(|| "None".to_owned())
    }
}

impl<T, E: Debug> Outcome for Result<T, E> {
    type Value = T;
    fn into_result(self) -> Result<T, String> {
        self.map_err(|error| format!("{error:?}"))
    }
}

/// A check's result that shows both values when they differ.
pub fn equal<A: PartialEq<B> + Debug, B: Debug>(actual: A, expected: B) -> Result<(), String> {
    if actual == expected { Ok(()) } else { Err(format!("{actual:?}, expected {expected:?}")) }
}

/// Repeats `check` until it holds, and returns its value.
pub async fn eventually<O: Outcome>(what: &str, check: impl AsyncFnMut() -> O) -> O::Value {
    within(TIMEOUT, what, check).await
}

/// As [`eventually`], where `limit` is itself the promise under test.
pub async fn within<O: Outcome>(limit: Duration, what: &str, mut check: impl AsyncFnMut() -> O) -> O::Value {
    let deadline = Instant::now() + limit;
    let mut last = "the check never returned".to_owned();
    while let Ok(outcome) = timeout_at(deadline, check()).await {
        match outcome.into_result() {
            Ok(value) => return value,
            Err(seen) => last = seen,
        }
        if Instant::now() >= deadline {
            break;
        }
        sleep(POLL.min(deadline - Instant::now())).await;
    }
    panic!("waited {limit:?} in vain for: {what}\nlast seen: {last}");
}

/// Fails as soon as `check` does not hold, for the whole of `period`.
pub async fn throughout<O: Outcome>(period: Duration, what: &str, mut check: impl AsyncFnMut() -> O) {
    let started = Instant::now();
    loop {
        let outcome = timeout_at(Instant::now() + TIMEOUT, check()).await;
        if let Err(seen) = outcome.map_or_else(|_| Err("the check never returned".to_owned()), O::into_result)
        {
            panic!("after {:?} it no longer holds that: {what}\nseen: {seen}", started.elapsed());
        }
        if started.elapsed() >= period {
            return;
        }
        sleep(POLL).await;
    }
}
