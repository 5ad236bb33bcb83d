//! What a request to the API server does. The gate, `wrap` and the testbed's proxy all go by this, and it
//! follows the API server's own reading. Pure.

use http::{Method, Request, Uri, header};

use super::Target;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Effect {
    /// Of one object or of discovery. Access and token reviews are reads too, although they are posted.
    Read,
    List,
    Watch,
    /// A read that lasts for as long as its caller likes: a pod's log, or a GET through the server's proxy.
    Stream,
    /// A write that passes admission and is not stored.
    DryRun,
    Write,
    /// It reaches into a pod, Service or node, where it can change anything: an exec, an attach, a
    /// port-forward, or any request but a plain GET through the server's proxy.
    Connect,
}

#[derive(Clone, Debug)]
pub(crate) struct Call {
    pub(crate) target: Target,
    /// As RBAC and the audit log name it.
    pub(crate) verb: &'static str,
    pub(crate) effect: Effect,
}

impl Call {
    pub(crate) fn of<B>(request: &Request<B>) -> Self {
        Self::new(request.method(), request.uri(), request.headers().contains_key(header::UPGRADE))
    }

    pub(crate) fn new(method: &Method, uri: &Uri, is_upgrade: bool) -> Self {
        let (target, has_watch_path) = Target::parse_with_watch(uri.path());
        let query = uri.query().unwrap_or_default();
        let is_collection = target.name.is_empty() && !target.plural.is_empty();
        let verb = match *method {
            _ if has_watch_path => "watch",
            Method::GET | Method::HEAD if is_collection && flag(query, "watch") => "watch",
            Method::GET | Method::HEAD if is_collection => "list",
            Method::GET | Method::HEAD | Method::OPTIONS => "get",
            Method::PUT => "update",
            Method::PATCH => "patch",
            Method::DELETE if is_collection => "deletecollection",
            Method::DELETE => "delete",
            _ => "create",
        };
        let effect = match (verb, &*target.subresource) {
            // WebSocket clients begin an exec with a GET, so the method says nothing here.
            (_, "exec" | "attach" | "portforward") => Effect::Connect,
            (_, "proxy") if !method.is_safe() => Effect::Connect,
            ("watch", _) if method.is_safe() => Effect::Watch,
            ("list", _) => Effect::List,
            ("get", "log") => Effect::Stream,
            // Extensions have their own ways in, such as the console of a virtual machine.
            _ if is_upgrade => Effect::Connect,
            ("get", "proxy") => Effect::Stream,
            ("get", _) => Effect::Read,
            _ if matches!(&*target.group, "authorization.k8s.io" | "authentication.k8s.io") => Effect::Read,
            // A delete that has a body takes its options from there, and ignores those in the query.
            ("create" | "update" | "patch", _) if parameter(query, "dryRun") == "All" => Effect::DryRun,
            _ => Effect::Write,
        };
        Self { target, verb, effect }
    }
}

fn first(query: &str, name: &str) -> Option<String> {
    form_urlencoded::parse(query.as_bytes()).find(|(key, _)| key == name).map(|(_, value)| value.into_owned())
}

/// Empty if it is missing. Of several with one name, the API server takes the first.
pub(crate) fn parameter(query: &str, name: &str) -> String {
    first(query, name).unwrap_or_default()
}

/// To the API server every value but `0` and `false` is true, such as Python's `True`, or an empty one.
pub(crate) fn flag(query: &str, name: &str) -> bool {
    first(query, name).is_some_and(|value| value != "0" && !value.eq_ignore_ascii_case("false"))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `tests/testbed` compares the verbs and targets with a real API server's.
    #[test]
    fn each_request_has_its_effect() {
        for (line, effect) in [
            ("GET /apis?watch=1", Effect::Read),
            ("GET pods/x?watch=1", Effect::Read),
            ("GET pods?watch=False&watch=1", Effect::List),
            ("GET pods?watch", Effect::Watch),
            ("UPGRADE pods?watch=1", Effect::Watch),
            ("GET /api/v1/watch/nodes/n", Effect::Watch),
            ("POST /api/v1/watch/nodes", Effect::Write),
            ("GET pods/x/log?follow=true", Effect::Stream),
            ("UPGRADE pods/x/log", Effect::Stream),
            ("GET services/x/proxy/metrics", Effect::Stream),
            ("POST services/x/proxy/reload?dryRun=All", Effect::Connect),
            ("UPGRADE services/x/proxy/socket", Effect::Connect),
            ("GET pods/x/exec", Effect::Connect),
            ("GET pods/x%2F%61ttach", Effect::Connect),
            ("UPGRADE /apis/example.com/v1/namespaces/a/machines/x/console", Effect::Connect),
            ("POST /apis/authorization.k8s.io/v1/subjectaccessreviews", Effect::Read),
            ("POST pods?dryRun=All", Effect::DryRun),
            ("POST pods?dryRun=", Effect::Write),
            ("DELETE pods/x?dryRun=All", Effect::Write),
            ("PUT /debug/flags/v", Effect::Write),
        ] {
            let (method, path) = line.split_once(' ').unwrap();
            let within = if path.starts_with('/') { "" } else { "/api/v1/namespaces/a/" };
            let request = Request::builder().uri(format!("{within}{path}"));
            let request = match method {
                "UPGRADE" => request.header(header::UPGRADE, "websocket"),
                method => request.method(method),
            };
            assert_eq!(Call::of(&request.body(()).unwrap()).effect, effect, "{line}");
        }
    }
}
