//! The connections of a replica's feeds. Over HTTP/2 they share a few; over HTTP/1.1 each request has
//! one to itself. Unlike a [`Pool`](super::Pool), this lends a caller one particular connection, so
//! that a read and a watch are known to reach the same API server.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use bytes::Bytes;
use http::{Request, Response};
use hyper::body::Incoming;
use hyper::client::conn::{http1, http2};
use hyper_util::client::legacy::connect::Connection as _;
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;
use tower::{BoxError, ServiceExt, service_fn};

use super::{
    Failure, IDLE_TIMEOUT, Outgoing, PAGE_LIMIT, Transport, for_http1, head, read_body, root_cause, within,
};
use crate::protocol::{Moment, millis};

/// Requests at once on one HTTP/2 connection. API servers allow at least 100.
const MOST_STREAMS: usize = 64;

/// An HTTP/1.1 connection is ready at once if its last answer was read to the end. One that is not ready by
/// this time had its answer abandoned half-way, and is retired.
const READY_WITHIN: Duration = millis(100);

pub(crate) struct FeedPool {
    transport: Arc<Transport>,
    /// Oldest first, and lent in that order. After a burst of requests the newer ones then fall idle, and are closed.
    open: Mutex<Vec<Arc<Open>>>,
    /// Held while connecting to a server that may speak HTTP/2, so that many feeds make one handshake.
    connecting: tokio::sync::Mutex<()>,
    speaks_http1: AtomicBool,
}

struct Open {
    sender: Sender,
    made_at: Moment,
    returned_at: Mutex<Moment>,
    read_etcd_at: tokio::sync::Mutex<Option<Moment>>,
    /// A request on it has failed, so it is not lent again.
    is_retired: AtomicBool,
    abandoned: CancellationToken,
    _task: AbortOnDropHandle<hyper::Result<()>>,
}

enum Sender {
    Http1(tokio::sync::Mutex<http1::SendRequest<Outgoing>>),
    Http2(http2::SendRequest<Outgoing>),
}

/// A connection on loan.
pub(crate) struct Connection {
    transport: Arc<Transport>,
    open: Arc<Open>,
}

impl FeedPool {
    pub(crate) fn new(transport: Arc<Transport>) -> Self {
        let (open, connecting, speaks_http1) = Default::default();
        Self { transport, open, connecting, speaks_http1 }
    }

    /// Sends a request on any connection and reads its whole answer by `deadline`.
    pub(crate) async fn call(
        &self,
        request: Request<Bytes>,
        deadline: Moment,
    ) -> Result<Response<Bytes>, Failure> {
        self.lend(deadline).await?.call(request, deadline).await
    }

    /// When any request of this replica last met silence.
    pub(crate) fn silence_at(&self) -> Moment {
        self.transport.silence_at()
    }

    /// Lends none of the connections again that were made before `moment`. They may be dead without a sign.
    pub(crate) fn retire_older_than(&self, moment: Moment) {
        self.open.lock().retain(|open| open.made_at >= moment);
    }

    pub(crate) fn shares_connections(&self) -> bool {
        !self.speaks_http1.load(Ordering::Relaxed)
    }

    pub(crate) async fn lend(&self, deadline: Moment) -> Result<Arc<Connection>, Failure> {
        let open = async {
            if let Some(open) = self.reuse().await {
                return Ok(open);
            }
            if self.speaks_http1.load(Ordering::Relaxed) {
                return self.connect().await;
            }
            let turn = self.connecting.lock().await;
            if let Some(open) = self.reuse().await {
                return Ok(open);
            }
            let _turn = (!self.speaks_http1.load(Ordering::Relaxed)).then_some(turn);
            self.connect().await
        };
        let open = within(deadline, open)
            .await
            .flatten()
            .inspect_err(|failure| self.transport.note_silence(failure))?;
        Ok(Arc::new(Connection { transport: Arc::clone(&self.transport), open }))
    }

    async fn reuse(&self) -> Option<Arc<Open>> {
        loop {
            let open = self.pick()?;
            let is_ready = match &open.sender {
                Sender::Http2(sender) => !sender.is_closed(),
                Sender::Http1(sender) => {
                    let ready =
                        within(Moment::now() + READY_WITHIN, async { sender.lock().await.ready().await });
                    matches!(ready.await, Ok(Ok(())))
                }
            };
            if is_ready {
                return Some(open);
            }
            open.is_retired.store(true, Ordering::Relaxed);
        }
    }

