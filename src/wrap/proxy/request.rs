//! What one of the operator's requests is for. Pure.

use std::time::Duration;

use bytes::Bytes;
use http::{HeaderMap, HeaderName, Method, Request, header};

use crate::client::is_for_another_user;
use crate::gate::Target;
use crate::gate::call::{Call, Effect, flag, parameter};
use crate::protocol::secs;
use crate::wrap::encoding::{Encoding, PROTOBUF, accepting};
use crate::wrap::instance::View;
use crate::wrap::watched::Watched;
use crate::wrap::watchers::Client;

/// These ask for a WebSocket. The watches that serve one are plain, and must not have them.
const HANDSHAKE_HEADERS: [HeaderName; 6] = [
    header::CONNECTION,
    header::UPGRADE,
    header::SEC_WEBSOCKET_KEY,
    header::SEC_WEBSOCKET_VERSION,
    header::SEC_WEBSOCKET_PROTOCOL,
    header::SEC_WEBSOCKET_EXTENSIONS,
];

pub(super) struct Asked {
    /// Without the headers that concern only the hop from the operator to us, such as its own token.
    pub(super) request: Request<Bytes>,
    pub(super) target: Target,
    pub(super) effect: Effect,
}

#[derive(Debug, PartialEq)]
pub(super) enum Purpose {
    /// About the Lease of its own leader election.
    Election,
    /// A heartbeat of kopf's own election, which it calls peering.
    Peering,
    Watch(Watched),
    List(Watched),
    Write,
    /// An exec, an attach, a port-forward, or a write to a pod or a Service through the API server.
    Connect,
    /// A pod's log over WebSocket.
    UpgradedLog,
    Read,
}

impl Asked {
    pub(super) fn new(mut request: Request<Bytes>) -> Self {
        let headers = request.headers_mut();
        let ours = [header::HOST, header::TRANSFER_ENCODING, header::EXPECT, header::TE];
        let hop = (!headers.contains_key(header::UPGRADE)).then_some(header::CONNECTION);
        ours.into_iter().chain(hop).for_each(|name| _ = headers.remove(name));
        let Call { target, effect, .. } = Call::of(&request);
        Self { request, target, effect }
    }

    fn query(&self) -> &str {
        self.request.uri().query().unwrap_or_default()
    }

    pub(super) fn parameter(&self, name: &str) -> String {
        parameter(self.query(), name)
    }

    pub(super) fn flag(&self, name: &str) -> bool {
        flag(self.query(), name)
    }

    pub(super) fn header(&self, name: HeaderName) -> &str {
        self.request.headers().get(name).and_then(|it| it.to_str().ok()).unwrap_or_default()
    }

    /// client-go marks the requests of its election in their User-Agent. Other clients need the flag.
    pub(super) fn is_for_election(&self, election_lease: Option<&str>) -> bool {
        self.header(header::USER_AGENT).ends_with("/leader-election")
            || election_lease == Some(&self.target.name)
    }

    pub(super) fn purpose(&self, election_lease: Option<&str>) -> Purpose {
        let Self { request, target, .. } = self;
        // Only the API server can tell whether other credentials are good, so nothing is answered here for them.
        let is_own = !request.headers().contains_key(header::AUTHORIZATION);
        let is_election = is_own && self.is_for_election(election_lease);
        match (&*target.group, &*target.plural) {
            _ if self.effect == Effect::Connect => Purpose::Connect,
            _ if self.effect == Effect::Stream && self.wants_websocket() => Purpose::UpgradedLog,
            ("coordination.k8s.io", "leases") if is_election && !target.name.is_empty() => Purpose::Election,
            ("kopf.dev" | "zalando.org", "clusterkopfpeerings" | "kopfpeerings")
                if is_own && request.method() == Method::PATCH && self.client() == Client::Kopf =>
            {
                Purpose::Peering
            }
            _ => match (self.effect, self.watched().filter(|_| request.method() == Method::GET)) {
                (Effect::Write, _) => Purpose::Write,
                (Effect::Watch, Some(watched)) => Purpose::Watch(watched),
                (Effect::List, Some(watched)) => Purpose::List(watched),
                _ => Purpose::Read,
            },
        }
    }

    /// The older form of a watch can name one object in its path, which the newer does with a selector.
    fn watched(&self) -> Option<Watched> {
        if self.effect != Effect::Watch || self.target.name.is_empty() {
            return Watched::new(&self.target, self.query());
        }
        let query = format!("fieldSelector=metadata.name%3D{}&{}", self.target.name, self.query());
        Watched::new(&Target { name: String::new(), ..self.target.clone() }, &query)
    }

    pub(super) fn client(&self) -> Client {
        let agent = self.header(header::USER_AGENT);
        // Informers reopen a watch that we end early, and are known by a time-out from this range. A plain
        // loop in Python may use such a time-out too, but exits when its watch ends, so it never counts.
        // Nor does fabric8, which waits a second before it comes back.
        let is_informer = self.flag("allowWatchBookmarks")
            && self.timeout().is_some_and(|it| (secs(300)..=secs(600)).contains(&it))
            && !agent.to_ascii_lowercase().contains("python")
            && !agent.starts_with("fabric8")
            && !self.wants_websocket();
        match agent.starts_with("kopf/") {
            true => Client::Kopf,
            false if is_informer => Client::Informer,
            false => Client::Other,
        }
    }

