//! The way to the API server: no retries, no logging of bodies, and connection pools that can be
//! kept apart and thrown away.

mod body;
mod connector;
mod credentials;
pub(crate) mod crypto;
mod feed_pool;
pub(crate) mod head;
mod outgoing;
mod proxy;
mod refusal;
#[cfg(feature = "cli")]
pub(crate) mod tool;

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures::FutureExt;
use futures::future::BoxFuture;
use http::uri::PathAndQuery;
use http::{HeaderValue, Method, Request, Response, StatusCode, Uri, header};
use hyper::body::Incoming;
use hyper_util::client::legacy::Client;
use hyper_util::rt::{TokioIo, TokioTimer};
use kube::client::ConfigExt;
use kube::client::middleware::{BaseUriLayer, ExtraHeadersLayer};
use parking_lot::Mutex;
use tower::util::BoxCloneService;
use tower::{BoxError, Service, ServiceBuilder, ServiceExt, service_fn};

pub(crate) use self::body::{LIST_LIMIT, PAGE_LIMIT, read_body};
use self::connector::{Connector, connector};
use self::credentials::Credentials;
pub(crate) use self::feed_pool::{Connection, FeedPool};
pub(crate) use self::outgoing::Handshake;
use self::outgoing::Outgoing;
pub(crate) use self::refusal::{explain, retry_after};
use crate::Error;
use crate::observe::Metrics;
use crate::protocol::{Moment, Shard, secs};

const IDLE_TIMEOUT: Duration = secs(30);

/// What all of a replica's requests share: the address, TLS and credentials.
pub(crate) struct Transport {
    /// HTTP/1.1 only. A write that is given up must not reach the server later, and only closing its socket
    /// makes sure of that. Over HTTP/2 the socket would be shared with other requests.
    connector: Connector,
    feed_connector: Connector,
    server: Uri,
    base_uri: BaseUriLayer,
    headers: ExtraHeadersLayer,
    credentials: Arc<Credentials>,
    /// When a request last got no answer by its deadline.
    silence_at: Mutex<Moment>,
    user_agent: HeaderValue,
    host: String,
    metrics: Arc<Metrics>,
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum Failure {
    #[error("no answer in time")]
    Deadline,
    #[error("given up: it was slow, and other namespaces were waiting")]
    Preempted,
    /// Nothing was sent.
    #[error("cannot connect: {0}")]
    Connect(String),
    #[error("the connection failed: {0}")]
    Broken(String),
    /// With the limit, in bytes.
    #[error("the answer is larger than {} MiB", .0 >> 20)]
    TooLarge(usize),
}

impl Transport {
    pub(crate) fn new(config: kube::Config, ring: &str, metrics: Arc<Metrics>) -> Result<Arc<Self>, Error> {
        // The API server takes the default field manager from the part before the slash.
        let user_agent = format!("{ring}/dogwatch-{}", env!("CARGO_PKG_VERSION"));
        let url = &config.cluster_url;
        let credentials = Credentials::load(&config)?;
        Ok(Arc::new(Self {
            connector: connector(&config, &credentials, &[])?,
            feed_connector: connector(&config, &credentials, &["h2", "http/1.1"])?,
            server: url.clone(),
            base_uri: config.base_uri_layer(),
            headers: config.extra_headers_layer()?,
            user_agent: HeaderValue::try_from(user_agent).unwrap_or(HeaderValue::from_static("dogwatch")),
            host: format!("{}:{}", url.host().unwrap_or_default(), url.port_u16().unwrap_or(443)),
            silence_at: Mutex::default(),
            credentials,
            metrics,
        }))
    }

    pub(crate) fn pool(self: &Arc<Self>) -> Pool {
        Pool {
            client: Mutex::new((self.client(), Moment::now())),
            transport: Arc::clone(self),
            purpose: Purpose::Busy,
        }
    }

    /// A pool for connections that may lie idle. A partition kills those without a sign, and the next
    /// write would spend its whole deadline finding out. So they are dropped when any other request times out.
    pub(crate) fn wary_pool(self: &Arc<Self>) -> Pool {
        Pool { purpose: Purpose::OftenIdle, ..self.pool() }
    }

    fn client(&self) -> Client<Connector, Outgoing> {
        head::pooled()
            .pool_timer(TokioTimer::new())
            .pool_idle_timeout(IDLE_TIMEOUT)
            .build(self.connector.clone())
    }

    /// Tells the API server's audit log under which shard's tenure a write is made.
    pub(crate) fn user_agent_for(&self, shard: Shard, author: Option<&HeaderValue>) -> Option<HeaderValue> {
        let agent = author.unwrap_or(&self.user_agent).as_bytes();
        // The API server takes what comes before the first slash for the field manager. An agent with no slash gets
        // one, or the shard would become part of that name.
        let slash = if agent.contains(&b'/') { "" } else { "/" };
        HeaderValue::from_bytes(&[agent, format!("{slash} shard/{shard}").as_bytes()].concat()).ok()
    }

    pub(crate) fn silence_at(&self) -> Moment {
        *self.silence_at.lock()
    }

