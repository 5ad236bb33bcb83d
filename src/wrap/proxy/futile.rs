//! An operator with webhooks often writes its certificate authority into their configuration on every replica, and is
//! ready only once that has succeeded. A standby may not write, so a new revision would never become ready. But all
//! such writes after the first change nothing. A dry run shows that, and its answer is the one that the write would get.

use bytes::Bytes;
use http::{Method, Response, StatusCode, header};

use super::request::Asked;
use crate::gate::call::{Call, Effect};
use crate::protocol::Moment;
use crate::wrap::shared::Shared;

/// Where certificates and authorities are kept. An aggregated server of another group might ignore `dryRun`.
const GROUPS: [&str; 4] =
    ["", "admissionregistration.k8s.io", "apiextensions.k8s.io", "apiregistration.k8s.io"];

/// The API server's answer to a write that would store nothing. `None` for any other.
pub(super) async fn answer(
    shared: &Shared,
    Asked { request, target, .. }: &Asked,
    deadline: Moment,
) -> Option<Response<Bytes>> {
    let (mut dry_run, path) = (request.clone(), request.uri().path());
    *dry_run.uri_mut() =
        format!("{path}?dryRun=All&{}", request.uri().query().unwrap_or_default()).parse().ok()?;
    dry_run.headers_mut().remove(header::ACCEPT_ENCODING);
    if !GROUPS.contains(&&*target.group)
        || !target.subresource.is_empty()
        || Call::of(&dry_run).effect != Effect::DryRun
    {
        return None;
    }
    let mut read = dry_run.clone().map(|_| Bytes::new());
    (*read.method_mut(), *read.uri_mut()) = (Method::GET, path.parse().ok()?);
    read.headers_mut().remove(header::CONTENT_LENGTH);

    let answer = shared.pool.call(dry_run, deadline).await.ok()?;
    let is_futile = match answer.status() {
        StatusCode::CONFLICT | StatusCode::NOT_FOUND => true,
        StatusCode::OK => shared.pool.call(read, deadline).await.ok()?.body() == answer.body(),
        _ => false,
    };
    is_futile.then_some(answer)
}
