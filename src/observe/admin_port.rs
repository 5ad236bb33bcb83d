//! Serves the admin routes, within limits that keep their clients from starving the replica.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::time::Duration;

use axum::Router;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};
use tower::ServiceExt;

use crate::Error;

/// Beyond this many, the oldest is closed.
const MOST_CONNECTIONS: usize = 128;
const LARGEST_HEAD: usize = 32 << 10;
const HEAD_DEADLINE: Duration = Duration::from_secs(5);
const CONNECTION_DEADLINE: Duration = Duration::from_secs(30);

/// Returns the address that it got.
pub(crate) fn listen(addr: SocketAddr) -> Result<(SocketAddr, TcpListener), Error> {
    let listen = || {
        let listener = std::net::TcpListener::bind(addr)?;
        listener.set_nonblocking(true)?;
        Ok((listener.local_addr()?, TcpListener::from_std(listener)?))
    };
    listen().map_err(|cause| Error::Listen { addr, cause })
}

pub(crate) async fn serve(listener: TcpListener, routes: Router) {
    let mut open = VecDeque::<JoinHandle<()>>::new();
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            // Most likely the process has no file to spare, and trying again at once would spin.
            sleep(Duration::from_millis(100)).await;
            continue;
        };
        open.retain(|task| !task.is_finished());
        // The oldest makes room. Refusing the newest would fail the kubelet's probes.
        let is_full = open.len() >= MOST_CONNECTIONS;
        if let Some(oldest) = open.pop_front_if(|_| is_full) {
            oldest.abort();
            let _ = oldest.await;
        }
        open.push_back(tokio::spawn(answer(stream, routes.clone())));
    }
}

/// One request a connection, so that the oldest connection is also the one that has stalled longest.
async fn answer(stream: TcpStream, routes: Router) {
    let connection = http1::Builder::new()
        .keep_alive(false)
        .max_buf_size(LARGEST_HEAD)
        .timer(TokioTimer::new())
        .header_read_timeout(HEAD_DEADLINE)
        .serve_connection(TokioIo::new(stream), service_fn(move |request| routes.clone().oneshot(request)));
    // A client's failure is not the replica's, and logging it would let any client flood the log.
    let _ = timeout(CONNECTION_DEADLINE, connection).await;
}
