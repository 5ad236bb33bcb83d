//! Short watches of one collection, each from where the last ended, and the proof that they give.

use std::sync::Arc;

use http::{HeaderMap, HeaderValue, StatusCode, header};
use tokio::sync::watch;

use super::encoding::{Encoding, Events, PROTOBUF};
use super::refusal::Refusal;
use super::shared::Shared;
use super::watched::Watched;
use super::watchers::SharedProgress;
use crate::client::Context;
use crate::feed::short_watch::{ShortWatch, read_refusal};
use crate::feed::wire::{EventType, Garbled, Meta};
use crate::protocol::{Attempt, Ending, Moment, Proof};

/// Where a chain's events go.
pub(super) trait Reader: Send {
    /// The API server has accepted a watch. Returns false if its events will not do in that encoding.
    fn begin(&mut self, _: Encoding) -> bool {
        true
    }

    /// Returns false if it has no room. The event then comes again in the next window.
    fn take(&mut self, _event_type: EventType, _meta: &Meta<'_>, _event: &[u8]) -> bool {
        true
    }
}

pub(super) struct Chain {
    context: Arc<Context>,
    pub(super) watched: Watched,
    pub(super) headers: HeaderMap,
    progress: SharedProgress,
    rechecks: watch::Receiver<Moment>,
    late_answer: Arc<tokio::sync::Mutex<()>>,
    pub(super) cursor: String,
    /// When the next attempt is due, and whether a recheck may bring that forward.
    due: (Moment, bool),
}

/// How one window went.
pub(super) enum Window {
    Proven,
    /// With an HTTP error.
    Refused(Refusal),
    /// The cursor is too old.
    Gone,
    Unproven,
}

/// Asks for `encoding` or else JSON, and perhaps only for the metadata: `as_type` is then the type to have.
pub(super) fn accepting(mut headers: HeaderMap, encoding: Encoding, as_type: Option<&str>) -> HeaderMap {
    let form = as_type.map(|it| format!(";as={it};g=meta.k8s.io;v=v1")).unwrap_or_default();
    let first = if encoding == Encoding::Protobuf { format!("{PROTOBUF}{form},") } else { String::new() };
    let last = if form.is_empty() { "" } else { ",application/json" };
    let wish = HeaderValue::try_from(format!("{first}application/json{form}{last}"));
    headers.insert(header::ACCEPT, wish.unwrap_or(HeaderValue::from_static("application/json")));
    headers.remove(header::ACCEPT_ENCODING);
    headers
}

impl Chain {
    pub(super) fn new(
        shared: &Shared,
        watched: Watched,
        headers: HeaderMap,
        progress: SharedProgress,
    ) -> Self {
        let (context, rechecks) = (Arc::clone(shared.context()), shared.recheck_since.subscribe());
        let (late_answer, cursor, due) = Default::default();
        Self { context, watched, headers, progress, rechecks, late_answer, cursor, due }
    }

    /// Waits out the pause that the last setback calls for.
    pub(super) async fn pause(&mut self) {
        let (due, may_hurry) = self.due;
        if Moment::now() < due {
            tokio::select! {
                () = due.reached() => {}
                _ = self.rechecks.changed(), if may_hurry => {}
            }
        }
    }

    /// Takes in that a LIST which was to give the cursor has failed.
    pub(super) fn note_failed_list(&mut self, refusal: &Refusal) {
        let attempt =
            self.progress.lock().proof.open(Moment::default(), Moment::now(), self.context.timing());
        let ending = match refusal.ending.clone() {
            Ending::Failed(cause) => Ending::Failed(cause.while_listing()),
            Ending::Stumbled(cause) => Ending::Stumbled(cause.while_listing()),
            other => other,
        };
        self.conclude(attempt, ending);
    }

    /// Takes in that the server does not know the kind. Then no replica has anything to watch.
    pub(super) fn note_absence(&mut self) {
        let (mut progress, timing) = (self.progress.lock(), self.context.timing());
        progress.proof = Proof::new(timing, Moment::now());
        progress.rest();
        self.due = (Moment::now() + timing.silence(), false);
    }