    fn pick(&self) -> Option<Arc<Open>> {
        // A partition kills idle connections without a sign. When a request on another connection has
        // timed out, those that lay idle at that time are taken for dead too.
        let idle_since = (Moment::now() - IDLE_TIMEOUT).max(self.transport.silence_at());
        let certified_at = self.transport.credentials.certificate_renewed_at();
        let loans = |open: &Arc<Open>| Arc::strong_count(open) - 1;
        let mut all = self.open.lock();
        all.retain(|open| {
            !open.is_retired.load(Ordering::Relaxed)
                && open.made_at > certified_at
                && (loans(open) > 0 || *open.returned_at.lock() > idle_since)
        });
        all.iter().find(|open| loans(open) < if open.is_shared() { MOST_STREAMS } else { 1 }).cloned()
    }

    async fn connect(&self) -> Result<Arc<Open>, Failure> {
        let cannot = |error: BoxError| Failure::Connect(root_cause(&*error));
        let Transport { feed_connector, server, .. } = &*self.transport;
        let made_at = Moment::now();
        let stream = feed_connector.clone().oneshot(server.clone()).await.map_err(cannot)?;
        let is_http2 = stream.connected().is_negotiated_h2();
        self.speaks_http1.store(!is_http2, Ordering::Relaxed);
        let (sender, task) = if is_http2 {
            let (sender, task) = head::http2().handshake(stream).await.map_err(|it| cannot(it.into()))?;
            (Sender::Http2(sender), tokio::spawn(task))
        } else {
            let (sender, task) = head::http1().handshake(stream).await.map_err(|it| cannot(it.into()))?;
            (Sender::Http1(sender.into()), tokio::spawn(task))
        };
        let open = Arc::new(Open {
            sender,
            made_at,
            returned_at: Mutex::new(made_at),
            read_etcd_at: Default::default(),
            is_retired: AtomicBool::new(false),
            abandoned: CancellationToken::new(),
            _task: AbortOnDropHandle::new(task),
        });
        self.open.lock().push(Arc::clone(&open));
        Ok(open)
    }
}

impl Open {
    fn is_shared(&self) -> bool {
        matches!(self.sender, Sender::Http2(_))
    }

    async fn send(&self, request: Request<Outgoing>) -> hyper::Result<Response<Incoming>> {
        match &self.sender {
            Sender::Http2(sender) => sender.clone().send_request(request).await,
            Sender::Http1(sender) => {
                let mut sender = sender.lock().await;
                sender.ready().await?;
                sender.send_request(for_http1(request)).await
            }
        }
    }
}

impl Connection {
    /// Whether it carries several requests at once.
    pub(crate) fn is_shared(&self) -> bool {
        self.open.is_shared()
    }

    /// When the last read was answered that showed its API server to be in touch with etcd.
    pub(crate) fn read_etcd_at(&self) -> &tokio::sync::Mutex<Option<Moment>> {
        &self.open.read_etcd_at
    }

    /// Sends a request and waits for the head of its answer.
    pub(crate) async fn open(
        &self,
        request: Request<Bytes>,
        deadline: Moment,
    ) -> Result<Response<Incoming>, Failure> {
        let open = Arc::clone(&self.open);
        let service = service_fn(move |request| {
            let open = Arc::clone(&open);
            async move { open.send(request).await }
        });
        self.transport
            .send(service, request, deadline)
            .await
            .inspect_err(|failure| self.note_failure(failure))
    }

    /// Sends a request and reads its whole answer, of at most [`PAGE_LIMIT`] bytes, by `deadline`.
    pub(crate) async fn call(
        &self,
        request: Request<Bytes>,
        deadline: Moment,
    ) -> Result<Response<Bytes>, Failure> {
        let (head, body) = self.open(request, deadline).await?.into_parts();
        let body = read_body(body, PAGE_LIMIT, deadline).await;
        body.map(|body| Response::from_parts(head, body)).inspect_err(|failure| self.note_failure(failure))
    }

    /// After a failure, later requests use another connection. Those under way go on, because over HTTP/2
    /// one request can fail while the connection is sound.
    pub(crate) fn note_failure(&self, failure: &Failure) {
        if !self.open.is_retired.swap(true, Ordering::Relaxed) {
            self.transport.note_silence(failure);
        }
    }

    /// The whole connection is of no use, as when its API server has lost etcd. Every feed that has it on
    /// loan learns that from [`abandoned`](Self::abandoned).
    pub(crate) fn abandon(&self) {
        self.note_failure(&Failure::Deadline);
        self.open.abandoned.cancel();
    }

    pub(crate) async fn abandoned(&self) {
        self.open.abandoned.cancelled().await;
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        *self.open.returned_at.lock() = Moment::now();
    }
}
