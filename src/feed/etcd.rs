//! An API server that has lost etcd goes on ending watches on time, from its cache. So a window is
//! proof only on a connection that has lately carried a read which needs etcd.

use std::sync::Arc;

use super::upstream::Upstream;
use crate::client::{Connection, Failure, get};
use crate::protocol::{Cause, Ending, Moment, is_etcd_read_due};

/// Reads etcd through `connection` if that is due, and abandons the connection if the read fails.
/// Feeds that share the connection share the read.
pub(super) async fn reach_etcd(upstream: Arc<Upstream>, connection: Arc<Connection>) -> Result<(), Ending> {
    let asked = Moment::now();
    let mut read_at = connection.read_etcd_at().lock().await;
    let (sent, timing) = (Moment::now(), upstream.ring.timing());
    // If any request has met silence since the last read, etcd may have been lost, so that read is void.
    let last = read_at.filter(|&at| at > upstream.pool.silence_at());
    if !is_etcd_read_due(last, connection.is_shared(), asked, timing) {
        return Ok(());
    }
    let answer = connection.call(get(&upstream.etcd_read_path), sent + timing.etcd_timeout()).await;
    let ending = match answer {
        // A 403 or a 429 is no sign that etcd is lost. The Lease requests meet it too, and report it.
        Ok(answer) if !answer.status().is_server_error() => {
            *read_at = Some(Moment::now());
            return Ok(());
        }
        Ok(_) | Err(Failure::Deadline) => no_etcd(),
        Err(failure) => failure.into(),
    };
    connection.abandon();
    Err(ending)
}

/// Waits for `work`, unless a read of etcd on `connection` fails first, which may be another feed's.
pub(super) async fn unless_abandoned<T>(
    connection: &Connection,
    work: impl Future<Output = T>,
) -> Result<T, Ending> {
    tokio::select! {
        biased;
        done = work => Ok(done),
        () = connection.abandoned() => Err(no_etcd()),
    }
}

fn no_etcd() -> Ending {
    Ending::Transient(Cause::new("no read of etcd gets through its connection"))
}
