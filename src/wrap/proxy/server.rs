//! Accepts the operator's connections, and sends each request its way.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use http::{Request, Response, StatusCode, header};
use http_body_util::{BodyExt, Limited};
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsAcceptor;

use super::request::{Asked, Purpose};
use super::{election, forward, listing, relay};
use crate::client::head::{LARGEST_HEAD, MOST_HEADERS};
use crate::protocol::{millis, secs};
use crate::wrap::encoding::Encoding;
use crate::wrap::refusal::{Refusal, with_json_head};
use crate::wrap::shared::Shared;

/// Each of the operator's watches takes a connection. Past this many, new ones wait to be accepted.
const MOST_CONNECTIONS: usize = 4096;

/// This is above the API server's own limit, so a body that is too large gets the same refusal as without
/// `wrap`.
const LARGEST_REQUEST: usize = 16 << 20;

/// How long an idle or stalled connection is kept. Clients drop an idle one sooner, so none is closed just
/// as a request is sent on it.
const IDLE_TIMEOUT: Duration = secs(120);

pub(in crate::wrap) async fn serve(listener: TcpListener, tls: TlsAcceptor, shared: Arc<Shared>) {
    let places = Arc::new(Semaphore::new(MOST_CONNECTIONS));
    while let Ok(place) = Arc::clone(&places).acquire_owned().await {
        let Ok((stream, _)) = listener.accept().await else {
            // Most likely the process has no file to spare, and trying again at once would spin.
            sleep(millis(100)).await;
            continue;
        };
        let served = serve_connection(stream, tls.clone(), Arc::clone(&shared));
        tokio::spawn(async move { drop((served.await, place)) });
    }
}

async fn serve_connection(stream: TcpStream, tls: TlsAcceptor, shared: Arc<Shared>) -> Option<()> {
    stream.set_nodelay(true).ok()?;
    let stream = timeout(IDLE_TIMEOUT, tls.accept(stream)).await.ok()?.ok()?;
    let service = service_fn(move |request| {
        let shared = Arc::clone(&shared);
        async move {
            let answer = answer(shared, request).await;
            Ok::<_, Infallible>(answer.unwrap_or_else(|refusal| refusal.answer.map(Body::from)))
        }
    });
    let mut server = http1::Builder::new();
    server
        .max_headers(MOST_HEADERS)
        .max_buf_size(LARGEST_HEAD)
        .timer(TokioTimer::new())
        .header_read_timeout(IDLE_TIMEOUT);
    server.serve_connection(TokioIo::new(stream), service).with_upgrades().await.ok()
}

async fn answer(shared: Arc<Shared>, request: Request<Incoming>) -> Result<Response<Body>, Refusal> {
    let credential =
        request.headers().get(header::AUTHORIZATION).and_then(|it| it.to_str().ok()?.split_once(' '));
    let token =
        credential.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")).map(|(_, token)| token);
    let instance = shared.instance().filter(|instance| token.is_some_and(|token| instance.has_token(token)));
    let instance = instance.ok_or_else(|| {
        Refusal::new(StatusCode::UNAUTHORIZED, "this is not the token that the operator was given")
    })?;
    let _call = instance.begin_call();

    let (head, body) = request.into_parts();
    let body =
        timeout(IDLE_TIMEOUT, Limited::new(body, LARGEST_REQUEST).collect()).await.ok().and_then(Result::ok);
    let body = body.ok_or_else(|| {
        Refusal::new(StatusCode::PAYLOAD_TOO_LARGE, "the body is over 16 MiB, or did not arrive")
    })?;
    let asked = Asked::new(Request::from_parts(head, body.to_bytes()));
    match asked.purpose(shared.options.election_lease.as_deref()) {
        Purpose::Election => election::lease(&shared, &instance, asked).await.map(|it| it.map(Body::from)),
        Purpose::Peering => Ok(election::peering(&instance, &asked).map(Body::from)),
        Purpose::Watch(_) if election::take_expected_event(&instance, &asked) => {
            Ok(with_json_head(StatusCode::OK, Body::from(Encoding::Json.too_old())))
        }
        Purpose::Watch(watched) => relay::answer(&shared, &instance, watched, &asked).await,
        Purpose::List(watched) => listing::answer(&shared, &instance, watched, asked).await,
        Purpose::Write => forward::write(&shared, &instance, asked).await,
        Purpose::Connect => forward::connect(&shared, &instance, asked).await,
        Purpose::Read => forward::read(&shared, &instance, asked).await,
    }
}
