//! One short watch on the wire, and what the API server's answers mean for its proof.

use std::sync::Arc;

use bytes::Bytes;
use http::{Request, Response};
use http_body::Frame;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use tokio_util::task::AbortOnDropHandle;

use super::etcd::{reach_etcd, unless_abandoned};
use super::upstream::Upstream;
use super::wire::{Event, Garbled, Split, meaning};
use crate::client::{Connection, Failure, read_body, retry_after, within};
use crate::protocol::{Attempt, Cause, Ending, LONGEST_REQUEST, Moment, SECOND_LOOK, SILENCE, Timing};

pub(crate) const SILENT: &str = "silent past its deadline";

const LONGEST_REFUSAL: usize = 64 << 10;

/// A watch whose head has come.
pub(super) struct ShortWatch {
    pub(super) answer: Response<Incoming>,
    answered: Moment,
    attempt: Attempt,
    upstream: Arc<Upstream>,
    connection: Arc<Connection>,
    /// The read of etcd that goes beside it on a shared connection.
    etcd: Option<AbortOnDropHandle<Result<(), Ending>>>,
}

impl ShortWatch {
    /// Sends the watch, and waits for the head of its answer. `on_answer` learns when it was sent.
    ///
    /// A busy server may keep every watch queued for longer than we wait, and then none would ever get
    /// through. So one watch at a time, the one that gets `late_answer`, stays in the queue after it has
    /// been given up. Its answer tells how long the next one must wait.
    pub(super) async fn open(
        upstream: Arc<Upstream>,
        attempt: Attempt,
        request: Request<Bytes>,
        late_answer: Arc<tokio::sync::Mutex<()>>,
        on_answer: impl FnOnce(Moment) + Send + 'static,
    ) -> Result<Self, Ending> {
        let connection =
            upstream.pool.lend(attempt.unanswered_at(attempt.opened, upstream.ring.timing())).await?;
        let etcd = reach_etcd(Arc::clone(&upstream), Arc::clone(&connection));
        let etcd = if connection.is_shared() {
            Some(AbortOnDropHandle::new(tokio::spawn(etcd)))
        } else {
            etcd.await?;
            None
        };

        let (sent, lent) = (Moment::now(), Arc::clone(&connection));
        let deadline = attempt.unanswered_at(sent, upstream.ring.timing());
        let mut answer = Box::pin(async move {
            let answer = lent.open(request, deadline.max(sent + LONGEST_REQUEST)).await?;
            on_answer(sent);
            Ok::<_, Failure>(answer)
        });
        let in_time = unless_abandoned(&connection, within(deadline, &mut answer)).await?;
        if let Err(failure) = &in_time {
            connection.note_failure(failure);
            if let Ok(turn) = late_answer.try_lock_owned() {
                tokio::spawn(async move { drop((answer.await, turn)) });
            }
        }
        Ok(Self { answer: in_time??, answered: Moment::now(), attempt, upstream, connection, etcd })
    }

    /// Reads the watch to its end. It has ended well only if its server has also reached etcd.
    pub(super) async fn read(
        self,
        mut events: impl Split,
        mut on_event: impl FnMut(Event<'_>) -> Result<(), Ending>,
    ) -> Result<(), Ending> {
        let Self { answer, answered, attempt, upstream, connection, etcd } = self;
        let (mut body, mut last_event) = (answer.into_body(), answered);
        loop {
            let look_at = attempt
                .silent_at(answered, last_event, upstream.ring.timing())
                .max(Moment::now() + SECOND_LOOK);
            let frame = match unless_abandoned(&connection, within(look_at, body.frame())).await? {
                Ok(None) if events.is_mid_event() => return Err(Garbled.into()),
                Ok(None) => break,
                Ok(Some(frame)) => Some(frame.map_err(Failure::from_error)?),
                Err(_) => None,
            };
            if let Some(chunk) = frame.as_ref().and_then(Frame::data_ref) {
                events.push(chunk, |event| {
                    last_event = Moment::now();
                    on_event(event)
                })?;
            }
            // After a pause of this process, the watch's end may be queued behind bytes that have just been
            // read, so bytes earn a second more. No more than that, or a drip of newlines would keep it open.
            let (now, timing) = (Moment::now(), upstream.ring.timing());
            let silent_at = attempt.silent_at(answered, last_event, timing);
            let limit = if frame.is_some() { silent_at + SILENCE } else { silent_at };
            if now >= limit && !attempt.may_be_merely_late(silent_at, now, timing) {
                connection.note_failure(&Failure::Deadline);
                return Err(Failure::Deadline.into());
            }
        }
        let Some(etcd) = etcd else { return Ok(()) };
        unless_abandoned(&connection, etcd).await?.unwrap_or(Err(Ending::Interrupted))
    }
}

/// An HTTP error with its body, which is left empty if it is long or slow to come.
pub(crate) async fn read_refusal(answer: Response<Incoming>, timing: Timing) -> Response<Bytes> {
    let (head, body) = answer.into_parts();
    let text = read_body(body, LONGEST_REFUSAL, Moment::now() + timing.silence()).await;
    Response::from_parts(head, text.unwrap_or_default())
}

/// What an HTTP error means for a chain.
pub(crate) fn refusal(answer: &Response<Bytes>) -> Ending {
    meaning(answer.status(), retry_after(answer.headers()), answer.body())
}

impl From<Failure> for Ending {
    fn from(failure: Failure) -> Self {
        match failure {
            Failure::Deadline => Self::Failed(Cause::new(SILENT)),
            other => Self::Transient(Cause::new(other.to_string())),
        }
    }
}
