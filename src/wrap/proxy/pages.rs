//! A LIST on the operator's behalf, in pages that hold only what it may see.

use std::sync::Arc;

use bytes::Bytes;
use http::{HeaderMap, Response};

use super::forward::read_deadline;
use crate::feed::pager::{LARGEST_PAGE, PageError, Pager, Source};
use crate::feed::wire::{Garbled, Page};
use crate::wrap::encoding::Encoding;
use crate::wrap::instance::View;
use crate::wrap::refusal::Refusal;
use crate::wrap::shared::Shared;
use crate::wrap::watched::Watched;

pub(super) type Pages = Pager<Collection>;

#[derive(Clone)]
pub(super) struct Collection {
    shared: Arc<Shared>,
    watched: Watched,
    pub(super) headers: HeaderMap,
    /// Empty for the latest.
    pub(super) exact_version: String,
}

impl Source for Collection {
    async fn get(&self, limit: &str, continuation: &str) -> Result<Response<Bytes>, PageError> {
        let version = if continuation.is_empty() { &*self.exact_version } else { "" };
        let query = [
            // The server indents its answers to curl and to browsers, and an event must fit on one line.
            ("pretty", "false"),
            ("limit", limit),
            ("continue", continuation),
            ("resourceVersion", version),
            ("resourceVersionMatch", if version.is_empty() { "" } else { "Exact" }),
        ];
        let request = self.watched.request(&query, &self.headers);
        Ok(self.shared.pool.call(request, read_deadline(&self.shared)).await?)
    }

    fn read(answer: &Response<Bytes>) -> Result<Page, Garbled> {
        Page::read(Encoding::of(answer.headers()), answer.body())
    }
}

impl Pages {
    /// An operator starts dozens of lists at once, of objects whose size is unknown. So first pages are small.
    pub(super) fn of(shared: &Arc<Shared>, watched: Watched, headers: HeaderMap) -> Self {
        let source =
            Collection { shared: Arc::clone(shared), watched, headers, exact_version: String::new() };
        Self::new(source, 32, 4..=LARGEST_PAGE)
    }

    /// The next page, with only the objects that `view` shows.
    pub(super) async fn next_in(&mut self, view: &View) -> Result<Page, Refusal> {
        let mut page = self.next().await?;
        for item in std::mem::take(&mut page.items) {
            if !view.is_sharded() || view.shows(&page.skim(&item).map_err(PageError::from)?.namespace) {
                page.items.push(item);
            }
        }
        Ok(page)
    }
}