    pub(super) fn timeout(&self) -> Option<Duration> {
        self.parameter("timeoutSeconds").parse().ok().filter(|&it: &u32| it > 0).map(|it| secs(it.into()))
    }

    /// Such a request has another user's rights. A standby, which probes with its own, could not prove it.
    pub(super) fn is_impersonating(&self) -> bool {
        is_for_another_user(&self.request)
    }

    /// The encoding that the operator prefers.
    pub(super) fn encoding(&self) -> Encoding {
        let is_protobuf = self.header(header::ACCEPT).starts_with(PROTOBUF) && !self.wants_table();
        if is_protobuf { Encoding::Protobuf } else { Encoding::Json }
    }

    pub(super) fn wants_websocket(&self) -> bool {
        self.header(header::UPGRADE).eq_ignore_ascii_case("websocket")
    }

    pub(super) fn wants_table(&self) -> bool {
        self.header(header::ACCEPT).contains("as=Table")
    }

    /// The collection, with the parameter that says how much of an object a table's row holds. A row without its
    /// object does not say whose it is, so a sharded operator gets the metadata all the same.
    pub(super) fn source(&self, watched: &Watched, view: &View) -> Watched {
        let included = Some(self.parameter("includeObject")).filter(|it| it != "None" || !view.is_sharded());
        watched.with(&[("includeObject", &included.unwrap_or_default())])
    }

    /// Its headers, asking for a watch's events, or else a list.
    pub(super) fn headers(&self, encoding: Encoding, of_list: bool) -> HeaderMap {
        let as_type = if of_list { "PartialObjectMetadataList" } else { "PartialObjectMetadata" };
        let is_metadata = self.header(header::ACCEPT).contains("as=PartialObjectMetadata");
        let as_type = if self.wants_table() { Some("Table") } else { is_metadata.then_some(as_type) };
        let mut headers = self.request.headers().clone();
        HANDSHAKE_HEADERS.into_iter().for_each(|name| _ = headers.remove(name));
        accepting(headers, encoding, as_type)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn asked(line: &str, agent: &str) -> Asked {
        let (method, uri) = line.split_once(' ').unwrap();
        Asked::new(
            Request::builder()
                .method(method)
                .uri(uri)
                .header("user-agent", agent)
                .body(Bytes::new())
                .unwrap(),
        )
    }

    #[test]
    fn each_request_goes_its_way() {
        let watched = |url| Watched::parse(url).unwrap();
        let (go, elector, kopf) = (
            "manager/v0.0.0",
            "manager/v0.0.0 (linux/amd64) kubernetes/$Format/leader-election",
            "kopf/1.36",
        );
        let lease =
            |method, name| format!("{method} /apis/coordination.k8s.io/v1/namespaces/a/leases/{name}");
        for (line, agent, purpose) in [
            ("GET /apis", go, Purpose::Read),
            ("GET /api/v1/namespaces/a/pods/x/log?follow=true", go, Purpose::Read),
            ("GET /api/v1/pods?watch=false&limit=5", go, Purpose::List(watched("/api/v1/pods?"))),
            ("GET /api/v1/pods?watch=True", go, Purpose::Watch(watched("/api/v1/pods?"))),
            (
                "GET /api/v1/watch/namespaces/a/pods",
                go,
                Purpose::Watch(watched("/api/v1/namespaces/a/pods?")),
            ),
            (
                "GET /api/v1/watch/nodes/n",
                go,
                Purpose::Watch(watched("/api/v1/nodes?fieldSelector=metadata.name=n")),
            ),
            ("DELETE /api/v1/namespaces/a/pods?dryRun=All", go, Purpose::Write),
            ("POST /api/v1/namespaces/a/pods?dryRun=", go, Purpose::Write),
            ("POST /api/v1/namespaces/a/pods?dryRun=All", go, Purpose::Read),
            ("POST /apis/authorization.k8s.io/v1/subjectaccessreviews", go, Purpose::Read),
            ("POST /api/v1/namespaces/a/services/x/proxy/reload", go, Purpose::Connect),
            (&lease("PUT", "x"), elector, Purpose::Election),
            (&lease("GET", "named"), go, Purpose::Election),
            (&lease("PUT", "x"), go, Purpose::Write),
            ("PATCH /apis/kopf.dev/v1/clusterkopfpeerings/default", kopf, Purpose::Peering),
            ("PATCH /apis/kopf.dev/v1/clusterkopfpeerings/default", go, Purpose::Write),
        ] {
            assert_eq!(asked(line, agent).purpose(Some("named")), purpose, "{line}");
        }
    }

    #[test]
    fn only_clients_that_reopen_their_watches_are_recognised() {
        for (query, agent, client) in [
            ("", "kopf/1.45", Client::Kopf),
            ("allowWatchBookmarks=true&timeoutSeconds=423", "manager/v0", Client::Informer),
            ("allowWatchBookmarks=True&timeoutSeconds=300", "OpenAPI-Generator/36/python", Client::Other),
            ("allowWatchBookmarks=true&timeoutSeconds=290", "", Client::Other),
            ("allowWatchBookmarks=true&timeoutSeconds=423", "fabric8-kubernetes-client/7.6", Client::Other),
            ("timeoutSeconds=423", "manager/v0", Client::Other),
        ] {
            assert_eq!(
                asked(&format!("GET /api/v1/pods?watch=1&{query}"), agent).client(),
                client,
                "{query}"
            );
        }
    }
}
