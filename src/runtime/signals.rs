//! The signals that end a replica.

use crate::Error;

/// Completes on SIGTERM or Ctrl-C.
#[cfg(unix)]
pub(crate) fn termination() -> Result<impl Future<Output = ()>, Error> {
    use tokio::signal::unix::SignalKind;

    let (mut terminate, mut interrupt) = (catch(SignalKind::terminate())?, catch(SignalKind::interrupt())?);
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    })
}

#[cfg(not(unix))]
pub(crate) fn termination() -> Result<impl Future<Output = ()>, Error> {
    Ok(async { _ = tokio::signal::ctrl_c().await })
}

#[cfg(unix)]
pub(crate) fn catch(kind: tokio::signal::unix::SignalKind) -> Result<tokio::signal::unix::Signal, Error> {
    tokio::signal::unix::signal(kind)
        .map_err(|error| Error::Process(format!("cannot catch signals: {error}")))
}
