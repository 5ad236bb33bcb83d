//! Accepts the operator's connections, and sends each request its way.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use axum::body::Body;
use http::{HeaderValue, Request, Response, StatusCode, header};
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsAcceptor;

use super::claims::{self, Claimant};
use super::copies::Copies;
use super::election::{self, Unwrapped};
use super::request::{Asked, Purpose};
use super::{forward, listing, relay, tally, websocket};
use crate::Settings;
use crate::client::head::{LARGEST_HEAD, MOST_HEADERS};
use crate::client::read_body;
use crate::protocol::{Moment, millis, secs};
use crate::wrap::encoding::Encoding;
use crate::wrap::instance::Instance;
use crate::wrap::login::{Listeners, Login};
use crate::wrap::refusal::{Refusal, with_json_head};
use crate::wrap::shared::Shared;

/// Each of the operator's watches takes a connection. Past this many, new ones wait to be accepted.
const MOST_CONNECTIONS: usize = 16_384;

/// This is above the API server's own limit, so a body that is too large gets the same refusal as without
/// `wrap`.
const LARGEST_REQUEST: usize = 16 << 20;

/// How long an idle or stalled connection is kept. Clients drop an idle one sooner, so none is closed just
/// as a request is sent on it.
const IDLE_TIMEOUT: Duration = secs(120);

/// What the connections of one run of the operator have in common.
struct Run {
    shared: Arc<Shared>,
    login: Login,
    claimant: Claimant,
    copies: Copies,
    unwrapped: Unwrapped,
}

pub(in crate::wrap) async fn serve(listeners: Listeners, settings: Settings, shared: Arc<Shared>) {
    let (Listeners { tls, authority, by_name, mut runs }, mut latest) =
        (listeners, None::<(TcpListener, Arc<Run>)>);
    let ring = format!("dogwatch/{}/{}", shared.replica.lease_namespace, settings.ring);
    let places = Arc::new(Semaphore::new(MOST_CONNECTIONS));
    loop {
        let accepted = async {
            let (listener, run) = latest.as_ref()?;
            let place = Arc::clone(&places).acquire_owned().await.ok()?;
            let accepted = tokio::select! {
                accepted = listener.accept() => accepted,
                Some(accepted) = async { Some(by_name.as_ref()?.accept().await) } => accepted,
            };
            Some((accepted, place, Arc::clone(run)))
        };
        tokio::select! {
            // A new run comes first, or its first call by name would be taken for one of the run before.
            biased;
            next = runs.recv() => {
                // The supervisor is gone while the replica hands over, and a task that ended would count as broken.
                let Some((listener, login)) = next else { return std::future::pending().await };
                let claimant = Claimant::new(&ring, &settings.identity, &login.token);
                let (copies, unwrapped) = (Copies::new(login.addr, &authority), Unwrapped::new(ring.clone()));
                let run = Run { shared: Arc::clone(&shared), login, claimant, copies, unwrapped };
                latest = Some((listener, Arc::new(run)));
            }
            Some((accepted, place, run)) = accepted => match accepted {
                Ok((stream, _)) => {
                    let served = serve_connection(stream, tls.clone(), run);
                    tokio::spawn(async move { drop((served.await, place)) });
                }
                // Most likely the process has no file to spare, and trying again at once would spin.
                Err(_) => sleep(millis(100)).await,
            },
        }
    }
}

async fn serve_connection(stream: TcpStream, tls: TlsAcceptor, run: Arc<Run>) -> Option<()> {
    stream.set_nodelay(true).ok()?;
    let stream = timeout(IDLE_TIMEOUT, tls.accept(stream)).await.ok()?.ok()?;
    let service = service_fn(move |request| {
        let run = Arc::clone(&run);
        async move {
            let answer = answer(&run, request).await;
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

/// Takes the operator's own token out of a request, which then goes with the replica's credentials. Any other
/// credentials stay, for the API server to judge. An empty header stands for none at all.
fn sort_credentials(run: &Run, request: &mut Request<Incoming>) -> Result<(), Refusal> {
    let mut given =
        request.headers_mut().remove(header::AUTHORIZATION).unwrap_or(HeaderValue::from_static(""));
    if given.to_str().is_ok_and(|it| run.login.is_own(it)) {
        return Ok(());
    }
    if !run.shared.replica.transport.can_send_other_credentials() {
        return Err(Refusal::new(
            StatusCode::UNAUTHORIZED,
            "this is not the token that the operator was given; `wrap` passes others on only if it has a token \
             itself, and no client certificate",
        ));
    }
    given.set_sensitive(true);
    request.headers_mut().insert(header::AUTHORIZATION, given);
    Ok(())
}

async fn answer(run: &Run, mut request: Request<Incoming>) -> Result<Response<Body>, Refusal> {
    let shared = Arc::clone(&run.shared);
    let instance = shared.instance().filter(|instance| instance.token == run.login.token);
    let instance = instance.ok_or_else(|| {
        Refusal::new(
            StatusCode::UNAUTHORIZED,
            "this connection belongs to a run of the operator that has ended",
        )
    })?;
    sort_credentials(run, &mut request)?;
    let _call = instance.begin_call();

    let (head, body) = request.into_parts();
    let body = read_body(body, LARGEST_REQUEST, Moment::now() + IDLE_TIMEOUT).await.map_err(|_| {
        Refusal::new(StatusCode::PAYLOAD_TOO_LARGE, "the body is over 16 MiB, or did not arrive")
    })?;
    if !instance.await_turn().await {
        return Err(Refusal::new(StatusCode::SERVICE_UNAVAILABLE, "the operator is being ended"));
    }
    let asked = Asked::new(Request::from_parts(head, body));
    let action = tally::action(&instance, &asked);
    tally::note(&instance, action, route(run, shared, Arc::clone(&instance), asked).await).await
}

async fn route(
    run: &Run,
    shared: Arc<Shared>,
    instance: Arc<Instance>,
    asked: Asked,
) -> Result<Response<Body>, Refusal> {
    let purpose = asked.purpose(shared.options.election_lease.as_deref());
    if asked.target.plural == "leases" && !asked.request.method().is_safe() {
        instance.uses_a_lease.store(true, Ordering::Relaxed);
    }
    match purpose {
        Purpose::Election => instance.note_election(election::longest_wait(&asked)).await,
        // Any replica may post an Event, so that shows nothing about whether the operator can wait.
        Purpose::Write | Purpose::Connect if !asked.target.is_event() => instance.note_write(),
        _ => {}
    }
    match purpose {
        Purpose::Election => {
            let answer = election::lease(&shared, &instance, &run.unwrapped, &run.claimant, asked).await;
            answer.map(|it| it.map(Body::from))
        }
        Purpose::Peering => Ok(election::peering(&instance, &asked).map(Body::from)),
        Purpose::Watch(_) if election::take_expected_event(&instance, &asked) => {
            Ok(with_json_head(StatusCode::OK, Body::from(Encoding::Json.too_old())))
        }
        Purpose::Watch(watched) => relay::answer(&shared, &instance, watched, &asked).await,
        Purpose::List(watched) => listing::answer(&shared, &instance, watched, asked).await,
        Purpose::Write => {
            run.copies.check(&asked)?;
            claims::write(&shared, &instance, &run.claimant, asked).await
        }
        Purpose::Connect => forward::connect(&shared, &instance, asked).await,
        Purpose::UpgradedLog => websocket::pass_through(&shared, &instance, asked.request).await,
        Purpose::Read => claims::read(&shared, &instance, &run.claimant, asked).await,
    }
}
