//! One try of a probe. What it reports goes to logs and Events, so it never quotes an answer or a command's output.

use std::ffi::OsString;
use std::net::IpAddr;
use std::process::Stdio;
use std::time::Duration;

use bytes::Bytes;
use http::{HeaderMap, Request, header};
use http_body_util::{BodyExt, Full, Limited};
use hyper_util::rt::{TokioExecutor, TokioIo};
use reqwest::Url;
use reqwest::redirect::Policy;
use tokio::net::TcpStream;
use tower::BoxError;

use crate::wrap::child::process::Visitors;
use crate::wrap::container_probe::Action;

const MOST_REDIRECTS: usize = 10;

/// A gRPC frame with the answer `status: SERVING`.
const SERVING: [u8; 7] = [0, 0, 0, 0, 2, 8, 1];

/// The operator, as a probe reaches it.
pub(in crate::wrap::child) struct Target {
    pub(in crate::wrap::child) ip: IpAddr,
    /// What the operator's environment has beyond that of `wrap`.
    pub(in crate::wrap::child) variables: Vec<(OsString, OsString)>,
    pub(in crate::wrap::child) visitors: Visitors,
}

impl Action {
    pub(super) async fn run(&self, target: &Target, timeout: Duration) -> Result<(), String> {
        let or_pod =
            |host: &Option<String>| host.clone().filter(|it| !it.is_empty()).unwrap_or(target.ip.to_string());
        let tried = async {
            match self {
                Self::Http { host, port, url, headers } => {
                    get(&or_pod(host), *port, url.clone(), headers).await
                }
                Self::Tcp { host, port } => Ok(TcpStream::connect((or_pod(host), *port)).await.map(drop)?),
                Self::Grpc { port, service } => {
                    check(TcpStream::connect((target.ip, *port)).await?, service).await
                }
                Self::Exec { program, arguments } => exec(program, arguments, target).await,
            }
        };
        let result = tokio::time::timeout(timeout, tried).await;
        let result = result.map_err(|_| format!("no answer in {} s", timeout.as_secs()))?;
        // reqwest's own words have the URL, whose query may hold a secret. Its innermost cause has not.
        result.map_err(|error| crate::client::root_cause(&*error))
    }
}

/// As the kubelet does, this checks no certificate, uses no proxy, and follows redirects only on the same host.
async fn get(host: &str, port: u16, mut url: Url, headers: &HeaderMap) -> Result<(), BoxError> {
    match host.parse() {
        Ok(ip) => _ = url.set_ip_host(ip),
        Err(_) => url.set_host(Some(host))?,
    }
    let _ = url.set_port(Some(port));
    let redirects = Policy::custom(|hop| match hop.previous() {
        before if before.len() > MOST_REDIRECTS => hop.error("too many redirects"),
        [first, ..] if first.host() == hop.url().host() => hop.follow(),
        _ => hop.stop(),
    });
    let client =
        reqwest::Client::builder().no_proxy().tls_danger_accept_invalid_certs(true).redirect(redirects);
    match client.build()?.get(url).headers(headers.clone()).send().await?.status() {
        status if (200..400).contains(&status.as_u16()) => Ok(()),
        status => Err(status.to_string().into()),
    }
}

/// Calls `grpc.health.v1.Health/Check`.
async fn check(stream: TcpStream, service: &str) -> Result<(), BoxError> {
    let mut message = Vec::new();
    prost::encoding::string::encode(1, &service.to_owned(), &mut message);
    let frame = [&[0][..], &u32::try_from(message.len())?.to_be_bytes(), &message].concat();
    let request = Request::post(format!("http://{}/grpc.health.v1.Health/Check", stream.peer_addr()?))
        .header(header::CONTENT_TYPE, "application/grpc")
        .header(header::TE, "trailers")
        .body(Full::new(Bytes::from(frame)))?;
    let (mut sender, connection) =
        hyper::client::conn::http2::handshake(TokioExecutor::new(), TokioIo::new(stream)).await?;
    let _connection = tokio_util::task::AbortOnDropHandle::new(tokio::spawn(connection));
    let answer = Limited::new(sender.send_request(request).await?.into_body(), 1024).collect().await?;
    if answer.to_bytes() == SERVING[..] { Ok(()) } else { Err("it is not SERVING".into()) }
}

async fn exec(program: &str, arguments: &[String], target: &Target) -> Result<(), BoxError> {
    let mut command = tokio::process::Command::new(program);
    command.args(arguments).envs(target.variables.iter().cloned());
    let mut visit =
        target.visitors.start(command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null()))?;
    match visit.child.wait().await? {
        status if status.success() => Ok(()),
        status => Err(status.to_string().into()),
    }
}
