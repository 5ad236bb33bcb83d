//! A LIST, fetched a page at a time so that it is never in memory whole.
//!
//! Every page costs a round trip, which on a slow server takes seconds. So the next page is asked for
//! while the caller works on this one, and pages grow as the list turns out to be long.

use std::ops::RangeInclusive;

use bytes::Bytes;
use http::Response;
use tokio_util::task::AbortOnDropHandle;
use tracing::Instrument;

use super::short_watch::refusal;
use super::wire::{Garbled, Page};
use crate::client::Failure;
use crate::protocol::{Cause, Ending, secs};

/// Each page is to hold as many bytes as all before it together, within these bounds.
const PAGE_BYTES: RangeInclusive<usize> = 128 << 10..=2 << 20;

/// The most objects in a page, however small they are.
pub(crate) const LARGEST_PAGE: usize = 5000;

/// A server that goes on handing out pages past this many is broken.
const MOST_PAGES: usize = 100_000;

/// How often one page is asked for again after a 429.
const MOST_THROTTLED: u32 = 10;

/// A collection, and the way to it.
pub(crate) trait Source: Clone + Send + Sync + 'static {
    /// Asks for at most `limit` objects. `continuation` is empty for the first page.
    fn get(
        &self,
        limit: &str,
        continuation: &str,
    ) -> impl Future<Output = Result<Response<Bytes>, PageError>> + Send;

    fn read(answer: &Response<Bytes>) -> Result<Page, Garbled> {
        Page::from_json(answer.body())
    }
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum PageError {
    #[error(transparent)]
    Failed(#[from] Failure),
    #[error(transparent)]
    Client(#[from] kube::Error),
    #[error("{}", .0.status())]
    Refused(Box<Response<Bytes>>),
    #[error(transparent)]
    Garbled(#[from] Garbled),
    #[error("the list does not end")]
    Endless,
}

pub(crate) struct Pager<S> {
    pub(crate) source: S,
    /// How many more objects may be fetched.
    pub(crate) limit: Option<usize>,
    /// Empty before the first page, and after the last.
    pub(crate) continuation: String,
    /// How many objects to ask for next, and the bounds on that.
    size: usize,
    sizes: RangeInclusive<usize>,
    pages: usize,
    bytes: usize,
    ahead: Option<AbortOnDropHandle<Result<Fetched, PageError>>>,
}

struct Fetched {
    page: Page,
    bytes: usize,
    /// Fewer objects had to be asked for, because the first answer was too large.
    was_cut: bool,
}

impl<S: Source> Pager<S> {
    /// The first page has `first` objects. The later ones keep within `sizes`.
    pub(crate) fn new(source: S, first: usize, sizes: RangeInclusive<usize>) -> Self {
        Self {
            source,
            limit: None,
            continuation: String::new(),
            size: first,
            sizes,
            pages: 0,
            bytes: 0,
            ahead: None,
        }
    }

    /// Whether the last page has been handed out.
    pub(crate) fn is_over(&self) -> bool {
        self.pages > 0 && (self.continuation.is_empty() || self.limit == Some(0))
    }

    /// After an error, another call asks for the same page again.
    pub(crate) async fn next(&mut self) -> Result<Page, PageError> {
        if self.pages >= MOST_PAGES {
            return Err(PageError::Endless);
        }
        let Fetched { page, bytes, was_cut } = match self.ahead.take() {
            Some(ahead) => ahead.await.map_err(Failure::from_error)??,
            None => self.fetch().await?,
        };
        (self.pages, self.bytes) = (self.pages + 1, self.bytes.saturating_add(bytes));
        self.limit = self.limit.map(|limit| limit.saturating_sub(page.items.len()));
        self.continuation.clone_from(&page.continuation);
        if was_cut {
            self.sizes = 1..=*self.sizes.end();
        }
        if !page.items.is_empty() {
            let wanted_bytes = self.bytes.clamp(*PAGE_BYTES.start(), *PAGE_BYTES.end());
            let fitting = page.items.len().saturating_mul(wanted_bytes) / bytes.max(1);
            self.size = fitting.clamp(*self.sizes.start(), *self.sizes.end());
        }
        if !self.is_over() {
            self.ahead = Some(AbortOnDropHandle::new(tokio::spawn(self.fetch().in_current_span())));
        }
        Ok(page)
    }

    /// A later page that is late or throttled is asked for again. To start over would waste the pages so
    /// far and add to the load that has caused this, and under steady throttling the LIST would never end.
    fn fetch(&self) -> impl Future<Output = Result<Fetched, PageError>> + use<S> {
        let (source, continuation) = (self.source.clone(), self.continuation.clone());
        let (size, is_later) = (self.size.min(self.limit.unwrap_or(usize::MAX)), !continuation.is_empty());
        async move {
            let (mut cut_to, mut was_late, mut throttled) = (None, false, 0);
            loop {
                let size = cut_to.unwrap_or(size);
                match source.get(&size.to_string(), &continuation).await {
                    Err(PageError::Failed(Failure::TooLarge(_))) if size > 2 => {
                        cut_to = Some(size.div_ceil(16))
                    }
                    Err(PageError::Failed(Failure::Deadline)) if is_later && !was_late => was_late = true,
                    Err(error) => return Err(error),
                    Ok(answer) if answer.status().is_success() => {
                        return Ok(Fetched {
                            page: S::read(&answer)?,
                            bytes: answer.body().len(),
                            was_cut: cut_to.is_some(),
                        });
                    }
                    Ok(answer) => match refusal(&answer) {
                        Ending::Throttled(asked) if is_later && throttled < MOST_THROTTLED => {
                            throttled += 1;
                            tokio::time::sleep(asked.clamp(secs(1), secs(10))).await;
                        }
                        _ => return Err(PageError::Refused(Box::new(answer))),
                    },
                }
            }
        }
    }
}

impl From<PageError> for Ending {
    fn from(error: PageError) -> Self {
        match error {
            PageError::Failed(failure) => failure.into(),
            PageError::Refused(answer) => refusal(&answer),
            PageError::Endless => Self::Failed(Cause::new(error.to_string())),
            PageError::Client(_) | PageError::Garbled(_) => Self::Transient(Cause::new(error.to_string())),
        }
    }
}
