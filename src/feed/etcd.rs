//! An API server that has lost etcd goes on ending watches on time, from its cache. So a window is
//! proof only on a connection that has lately carried a read which needs etcd.

use crate::client::{Connection, Context, Failure, get};
use crate::protocol::{Cause, Ending, Moment, is_etcd_read_due};

/// Reads etcd through `connection` if that is due. Feeds that share it share the read.
pub(super) async fn reach_etcd(context: &Context, connection: &Connection) -> Result<(), Ending> {
    let asked = Moment::now();
    let mut read_at = connection.read_etcd_at().lock().await;
    let (sent, timing) = (Moment::now(), context.timing());
    // Silence on any connection since then may be the first sign.
    let last = read_at.filter(|&at| at > context.transport.silence_at());
    if !is_etcd_read_due(last, connection.is_shared(), asked, timing) {
        return Ok(());
    }
    let answer = connection.call(get(&context.etcd_read_path), sent + timing.etcd_patience()).await;
    let ending = match answer {
        // A refusal says nothing of etcd, and the Lease requests will report it.
        Ok(answer) if !answer.status().is_server_error() => {
            *read_at = Some(Moment::now());
            return Ok(());
        }
        Ok(_) | Err(Failure::Deadline) => Ending::Stumbled(no_etcd()),
        Err(failure) => failure.into(),
    };
    connection.abandon();
    Err(ending)
}

pub(super) fn no_etcd() -> Cause {
    Cause::new("no read of etcd gets through its connection")
}
