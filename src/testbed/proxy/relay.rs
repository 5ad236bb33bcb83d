//! Carries one request to the API server and its response back, acting out faults on the way.

use std::sync::Arc;

use bytes::Bytes;
use http::{Request, Response, StatusCode, Uri, header};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use tower::BoxError;

use super::answers::{self, Body};
use super::link::{Link, is_stream_reset};
use super::rules::{Connection, Exchange, Flow, Rules};
use super::upload::{self, Upload};
use super::upstream::Upstream;
use super::{Fault, delay, download};
use crate::testbed::requests::Attributes;

pub(super) struct Relay {
    pub(super) rules: Rules,
    pub(super) upstream: Upstream,
    pub(super) user_name: String,
    pub(super) max_streams: u32,
}

impl Relay {
    /// If the API server resets the request's HTTP/2 stream, this returns an error, which resets the client's too.
    pub(super) async fn answer(
        &self,
        request: Request<Incoming>,
        connection: &Connection,
        link: &Arc<Link>,
    ) -> Result<Response<Body>, BoxError> {
        if !self.upstream.admits(&request) {
            return Ok(answers::refusal(StatusCode::UNAUTHORIZED));
        }

        let (exchange, fault) = self.rules.begin(Attributes::of(request.method(), request.uri()), connection);
        let exchange = Arc::new(exchange);
        let request = if upload::expects_continue(&request) && fault != Some(Fault::Buffer) {
            upload::once_invited(request, exchange.clone())
        } else {
            // Read even a request that goes nowhere: only then does hyper notice the client hanging up.
            let Ok(request) = upload::read(request).await else {
                return Ok(answers::refusal(StatusCode::PAYLOAD_TOO_LARGE));
            };
            request
        };
        if !exchange.hold.is_zero()
            && exchange.unless_struck(tokio::time::sleep(exchange.hold)).await.is_none()
        {
            return Ok(interrupted(&exchange).await);
        }
        let endless = |response| download::pass_on(response, fault, exchange.clone(), link.clone());
        let response = match fault {
            Some(Fault::Forbidden) => {
                answers::forbidden(&self.user_name, &exchange.request, request.uri().path())
            }
            Some(Fault::Unauthorized) => answers::refusal(StatusCode::UNAUTHORIZED),
            Some(Fault::NotFound) => answers::refusal(StatusCode::NOT_FOUND),
            Some(Fault::Gone) => answers::gone(&exchange.request),
            Some(Fault::TooManyRequests(retry_after)) => answers::too_many_requests(retry_after),
            Some(Fault::InternalError) => answers::refusal(StatusCode::INTERNAL_SERVER_ERROR),
            Some(Fault::Unavailable) => answers::refusal(StatusCode::SERVICE_UNAVAILABLE),
            Some(Fault::EndWatch) => answers::empty_watch(),
            Some(Fault::Drip) => endless(answers::dripping_watch()),
            Some(Fault::EndlessBody) => endless(answers::endless_list(&exchange.request)),
            Some(Fault::OldRevision(back)) => {
                let (mut head, body) = request.into_parts();
                let list = Request::from_parts(head.clone(), upload::whole(Bytes::new()));
                if let Some(uri) = self.earlier_list(list, back, link).await {
                    head.uri = uri;
                }
                self.forward(Request::from_parts(head, body), None, &exchange, link).await?
            }
            Some(Fault::Stall | Fault::Partition | Fault::LoseUpstream) => exchange.hang().await,
            Some(Fault::Silence | Fault::StallMidBody | Fault::ResetAfterForward | Fault::Buffer)
            | Some(Fault::SilenceOpen | Fault::DropEvents | Fault::Latency(_) | Fault::SlowRequest(_))
            | None => self.forward(request, fault, &exchange, link).await?,
        };
        Ok(delay::by_latency(response, exchange).await)
    }

    /// The address of the same list, `back` revisions ago. `None` for a later page, whose revision is fixed.
    async fn earlier_list(&self, mut list: Request<Upload>, back: u64, link: &Arc<Link>) -> Option<Uri> {
        let (path, query) = (list.uri().path().to_owned(), list.uri().query().unwrap_or_default().to_owned());
        if query.contains("continue=") {
            return None;
        }
        list.headers_mut().remove(header::ACCEPT_ENCODING);
        let answer = self.upstream.send(list, link).await.ok()?.collect().await.ok()?.to_bytes();
        let current: u64 = crate::feed::skim(&answer)?.resource_version.parse().ok()?;
        let earlier = current.saturating_sub(back).max(1);
        // Of two values for a parameter, the API server takes the first.
        format!("{path}?resourceVersion={earlier}&resourceVersionMatch=Exact&{query}").parse().ok()
    }

    async fn forward(
        &self,
        mut request: Request<Upload>,
        fault: Option<Fault>,
        exchange: &Arc<Exchange>,
        link: &Arc<Link>,
    ) -> Result<Response<Body>, BoxError> {
        let client_upgrade = hyper::upgrade::on(&mut request);
        if exchange.request.is_watch() {
            // `DropEvents` and `EndWatch` must find where each event ends, which compression would hide.
            request.headers_mut().remove(header::ACCEPT_ENCODING);
        }
        let sent = exchange.unless_struck(self.upstream.send(request, link)).await;
        let mut response = match sent {
            Some(Ok(response)) if fault != Some(Fault::ResetAfterForward) => response,
            Some(Err(error)) if is_stream_reset(&*error) => return Err(error),
            // An API server that is down looks like a broken connection, not like a gateway's 502.
            Some(_) => exchange.reset().await,
            None => {
                link.abandon_request();
                return Ok(interrupted(exchange).await);
            }
        };
        if fault == Some(Fault::Silence) {
            exchange.silence();
        }
        if response.status() == StatusCode::SWITCHING_PROTOCOLS {
            let tunnel = tunnel(exchange.clone(), client_upgrade, hyper::upgrade::on(&mut response));
            tokio::spawn(exchange.connection.reset.clone().run_until_cancelled_owned(tunnel));
            return Ok(response.map(|_| Body::default()));
        }
        Ok(download::pass_on(response.map(BodyExt::boxed_unsync), fault, exchange.clone(), link.clone()))
    }
}

/// The answer to a request that a fault ended or silenced before it had one.
async fn interrupted(exchange: &Exchange) -> Response<Body> {
    if exchange.flow() == Flow::Ended { answers::empty_watch() } else { exchange.hang().await }
}

/// Joins the two halves of an exec, an attach, a port-forward or a watch over WebSocket.
async fn tunnel(exchange: Arc<Exchange>, client: OnUpgrade, server: OnUpgrade) {
    let Ok((client, server)) = tokio::try_join!(client, server) else { return };
    let (mut client, mut server) = (TokioIo::new(client), TokioIo::new(server));
    if exchange.unless_struck(tokio::io::copy_bidirectional(&mut client, &mut server)).await.is_none() {
        drop(server);
        let _ = tokio::io::copy(&mut client, &mut tokio::io::sink()).await;
    }
}
