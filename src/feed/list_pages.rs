//! The pager, for a program that reads a collection once and keeps no cache.

use bytes::Bytes;
use futures::{Stream, stream};
use http::Response;
use kube::api::ListParams;
use kube::core::{Request, Status};
use kube::{Client, Resource};
use serde::de::DeserializeOwned;

use super::pager::{LARGEST_PAGE, PageError, Pager, Source};
use crate::client::within;
use crate::protocol::{Moment, secs};

/// Lists every `K` in `namespace`, or in the cluster, and yields one page of objects at a time.
///
/// Of `params`, only the selectors count. The next page is fetched while the caller works on this one,
/// and pages grow with a long list. The stream ends after its first error. It needs a Tokio runtime.
///
/// ```no_run
/// # use futures::TryStreamExt;
/// # use k8s_openapi::api::core::v1::Pod;
/// # async fn count(client: kube::Client) -> kube::Result<()> {
/// let params = kube::api::ListParams::default().labels("app=web");
/// let pods: Vec<Pod> = dogwatch::list_pages(&client, &(), None, &params).try_concat().await?;
/// # Ok(()) }
/// ```
pub fn list_pages<K: Resource + DeserializeOwned>(
    client: &Client,
    kind: &K::DynamicType,
    namespace: Option<&str>,
    params: &ListParams,
) -> impl Stream<Item = kube::Result<Vec<K>>> + use<K> {
    let (label_selector, field_selector) = (params.label_selector.clone(), params.field_selector.clone());
    let params = ListParams { label_selector, field_selector, ..ListParams::default() };
    let collection = Collection { client: client.clone(), path: K::url_path(kind, namespace), params };
    stream::try_unfold(Pager::new(collection, 500, 500..=LARGEST_PAGE), |mut pager| async move {
        if pager.is_over() {
            return Ok(None);
        }
        let items = pager.next().await.map_err(as_kube_error)?.items;
        let objects = items.iter().map(|item| serde_json::from_slice(item)).collect::<Result<_, _>>();
        Ok(Some((objects.map_err(kube::Error::SerdeError)?, pager)))
    })
}

#[derive(Clone)]
struct Collection {
    client: Client,
    path: String,
    params: ListParams,
}

impl Source for Collection {
    async fn get(&self, limit: &str, continuation: &str) -> Result<Response<Bytes>, PageError> {
        let continue_token = Some(continuation.to_owned()).filter(|token| !token.is_empty());
        let params = ListParams { limit: limit.parse().ok(), continue_token, ..self.params.clone() };
        let call = async {
            let request = Request::new(&self.path).list(&params).map_err(kube::Error::BuildRequest)?;
            let (head, body) = self.client.send(request.map(Into::into)).await?.into_parts();
            Ok(Response::from_parts(head, body.collect_bytes().await?))
        };
        // The API server's own limit, and a second to hear of it.
        within(Moment::now() + secs(61), call).await?
    }
}

fn as_kube_error(error: PageError) -> kube::Error {
    match error {
        PageError::Client(error) => error,
        PageError::Refused(answer) => {
            let unexplained = Status::failure(&answer.status().to_string(), "");
            let status = serde_json::from_slice(answer.body()).unwrap_or(unexplained);
            kube::Error::Api(status.with_code(answer.status().as_u16()).into())
        }
        other => kube::Error::Service(other.into()),
    }
}