    fn note_silence(&self, failure: &Failure) {
        if matches!(failure, Failure::Deadline) {
            *self.silence_at.lock() = Moment::now();
        }
    }

    /// Sends a request through `connection`, with the address and credentials, and waits for the head
    /// of its answer. No body is sent after `deadline`.
    async fn send<S>(
        &self,
        connection: S,
        mut request: Request<Bytes>,
        deadline: Moment,
    ) -> Result<Response<Incoming>, Failure>
    where
        S: Service<Request<Outgoing>, Response = Response<Incoming>, Error: Into<BoxError>, Future: Send>
            + Clone
            + Send
            + 'static,
    {
        let Self { base_uri, headers, credentials, user_agent, host, metrics, .. } = self;
        request.headers_mut().entry(header::USER_AGENT).or_insert_with(|| user_agent.clone());
        // A wrapped operator may bring another account's token. Nothing of ours goes with that, and a refusal of it
        // says nothing about our own credentials.
        let is_ours = !request.headers().contains_key(header::AUTHORIZATION);
        let auth = credentials.layer().filter(|_| is_ours);
        let service = ServiceBuilder::new()
            .layer(base_uri)
            .option_layer(auth.as_deref())
            .option_layer(is_ours.then_some(headers))
            .service(BoxCloneService::new(connection.map_err(Into::<BoxError>::into)));
        let (method, sent) = (request.method().clone(), Moment::now());
        let answer = service.oneshot(Outgoing::by(deadline, request)).boxed();
        let answer = within(deadline, answer).await.and_then(|answer| answer.map_err(Failure::from_error));
        let status = answer.as_ref().ok().map(Response::status);
        let code = status.as_ref().map_or("<error>", StatusCode::as_str);
        metrics.requests.with_label_values(&[code, method.as_str(), host]).inc();
        metrics
            .request_time
            .with_label_values(&[method.as_str(), host])
            .observe(Moment::now().since(sent).as_secs_f64());
        status.filter(|_| is_ours).inspect(|&status| credentials.note_answer(status));
        answer
    }

    /// Sends a request on a connection of its own, which the server may upgrade. Bytes pass in either
    /// direction only while the future that is given to `run` is polled, and dropping that cuts the connection.
    pub(crate) async fn tunnel(
        &self,
        request: Request<Bytes>,
        deadline: Moment,
        run: impl FnOnce(BoxFuture<'static, ()>),
    ) -> Result<Response<Incoming>, Failure> {
        let far = within(deadline, self.connector.clone().oneshot(self.server.clone())).await?;
        let mut far = TokioIo::new(far.map_err(|error| Failure::Connect(root_cause(&*error)))?);
        let (near, mut middle) = tokio::io::duplex(16 << 10);
        run(async move { _ = tokio::io::copy_bidirectional(&mut middle, &mut far).await }.boxed());
        let handshake = head::http1().handshake(TokioIo::new(near)).await;
        let (sender, connection) = handshake.map_err(Failure::from_error)?;
        tokio::spawn(connection.with_upgrades());
        let sender = Arc::new(Mutex::new(sender));
        self.send(
            service_fn(move |request| sender.lock().send_request(for_http1(request))),
            request,
            deadline,
        )
        .await
    }

    /// The API server takes a client certificate before a token. If we have one, a request with any token at all
    /// would get our rights.
    pub(crate) fn can_send_other_credentials(&self) -> bool {
        self.credentials.are_only_a_header()
    }

    /// Why only a restart can make the API server usable again, if that is so.
    pub(crate) fn reason_to_restart(&self) -> Option<&'static str> {
        self.credentials.reason_to_restart()
    }
}

/// Connections that carry nothing else.
pub(crate) struct Pool {
    transport: Arc<Transport>,
    /// The client, and when it was made.
    client: Mutex<(Client<Connector, Outgoing>, Moment)>,
    purpose: Purpose,
}

#[derive(PartialEq)]
enum Purpose {
    Busy,
    OftenIdle,
    SecondTry,
}

impl Pool {
    /// A pool that shares no connection with this one, to repeat a request that is overdue. If the repeat
    /// times out too, the server is slow and the old connections may be sound, so no pool drops any for that.
    pub(crate) fn for_second_try(&self) -> Self {
        Self { purpose: Purpose::SecondTry, ..self.transport.pool() }
    }

    /// When one connection has failed, those that were open at the same time, `suspect`, have probably failed too,
    /// and are dropped. Newer ones stay, or on a slow server each late request would cost a round of handshakes.
    fn forget_connections(&self, suspect: Moment) {
        let mut client = self.client.lock();
        if client.1 <= suspect {
            *client = (self.transport.client(), Moment::now());
        }
    }

    /// Takes in that a request sent at `sent` has failed.
    pub(crate) fn note_failure(&self, failure: &Failure, sent: Moment) {
        self.forget_connections(sent);
        if self.purpose != Purpose::SecondTry {
            self.transport.note_silence(failure);
        }
    }

