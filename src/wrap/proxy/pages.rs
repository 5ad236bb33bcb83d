//! A LIST, fetched a page at a time so that it is never in memory whole.

use http::{HeaderMap, StatusCode};

use super::forward::read_deadline;
use crate::client::Failure;
use crate::wrap::encoding::Encoding;
use crate::wrap::instance::View;
use crate::wrap::page::Page;
use crate::wrap::refusal::Refusal;
use crate::wrap::shared::Shared;
use crate::wrap::watched::Watched;

/// Pages are made to hold about this much, whatever the size of their objects.
const PAGE_BYTES: usize = 128 << 10;
const FIRST_SIZE: usize = 32;
const SIZES: (usize, usize) = (4, 500);

pub(super) struct Pages {
    watched: Watched,
    pub(super) headers: HeaderMap,
    view: View,
    size: usize,
    /// How many more objects may be fetched, shown or not.
    pub(super) limit: Option<usize>,
    /// Empty for the latest.
    pub(super) exact_version: String,
    /// Empty before the first page, and after the last.
    pub(super) continuation: String,
}

impl Pages {
    pub(super) fn new(watched: Watched, headers: HeaderMap, view: View) -> Self {
        let (limit, exact_version, continuation) = Default::default();
        Self { watched, headers, view, size: FIRST_SIZE, limit, exact_version, continuation }
    }

    /// To be asked after a page.
    pub(super) fn is_over(&self) -> bool {
        self.continuation.is_empty() || self.limit == Some(0)
    }

    /// With only the objects that the view shows. After a refusal, the same page may be asked for again.
    pub(super) async fn next(&mut self, shared: &Shared) -> Result<Page, Refusal> {
        let answer = loop {
            let version = if self.continuation.is_empty() { &*self.exact_version } else { "" };
            let query = [
                ("limit", &*self.size.min(self.limit.unwrap_or(usize::MAX)).to_string()),
                ("continue", &self.continuation),
                ("resourceVersion", version),
                ("resourceVersionMatch", if version.is_empty() { "" } else { "Exact" }),
            ];
            match shared.pool.call(self.watched.request(&query, &self.headers), read_deadline(shared)).await {
                Err(Failure::TooLarge(_)) if self.size > 1 => self.size = self.size.div_ceil(4),
                answer => break answer?,
            }
        };
        if !answer.status().is_success() {
            return Err(answer.into());
        }
        let garbled = |_| Refusal::new(StatusCode::BAD_GATEWAY, "the API server's answer is no list");
        let mut page = Page::read(Encoding::of(answer.headers()), answer.body()).map_err(garbled)?;
        let items = std::mem::take(&mut page.items);
        self.size = (items.len() * PAGE_BYTES / answer.body().len().max(1)).clamp(SIZES.0, SIZES.1);
        self.limit = self.limit.map(|limit| limit.saturating_sub(items.len()));
        for item in items {
            if !self.view.is_sharded() || self.view.shows(&page.skim(&item).map_err(garbled)?.namespace) {
                page.items.push(item);
            }
        }
        self.continuation.clone_from(&page.continuation);
        Ok(page)
    }
}
