//! A LIST, fetched a page at a time so that it is never in memory whole.

use bytes::Bytes;
use http::{HeaderMap, StatusCode};
use serde::Deserialize;
use serde_json::value::RawValue;

use super::forward::read_deadline;
use crate::client::Failure;
use crate::feed::skim;
use crate::feed::wire::Meta;
use crate::wrap::instance::View;
use crate::wrap::refusal::Refusal;
use crate::wrap::shared::Shared;
use crate::wrap::watched::Watched;

/// Pages are made to hold about this much, whatever the size of their objects.
const PAGE_BYTES: usize = 128 << 10;
const FIRST_SIZE: usize = 32;
const SIZES: (usize, usize) = (4, 500);

pub(super) struct Pages {
    watched: Watched,
    headers: HeaderMap,
    view: View,
    size: usize,
    /// How many more objects may be fetched, shown or not.
    pub(super) limit: Option<usize>,
    /// Empty for the latest.
    pub(super) exact_version: String,
    /// Empty before the first page, and after the last.
    pub(super) continuation: String,
}

/// With only the objects that the view shows.
pub(super) struct Page {
    pub(super) api_version: String,
    pub(super) kind: String,
    pub(super) version: String,
    pub(super) items: Vec<Bytes>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct List<'a> {
    api_version: String,
    kind: String,
    #[serde(borrow)]
    metadata: Meta<'a>,
    #[serde(borrow)]
    items: Option<Vec<&'a RawValue>>,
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

    /// After a refusal, the same page may be asked for again.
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
        let garbled = || Refusal::new(StatusCode::BAD_GATEWAY, "the API server's answer is no list");
        let List { api_version, kind, metadata, items } =
            serde_json::from_slice(answer.body()).map_err(|_| garbled())?;
        let (items, mut shown) = (items.unwrap_or_default(), Vec::new());
        self.size = (items.len() * PAGE_BYTES / answer.body().len().max(1)).clamp(SIZES.0, SIZES.1);
        self.limit = self.limit.map(|limit| limit.saturating_sub(items.len()));
        for item in items.into_iter().map(|item| item.get().as_bytes()) {
            if !self.view.is_sharded() || self.view.shows(&skim(item).ok_or_else(garbled)?.namespace) {
                shown.push(answer.body().slice_ref(item));
            }
        }
        self.continuation = metadata.continuation.into_owned();
        Ok(Page { api_version, kind, version: metadata.resource_version.into_owned(), items: shown })
    }
}
