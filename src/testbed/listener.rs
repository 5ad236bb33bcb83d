//! Servers inside the test's process.

use std::net::SocketAddr;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use tokio::net::{TcpListener, TcpStream};
use tokio::task::{LocalSet, spawn_local};
use tokio_util::sync::CancellationToken;

use super::error::{Context, Error, Result};

/// A socket that is served on a thread of its own. On the test's runtime, a test that blocks or
/// computes would be a partition that no one asked for. Dropping it closes every connection.
#[derive(Debug)]
pub(super) struct Listener {
    pub(super) addr: SocketAddr,
    stop: CancellationToken,
    thread: Option<JoinHandle<()>>,
}

impl Listener {
    pub(super) fn start<F: Future + 'static>(
        name: &str,
        socket: std::net::TcpListener,
        serve: impl Fn(TcpStream) -> F + Send + 'static,
    ) -> Result<Self> {
        let action = format!("start the thread {name}");
        let addr = socket.set_nonblocking(true).and_then(|()| socket.local_addr()).cannot(&action)?;
        let stop = CancellationToken::new();
        let stopped = stop.clone();
        let (report_failure, failure) = std::sync::mpsc::sync_channel(1);
        let run = move || {
            let started =
                tokio::runtime::Builder::new_current_thread().enable_all().build().and_then(|runtime| {
                    let socket = runtime.block_on(async { TcpListener::from_std(socket) })?;
                    Ok((runtime, socket))
                });
            match started {
                Ok((runtime, socket)) => {
                    drop(report_failure);
                    LocalSet::new().block_on(&runtime, stopped.run_until_cancelled(accept(socket, serve)));
                }
                Err(error) => drop(report_failure.send(error)),
            }
        };
        let thread = thread::Builder::new().name(name.to_owned()).spawn(run).cannot(&action)?;
        match failure.recv() {
            Ok(error) => Err(Error::new(format!("cannot {action}: {error}"))),
            Err(_none) => Ok(Self { addr, stop, thread: Some(thread) }),
        }
    }
}

pub(super) fn bind(addr: SocketAddr) -> Result<std::net::TcpListener> {
    std::net::TcpListener::bind(addr).cannot(format!("listen on {addr}"))
}

async fn accept<F: Future + 'static>(socket: TcpListener, serve: impl Fn(TcpStream) -> F) {
    loop {
        match socket.accept().await.and_then(|(stream, _)| stream.set_nodelay(true).map(|()| stream)) {
            Ok(stream) => drop(spawn_local(serve(stream))),
            Err(error) => {
                tracing::warn!(%error, "the testbed cannot accept a connection");
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
        }
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.stop.cancel();
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
    }
}
