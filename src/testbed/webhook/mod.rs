//! Real webhooks for the API server to call.

mod admission;
mod conversion;

use std::io;
use std::sync::Arc;

pub use admission::HangingWebhook;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bytes::Bytes;
pub use conversion::ConversionWebhook;
use http::{Request, Response, header};
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use serde_json::{Value, json};
use tower::BoxError;

use super::Port;
use super::error::Result;
use super::kubeconfig::Endpoint;
use super::listener::{Listener, bind};

/// A conversion can carry a whole list.
const MAX_REVIEW_BYTES: usize = 256 << 20;

/// Where a webhook is, whether or not it is up.
struct Address {
    port: Port,
    endpoint: Endpoint,
}

impl Address {
    fn new() -> Result<Self> {
        let port = Port::reserve()?;
        Ok(Self { endpoint: Endpoint::new(port.addr())?, port })
    }

    fn client_config(&self) -> Value {
        let ca_bundle = BASE64_STANDARD.encode(self.endpoint.tls.cert.pem());
        json!({"url": format!("https://{}/", self.port.addr()), "caBundle": ca_bundle})
    }

    /// `respond` turns a review's `request` into its `response`.
    fn serve<F: Future<Output = Value> + 'static>(
        &self,
        respond: impl Fn(Value) -> F + Send + Sync + 'static,
    ) -> Result<Listener> {
        let (tls, respond) = (self.endpoint.acceptor(false)?, Arc::new(respond));
        Listener::start("webhook", bind(self.port.addr())?, move |socket| {
            let (handshake, respond) = (tls.accept(socket), respond.clone());
            async move {
                let service = service_fn(|request| review(request, &*respond));
                let served = http1::Builder::new().serve_connection(TokioIo::new(handshake.await?), service);
                served.await.map_err(io::Error::other)
            }
        })
    }
}

async fn review<F: Future<Output = Value>>(
    request: Request<Incoming>,
    respond: impl Fn(Value) -> F,
) -> std::result::Result<Response<Full<Bytes>>, BoxError> {
    let body = Limited::new(request.into_body(), MAX_REVIEW_BYTES).collect().await?;
    let review: Value = serde_json::from_slice(&body.to_bytes())?;
    let mut response = respond(review["request"].clone()).await;
    response["uid"] = review["request"]["uid"].clone();
    let review = json!({"apiVersion": review["apiVersion"], "kind": review["kind"], "response": response});
    Ok(Response::builder()
        .header(header::CONTENT_TYPE, "application/json")
        .body(review.to_string().into())?)
}