    pub(super) async fn window(&mut self, reader: &mut impl Reader) -> Window {
        let (now, timing) = (Moment::now(), self.context.timing());
        let attempt = {
            let mut progress = self.progress.lock();
            progress.resume(timing, now);
            progress.proof.open(*self.rechecks.borrow_and_update(), now, timing)
        };
        let (mut rechecks, progress, context) =
            (self.rechecks.clone(), Arc::clone(&self.progress), Arc::clone(&self.context));
        let interruption = async {
            while rechecks.changed().await.is_ok() {
                let since = *rechecks.borrow_and_update();
                let at = progress.lock().proof.interrupt_at(attempt, since, Moment::now(), context.timing());
                if let Some(at) = at {
                    return at.reached().await;
                }
            }
            std::future::pending().await
        };
        let mut refusal = None;
        let watching = async {
            let watch = ShortWatch::connect(&context, attempt).await?;
            watch.prove(self.read(&watch, attempt, reader, &mut refusal)).await
        };
        let ending = tokio::select! {
            watched = watching => watched.err().unwrap_or(Ending::Closed),
            () = interruption => Ending::Interrupted,
        };
        let outcome = match (refusal, &ending) {
            (Some(refusal), _) if refusal.code() != StatusCode::GONE => Window::Refused(refusal),
            (_, Ending::Gone) => Window::Gone,
            (_, Ending::Closed) if attempt.has_run_its_course(Moment::now()) => Window::Proven,
            _ => Window::Unproven,
        };
        match &outcome {
            Window::Refused(refusal) if refusal.code() == StatusCode::NOT_FOUND => self.note_absence(),
            _ => self.conclude(attempt, ending),
        }
        outcome
    }

    async fn read(
        &mut self,
        watch: &ShortWatch<'_>,
        attempt: Attempt,
        reader: &mut impl Reader,
        refusal: &mut Option<Refusal>,
    ) -> Result<(), Ending> {
        let seconds = attempt.window.as_secs().to_string();
        let query = [
            ("watch", "true"),
            ("allowWatchBookmarks", "true"),
            ("timeoutSeconds", &seconds),
            ("resourceVersion", &self.cursor),
        ];
        let (progress, context) = (Arc::clone(&self.progress), Arc::clone(&self.context));
        let on_answer = move |sent| progress.lock().proof.answered(sent, Moment::now(), context.timing());
        let answer =
            watch.open(self.watched.request(&query, &self.headers), &self.late_answer, on_answer).await?;
        if !answer.status().is_success() {
            return Err(refusal.insert(read_refusal(&self.context, answer).await.into()).ending.clone());
        }
        let encoding = Encoding::of(answer.headers());
        let is_readable = reader.begin(encoding);
        let on_event = |event: &[u8]| {
            let (event_type, meta) = encoding.skim(event)?;
            // An error counts in either.
            if !is_readable {
                return Err(Garbled.into());
            }
            if !reader.take(event_type, &meta, event) {
                return Err(Ending::Interrupted);
            }
            if !meta.resource_version.is_empty() {
                self.cursor = meta.resource_version.into_owned();
            }
            Ok(())
        };
        watch.read(answer.into_body(), Moment::now(), Events::new(encoding), on_event).await
    }

    fn conclude(&mut self, attempt: Attempt, ending: Ending) {
        let is_routine = matches!(ending, Ending::Closed) && attempt.window == self.context.timing().window();
        let (now, may_hurry) = (Moment::now(), !matches!(ending, Ending::Throttled(_)));
        let proof = &mut self.progress.lock().proof;
        let was_failing = proof.failure().is_some();
        self.due = (now + proof.conclude(attempt, ending, now), may_hurry);
        let (resource, namespace) = (&self.watched.0.resource, self.watched.0.namespace.as_deref());
        match proof.failure() {
            Some(cause) if !was_failing => {
                tracing::warn!(resource, namespace, cause = &*cause.text, "watch failed")
            }
            None if was_failing => tracing::info!(resource, namespace, "watch recovered"),
            _ => {}
        }
        if !is_routine {
            self.context.news.send_replace(());
        }
    }
}
