//! The collection that a watch or a LIST is of. Clients spell the same URL in different ways, and replicas
//! compare what they watch, so it is kept in one spelling. Pure.

use std::cmp::Ordering;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use bytes::Bytes;
use http::{HeaderMap, Request};

use crate::client::{get, with_query};
use crate::gate::Target;
use crate::gate::call::parameter;
use crate::protocol::Check;

const SELECTORS: [&str; 3] = ["labelSelector", "fieldSelector", "shardSelector"];

/// The `selector` of its check holds the whole URL, so that a replica which reads that from a Lease can
/// open the same watch. Thousands of these are looked up in every step of the ring, so they are ordered by a hash
/// of that URL, which is the second field.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Watched(pub(super) Arc<Check>, pub(super) u64);

impl Ord for Watched {
    fn cmp(&self, other: &Self) -> Ordering {
        self.1
            .cmp(&other.1)
            .then_with(|| if self.0 == other.0 { Ordering::Equal } else { self.0.cmp(&other.0) })
    }
}

impl PartialOrd for Watched {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl Watched {
    pub(super) fn of(check: Arc<Check>) -> Self {
        let mut hasher = DefaultHasher::new();
        check.selector.hash(&mut hasher);
        Self(check, hasher.finish())
    }

    /// `None` unless `target` is a collection.
    pub(super) fn new(target: &Target, query: &str) -> Option<Self> {
        let selectors = SELECTORS.map(|name| parameter(query, name));
        let pairs = SELECTORS.into_iter().zip(selectors.iter().map(String::as_str));
        (!target.plural.is_empty() && target.name.is_empty()).then(|| {
            Self::of(Arc::new(Check {
                verb: Check::WATCH.into(),
                resource: target.resource(),
                namespace: Some(target.namespace.clone()).filter(|namespace| !namespace.is_empty()),
                selector: with_query(&target.collection_path(), pairs),
                ..Check::default()
            }))
        })
    }

    /// From another replica's [`url`](Self::url).
    pub(super) fn parse(url: &str) -> Option<Self> {
        let (path, query) = url.split_once('?')?;
        Self::new(&Target::parse(path), query)
    }

    pub(super) fn url(&self) -> &str {
        &self.0.selector
    }

    pub(super) fn has_selector(&self) -> bool {
        !self.url().ends_with('?')
    }

    /// The same collection, for requests that all have `query`. Empty values are left out.
    pub(super) fn with(&self, query: &[(&str, &str)]) -> Self {
        Self::of(Arc::new(Check { selector: self.url_with(query), ..Check::clone(&self.0) }))
    }

    fn url_with(&self, query: &[(&str, &str)]) -> String {
        let more = with_query("", query.iter().copied());
        let more = more.trim_start_matches('?');
        let joint = if self.has_selector() && !more.is_empty() { "&" } else { "" };
        format!("{}{joint}{more}", self.url())
    }

    /// A GET of the collection. Empty values in `query` are left out.
    pub(super) fn request(&self, query: &[(&str, &str)], headers: &HeaderMap) -> Request<Bytes> {
        let mut request = get(&self.url_with(query));
        *request.headers_mut() = headers.clone();
        request
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_same_watch_is_spelled_one_way_and_selectors_stay_text() {
        let watched = Watched::parse(
            "/apis/apps/v1/namespaces/a/deployments/?watch=1&fieldSelector=x%3D%26y&labelSelector=a+in+(b)",
        );
        let url = "/apis/apps/v1/namespaces/a/deployments?labelSelector=a+in+%28b%29&fieldSelector=x%3D%26y";
        assert_eq!(watched.as_ref().map(Watched::url), Some(url));
        assert_eq!(Watched::parse(url), watched);
        let request = watched.unwrap().request(&[("limit", "1"), ("continue", "")], &HeaderMap::new());
        assert_eq!(request.uri().to_string(), format!("{url}&limit=1"));
    }

    #[test]
    fn only_collections_are_watched() {
        for url in ["", "?", "/version?", "/api/v1?", "/api/v1/namespaces/a/secrets/x?", "app=web"] {
            assert_eq!(Watched::parse(url), None, "{url}");
        }
    }
}
