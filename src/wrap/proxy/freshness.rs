//! A read of `resourceVersion=0` is answered from the API server's cache, which may lack the last holder's final
//! writes. The operator would then repeat them. So the reads on which it builds its view are made consistent.

use super::request::Asked;
use crate::protocol::Moment;
use crate::wrap::instance::Instance;
use crate::wrap::shared::Shared;

/// With `resourceVersion=0`, this marks the first LIST of one of client-go's informers.
const INFORMERS_LIMIT: &str = "500";

/// An informer may start at any time: controller-runtime starts most when it leads, and some at their first use.
/// It lists from the cache only once, so that LIST is always changed. Other clients may poll the cache to spare
/// etcd, so their reads are changed only for two lease periods after the start, and after a takeover.
pub(super) fn ensure(shared: &Shared, instance: &Instance, asked: &mut Asked) {
    if asked.parameter("resourceVersion") != "0" || !asked.target.subresource.is_empty() {
        return;
    }
    let began = instance.started.max(shared.state.lock().acquired_at);
    let is_informer = asked.parameter("limit") == INFORMERS_LIMIT;
    if !is_informer && Moment::now().since(began) >= shared.ring().timing().period * 2 {
        return;
    }
    // With `resourceVersion=0` the server ignores `limit`, so a client that sends both may be unable to follow
    // pages, and its limit is dropped too. Informers can follow them.
    let is_kept = |pair: &&str| match pair.split('=').next() {
        Some("resourceVersion" | "resourceVersionMatch") => false,
        Some("limit") => is_informer,
        _ => true,
    };
    let uri = asked.request.uri();
    let kept: Vec<_> = uri.query().unwrap_or_default().split('&').filter(is_kept).collect();
    if let Ok(uri) = format!("{}?{}", uri.path(), kept.join("&")).parse() {
        *asked.request.uri_mut() = uri;
    }
}