    /// Sends a request and waits for the head of its answer. No body is sent after `deadline`.
    pub(crate) async fn open(
        &self,
        request: Request<Bytes>,
        deadline: Moment,
    ) -> Result<Response<Incoming>, Failure> {
        if self.purpose == Purpose::OftenIdle {
            self.forget_connections(self.transport.silence_at());
        }
        self.forget_connections(self.transport.credentials.certificate_renewed_at());
        let (client, sent) = (self.client.lock().0.clone(), Moment::now());
        let answer = self.transport.send(client, request, deadline).await;
        match &answer {
            Err(failure) => self.note_failure(failure, sent),
            // This API server may have lost etcd. A new connection can reach another behind the same address.
            Ok(answer) if answer.status() == StatusCode::GATEWAY_TIMEOUT => self.forget_connections(sent),
            Ok(_) => {}
        }
        answer
    }

    /// Sends a request and reads its whole answer, of at most [`PAGE_LIMIT`] bytes, by `deadline`.
    pub(crate) async fn call(
        &self,
        request: Request<Bytes>,
        deadline: Moment,
    ) -> Result<Response<Bytes>, Failure> {
        self.call_up_to(PAGE_LIMIT, request, deadline).await
    }

    /// As [`call`](Self::call), for an answer of at most `limit` bytes.
    pub(crate) async fn call_up_to(
        &self,
        limit: usize,
        request: Request<Bytes>,
        deadline: Moment,
    ) -> Result<Response<Bytes>, Failure> {
        let (head, body) = self.open(request, deadline).await?.into_parts();
        let answered = Moment::now();
        let body = read_body(body, limit, deadline).await;
        body.map(|body| Response::from_parts(head, body))
            .inspect_err(|failure| self.note_failure(failure, answered))
    }
}

/// Waits for `work` until `deadline`, and then a moment more. After a pause or a starved processor
/// the timer fires before the bytes that have long arrived are read, and that is not silence.
pub(crate) async fn within<T>(deadline: Moment, work: impl Future<Output = T>) -> Result<T, Failure> {
    let expiry = async {
        deadline.reached().await;
        for _ in 0..3 {
            tokio::time::sleep(crate::protocol::millis(10)).await;
        }
    };
    tokio::select! {
        biased;
        done = work => Ok(done),
        () = expiry => Err(Failure::Deadline),
    }
}

impl Failure {
    pub(crate) fn from_error(error: impl Into<BoxError>) -> Self {
        let error = error.into();
        // A credential plugin's error quotes its output, which may hold a token.
        if error.is::<kube::client::AuthError>() {
            return Self::Connect("the credentials could not be refreshed".into());
        }
        let root = root_cause(&*error);
        match error.downcast_ref::<hyper_util::client::legacy::Error>() {
            Some(error) if error.is_connect() => Self::Connect(root),
            _ => Self::Broken(root),
        }
    }
}

pub(crate) fn root_cause(error: &(dyn std::error::Error + 'static)) -> String {
    std::iter::successors(Some(error), |cause| cause.source()).last().unwrap_or(error).to_string()
}

/// A JSON request. `path` is built from checked names and encoded queries, so it always parses.
pub(crate) fn request(method: Method, path: &str, body: impl Into<Bytes>) -> Request<Bytes> {
    let mut request = Request::new(body.into());
    if method != Method::GET {
        request.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static("application/json"));
    }
    *request.method_mut() = method;
    *request.uri_mut() = path.parse().unwrap_or_else(|_| http::Uri::from_static("/invalid-path"));
    request
}

/// Whether it impersonates, or has credentials of its own.
pub(crate) fn is_for_another_user<B>(request: &Request<B>) -> bool {
    request.headers().contains_key("impersonate-user")
        || request.headers().contains_key(header::AUTHORIZATION)
}

pub(crate) fn get(path: &str) -> Request<Bytes> {
    request(Method::GET, path, Bytes::new())
}

/// `path?key=value&…`, leaving out empty values.
pub(crate) fn with_query<'a>(path: &str, pairs: impl IntoIterator<Item = (&'a str, &'a str)>) -> String {
    let pairs = pairs.into_iter().filter(|(_, value)| !value.is_empty());
    format!("{path}?{}", form_urlencoded::Serializer::new(String::new()).extend_pairs(pairs).finish())
}

/// HTTP/1.1 has the host in a header, and only the path in the request's line.
fn for_http1<B>(mut request: Request<B>) -> Request<B> {
    let host = request.uri().authority().and_then(|host| HeaderValue::from_str(host.as_str()).ok());
    request.headers_mut().extend(host.map(|host| (header::HOST, host)));
    let path = request.uri().path_and_query().cloned();
    *request.uri_mut() = path.unwrap_or(PathAndQuery::from_static("/")).into();
    request
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn selectors_stay_text_in_a_query() {
        let path = with_query("/api/v1/pods", [("labelSelector", "a in (b,c)&watch=1"), ("continue", "")]);
        assert_eq!(path, "/api/v1/pods?labelSelector=a+in+%28b%2Cc%29%26watch%3D1");
    }
}
