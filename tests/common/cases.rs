//! Several cases on one control plane.

use std::panic::AssertUnwindSafe;

use futures::FutureExt;
use futures::future::LocalBoxFuture;

/// Runs the cases side by side, each to its end, and fails with the names of those that panicked.
pub async fn side_by_side<const N: usize>(cases: [(&str, LocalBoxFuture<'_, ()>); N]) {
    let runs =
        cases.map(async |(name, case)| AssertUnwindSafe(case).catch_unwind().await.err().map(|_| name));
    let failed: Vec<_> = futures::future::join_all(runs).await.into_iter().flatten().collect();
    assert!(failed.is_empty(), "these cases failed: {failed:?}");
}
