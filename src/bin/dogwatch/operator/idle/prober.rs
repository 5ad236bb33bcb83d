//! Bounded HTTP requests to servers that users control.
//!
//! Requests run in two lanes. The quick lane gives each one a moment; whatever takes longer is asked
//! again in the slow lane, and goes straight there until it is quick again. So servers that hang
//! queue behind one another, and never for long in front of those that answer.

use std::time::Duration;

use reqwest::header::{HeaderValue, LOCATION};
use reqwest::{Client, Response, Url, redirect};
use serde::de::DeserializeOwned;
use tokio::sync::Semaphore;
use tokio::time::{Instant, timeout};
use tracing::Instrument;

use super::neighbours::Neighbours;
use super::{Activity, Observation, Unknown, Witness};

/// How many requests each lane has in flight. Both lanes together stay well inside the usual limit of 1,024
/// open files.
const LANE_WIDTH: usize = 256;
const QUICK: Duration = Duration::from_secs(1);
const MAX_BODY: usize = 1 << 20;
const MAX_REDIRECTS: usize = 3;
/// Keeps Jupyter from counting a request as activity.
const UNTRACKED: &str = "no_track_activity=1";

/// Where a session's server answers.
#[derive(Clone)]
pub struct Target {
    /// Host and optional port, inside the cluster.
    pub authority: String,
    /// The server's base path.
    pub prefix: String,
    /// Jupyter's token, sent as a header.
    pub token: Option<String>,
}

/// The lane that a session's next request takes. Keep it from one check to the next.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Lane {
    #[default]
    Quick,
    Slow,
}

pub struct Prober {
    client: Client,
    via: Option<Url>,
    timeout: Duration,
    quick: Semaphore,
    slow: Semaphore,
    neighbours: Neighbours,
}

impl Prober {
    /// With `via`, every request goes to that base URL in place of its target's authority.
    pub fn new(via: Option<Url>, timeout: Duration) -> reqwest::Result<Self> {
        dogwatch::install_crypto();
        let mut client =
            Client::builder().redirect(redirect::Policy::none()).no_proxy().pool_max_idle_per_host(0);
        if via.as_ref().is_none_or(|via| via.scheme() == "http") {
            // Plain HTTP must work in an image that has no certificate store.
            client = client.tls_certs_only([]);
        }
        let lane = || Semaphore::new(LANE_WIDTH);
        Ok(Self {
            client: client.build()?,
            via,
            timeout,
            quick: lane(),
            slow: lane(),
            neighbours: Neighbours::default(),
        })
    }

    /// Takes in what the probe of a session on `node` found. Only Jupyter's own answer shows that the way there
    /// works: an error may come from this replica's own sidecar.
    pub fn witness(&self, node: &str, seen: &Observation, period: Duration) -> Witness {
        match seen.activity {
            Activity::Unknown(Unknown::Status(_)) if self.via.is_some() => Witness::ThirdParty,
            Activity::Unknown(_) => self.neighbours.witness(node, false, period, seen.at),
            _ => self.neighbours.witness(node, true, period, seen.at),
        }
    }

    /// The host and port that requests for `target` go to.
    pub fn address(&self, target: &Target) -> Option<String> {
        let base = self.base(target)?;
        Some(format!("{}:{}", base.host_str()?, base.port_or_known_default()?))
    }

    /// Reads `<prefix>/api/<endpoint>`, in a way that Jupyter does not count as activity.
    pub async fn get<T: DeserializeOwned>(
        &self,
        target: &Target,
        endpoint: &str,
        lane: &mut Lane,
    ) -> Result<T, Unknown> {
        let span =
            tracing::info_span!("probe", otel.kind = "client", endpoint, outcome = tracing::field::Empty);
        let answer = self.fetch_in_lane(target, endpoint, lane).instrument(span.clone()).await;
        let answer = answer.and_then(|body| serde_json::from_slice(&body).map_err(|_| Unknown::BadJson));
        span.record("outcome", answer.as_ref().map_or_else(Unknown::to_string, |_| "answered".into()));
        answer
    }

