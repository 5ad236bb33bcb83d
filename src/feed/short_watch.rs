//! One short watch on the wire, and what the API server's answers mean for its proof.

use std::sync::Arc;

use bytes::Bytes;
use http::{HeaderMap, Request, Response, StatusCode};
use http_body::Frame;
use http_body_util::{BodyExt, Limited};
use hyper::body::Incoming;
use kube::core::Status;
use memchr::memmem;

use super::etcd::{no_etcd, reach_etcd};
use super::wire::{Garbled, Splitter};
use crate::client::{Connection, Context, Failure, explain, retry_after, within};
use crate::protocol::{Attempt, Cause, Ending, LONGEST_REQUEST, Moment, SECOND_LOOK, SILENCE, secs};

const LONGEST_REFUSAL: usize = 64 << 10;

/// Cuts a watch's stream into events, however it arrives in chunks.
pub(crate) trait Split {
    fn push(&mut self, chunk: &[u8], on_event: impl FnMut(&[u8]) -> Result<(), Ending>)
    -> Result<(), Ending>;

    fn is_mid_event(&self) -> bool;
}

impl Split for Splitter {
    fn push(
        &mut self,
        chunk: &[u8],
        on_event: impl FnMut(&[u8]) -> Result<(), Ending>,
    ) -> Result<(), Ending> {
        Self::push(self, chunk, on_event)
    }

    fn is_mid_event(&self) -> bool {
        self.is_mid_line()
    }
}

pub(crate) struct ShortWatch<'a> {
    context: &'a Context,
    connection: Arc<Connection>,
    attempt: Attempt,
}

impl<'a> ShortWatch<'a> {
    pub(crate) async fn connect(context: &'a Context, attempt: Attempt) -> Result<Self, Failure> {
        let deadline = attempt.unanswered_at(attempt.opened, context.timing());
        Ok(Self { context, connection: context.feed_pool.lend(deadline).await?, attempt })
    }

    /// Runs `window`, which opens and reads the watch, and shows that its server is in touch with etcd.
    pub(crate) async fn prove(&self, window: impl Future<Output = Result<(), Ending>>) -> Result<(), Ending> {
        let etcd = reach_etcd(self.context, &self.connection);
        if !self.connection.is_shared() {
            etcd.await?;
            return window.await;
        }
        tokio::select! {
            biased;
            both = async { tokio::try_join!(window, etcd) } => both.map(drop),
            () = self.connection.abandoned() => Err(Ending::Stumbled(no_etcd())),
        }
    }

    /// Waits for the head of the watch. If that is given up, `on_answer` still learns when it was sent,
    /// for one watch at a time: a server that queues watches for longer would otherwise never get one through.
    pub(crate) async fn open(
        &self,
        request: Request<Bytes>,
        late_answer: &Arc<tokio::sync::Mutex<()>>,
        on_answer: impl FnOnce(Moment) + Send + 'static,
    ) -> Result<Response<Incoming>, Failure> {
        let (sent, lent) = (Moment::now(), Arc::clone(&self.connection));
        let deadline = self.attempt.unanswered_at(sent, self.context.timing());
        let mut answer = Box::pin(async move {
            let answer = lent.open(request, deadline.max(sent + LONGEST_REQUEST)).await?;
            on_answer(sent);
            Ok(answer)
        });
        let in_time = within(deadline, &mut answer).await;
        if let Err(failure) = &in_time {
            self.connection.note_failure(failure);
            if let Ok(turn) = Arc::clone(late_answer).try_lock_owned() {
                tokio::spawn(async move { drop((answer.await, turn)) });
            }
        }
        in_time.flatten()
    }

    /// Reads the watch, whose head came at `answered`, to its end.
    pub(crate) async fn read(
        &self,
        mut body: Incoming,
        answered: Moment,
        mut splitter: impl Split,
        mut on_event: impl FnMut(&[u8]) -> Result<(), Ending>,
    ) -> Result<(), Ending> {
        let Self { context, connection, attempt } = self;
        let mut last_event = answered;
        loop {
            let look_at =
                attempt.silent_at(answered, last_event, context.timing()).max(Moment::now() + SECOND_LOOK);
            let frame = match within(look_at, body.frame()).await {
                Ok(None) => return if splitter.is_mid_event() { Err(Garbled.into()) } else { Ok(()) },
                Ok(Some(frame)) => Some(frame.map_err(Failure::from_error)?),
                Err(_) => None,
            };
            if let Some(chunk) = frame.as_ref().and_then(Frame::data_ref) {
                splitter.push(chunk, |event| {
                    last_event = Moment::now();
                    on_event(event)
                })?;
            }
            // Bytes that were waiting to be read may have the end behind them, but bytes alone must
            // not keep a watch open.
            let (now, timing) = (Moment::now(), context.timing());
            let silent_at = attempt.silent_at(answered, last_event, timing);
            let limit = if frame.is_some() { silent_at + SILENCE } else { silent_at };
            if now >= limit && !attempt.may_be_merely_late(silent_at, now, timing) {
                connection.note_failure(&Failure::Deadline);
                return Err(Failure::Deadline.into());
            }
        }
    }
}

/// An HTTP error with its body, which is left empty if it is long or slow to come.
pub(crate) async fn read_refusal(context: &Context, answer: Response<Incoming>) -> Response<Bytes> {
    let (head, body) = answer.into_parts();
    let text = Limited::new(body, LONGEST_REFUSAL).collect();
    let text = within(Moment::now() + context.timing().silence(), text).await.ok().and_then(Result::ok);
    Response::from_parts(head, text.unwrap_or_default().to_bytes())
}

/// What an HTTP error means.
pub(crate) fn refusal(status: StatusCode, headers: &HeaderMap, body: &[u8]) -> Ending {
    match status {
        StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => {
            Ending::Failed(Cause::refusal(status.to_string()))
        }
        // After a 404 it is for a LIST to find out whether the kind is still there.
        StatusCode::GONE | StatusCode::NOT_FOUND => Ending::Gone,
        // A kind whose storage cannot start, for want of its conversion webhook say, answers 429 too.
        StatusCode::TOO_MANY_REQUESTS if memmem::find(body, b"initializing").is_none() => {
            Ending::Throttled(retry_after(headers).unwrap_or(secs(1)))
        }
        _ => Ending::Stumbled(Cause::new(explain(status, body))),
    }
}

/// What an `ERROR` event means.
pub(crate) fn in_stream(object: &str) -> Ending {
    let Ok(status) = serde_json::from_str::<Status>(object) else { return Garbled.into() };
    // The server is behind our cursor: etcd was restored, and waiting would lose events.
    if status.message.contains("Too large resource version") {
        return Ending::Gone;
    }
    let code = StatusCode::from_u16(status.code).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
    refusal(code, &HeaderMap::new(), object.as_bytes())
}

impl From<Failure> for Ending {
    fn from(failure: Failure) -> Self {
        match failure {
            Failure::Deadline => Self::Failed(Cause::new("silent past its deadline")),
            other => Self::Stumbled(Cause::new(other.to_string())),
        }
    }
}

impl From<Garbled> for Ending {
    fn from(garbled: Garbled) -> Self {
        Self::Stumbled(Cause::new(garbled.to_string()))
    }
}