    async fn fetch_in_lane(
        &self,
        target: &Target,
        endpoint: &str,
        lane: &mut Lane,
    ) -> Result<Vec<u8>, Unknown> {
        if *lane == Lane::Quick && self.timeout > QUICK {
            let _permit = self.quick.acquire().await;
            if let Ok(answer) = timeout(QUICK, self.fetch(target, endpoint)).await {
                return answer;
            }
        }
        let _permit = self.slow.acquire().await;
        let began = Instant::now();
        let answer = timeout(self.timeout, self.fetch(target, endpoint)).await;
        *lane = if began.elapsed() < QUICK { Lane::Quick } else { Lane::Slow };
        answer.unwrap_or(Err(Unknown::Timeout))
    }

    async fn fetch(&self, target: &Target, endpoint: &str) -> Result<Vec<u8>, Unknown> {
        let base = self.base(target).ok_or(Unknown::BadTarget)?;
        let mut response = self.send(target, url(&base, endpoint).ok_or(Unknown::BadTarget)?).await?;
        for _ in 0..MAX_REDIRECTS {
            let location = response.headers().get(LOCATION).filter(|_| response.status().is_redirection());
            let Some(next) =
                location.and_then(|to| redirect_within(&base, response.url(), to.to_str().ok()?))
            else {
                break;
            };
            response = self.send(target, next).await?;
        }
        read(response).await
    }

    async fn send(&self, target: &Target, url: Url) -> Result<Response, Unknown> {
        let mut request = self.client.get(url);
        if let Some(token) = target.token.as_ref().filter(|token| !token.is_empty()) {
            let mut value =
                HeaderValue::try_from(format!("token {token}")).map_err(|_| Unknown::BadTarget)?;
            value.set_sensitive(true);
            request = request.header(reqwest::header::AUTHORIZATION, value);
        }
        request.send().await.map_err(|_| Unknown::NoConnection)
    }

    /// The URL that everything of the session's lies under. It ends in a slash.
    fn base(&self, target: &Target) -> Option<Url> {
        let mut url = self.via.clone().or_else(|| format!("http://{}", target.authority).parse().ok())?;
        // The prefix comes from the session's user. It is added segment by segment, so that `..` cannot climb
        // out of the base URL and `?` cannot start a query.
        let prefix = target.prefix.split('/').filter(|segment| !segment.is_empty());
        url.path_segments_mut().ok()?.pop_if_empty().extend(prefix).push("");
        Some(url)
    }
}

fn url(base: &Url, endpoint: &str) -> Option<Url> {
    base.join(&format!("api/{endpoint}?{UNTRACKED}")).ok()
}

/// Where a redirect leads, if that is still the session's own server and not its login page. The
/// session's user chooses the location, and the request carries a token and dogwatch's identity.
fn redirect_within(base: &Url, from: &Url, location: &str) -> Option<Url> {
    let mut next = from.join(location).ok()?;
    let rest = next.path().strip_prefix(base.path())?.to_lowercase();
    // A proxy may decode an escape, or drop a parameter, and so make a path that climbs out.
    let is_plain = !rest.contains(['%', ';']);
    let is_login = rest.split('/').any(|segment| {
        ["login", "signin", "sign_in", "oauth", "auth"].iter().any(|word| segment.starts_with(word))
    });
    let is_own = next.origin() == base.origin()
        && (next.username(), next.password()) == (base.username(), base.password());
    if !next.query().is_some_and(|query| query.split('&').any(|pair| pair == UNTRACKED)) {
        let query = next.query().map_or(UNTRACKED.into(), |query| format!("{query}&{UNTRACKED}"));
        next.set_query(Some(&query));
    }
    (is_own && is_plain && !is_login).then_some(next)
}

async fn read(mut response: Response) -> Result<Vec<u8>, Unknown> {
    match response.status().as_u16() {
        200 => {}
        code @ 300..=399 => return Err(Unknown::Redirect(code)),
        code => return Err(Unknown::Status(code)),
    }
    let mut body = Vec::new();
    while let Some(chunk) = response.chunk().await.map_err(|_| Unknown::NoConnection)? {
        if body.len() + chunk.len() > MAX_BODY {
            return Err(Unknown::TooLarge);
        }
        body.extend_from_slice(&chunk);
    }
    Ok(body)
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use axum::Router;
    use axum::routing::get;

    use super::*;

    fn url(via: Option<&str>, prefix: &str) -> String {
        let prober = Prober::new(via.map(|via| via.parse().unwrap()), QUICK).unwrap();
        let target =
            Target { authority: "n.ns.svc.cluster.local".into(), prefix: prefix.into(), token: None };
        super::url(&prober.base(&target).unwrap(), "kernels").unwrap().into()
    }

    #[test]
    fn the_path_is_the_same_with_and_without_a_base_url() {
        let path = "/notebook/ns/n/api/kernels?no_track_activity=1";
        assert_eq!(url(None, "/notebook/ns/n"), format!("http://n.ns.svc.cluster.local{path}"));
        assert_eq!(
            url(Some("http://127.0.0.1:1/p/"), "/notebook/ns/n/"),
            format!("http://127.0.0.1:1/p{path}")
        );
    }

    #[test]
    fn a_users_path_stays_a_path() {
        assert_eq!(
            url(Some("http://127.0.0.1:1/p"), "/../a?b#c"),
            "http://127.0.0.1:1/p/a%3Fb%23c/api/kernels?no_track_activity=1"
        );
    }

    #[test]
    fn a_redirect_is_followed_only_within_the_session() {
        let base: Url = "http://n.ns/notebook/ns/n/".parse().unwrap();
        let follow =
            |to| redirect_within(&base, &super::url(&base, "kernels").unwrap(), to).map(String::from);
        let slashed = "http://n.ns/notebook/ns/n/api/kernels/?no_track_activity=1";
        for to in ["kernels/", "/notebook/ns/n/api/kernels/", slashed] {
            assert_eq!(follow(to).as_deref(), Some(slashed), "{to}");
        }
        for to in [
            "//other/notebook/ns/n/api/kernels",
            "https://n.ns/notebook/ns/n/api/kernels",
            "http://n.ns:81/notebook/ns/n/api/kernels",
            "http://user@n.ns/notebook/ns/n/api/kernels",
            "/notebook/ns/n2/api/kernels",
            "../../m/api/kernels",
            "%2e%2e/%2e%2e/m/api/kernels",
            "..%2f..%2fm/api/kernels",
            "../login?next=x",
            "../oauth2/start",
        ] {
            assert_eq!(follow(to), None, "{to}");
        }
    }

    #[tokio::test]
    async fn servers_that_hang_fill_the_slow_lane_and_hold_up_no_other() {
        let (arrived, mut arrivals) = tokio::sync::watch::channel(0);
        let hang = move || {
            arrived.send_modify(|count| *count += 1);
            std::future::pending::<()>()
        };
        let routes = Router::new().route("/well/api/kernels", get(async || "[]")).fallback(hang);
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let via = format!("http://{}", listener.local_addr().unwrap()).parse().ok();
        tokio::spawn(axum::serve(listener, routes).into_future());

        // No probe times out during this test, so an answer proves that it did not wait for one to.
        let prober = Arc::new(Prober::new(via, Duration::from_secs(3600)).unwrap());
        let probe = |prefix: &str, mut lane| {
            let (prober, target) =
                (prober.clone(), Target { authority: String::new(), prefix: prefix.into(), token: None });
            tokio::spawn(async move { prober.get::<Vec<()>>(&target, "kernels", &mut lane).await })
        };
        let deadline = Duration::from_secs(90);
        let mut hanging: Vec<_> = (0..400).map(|_| probe("hangs", Lane::Slow)).collect();
        timeout(deadline, arrivals.wait_for(|count| *count >= LANE_WIDTH)).await.unwrap().unwrap();
        assert_eq!(timeout(deadline, probe("well", Lane::Quick)).await.unwrap().unwrap(), Ok(Vec::new()));
        assert_eq!(*arrivals.borrow(), LANE_WIDTH);

        // Servers that have only now begun to hang leave the quick lane after a moment, and queue in the slow
        // one.
        hanging.extend((0..100).map(|_| probe("hangs", Lane::Quick)));
        timeout(deadline, arrivals.wait_for(|count| *count > LANE_WIDTH)).await.unwrap().unwrap();
        assert!(timeout(deadline, prober.quick.acquire_many(LANE_WIDTH as u32)).await.is_ok());
        assert!(!hanging.iter().any(|probe| probe.is_finished()));
    }
}
