//! What a request asks of the API server, and how a test picks some requests out.

use http::{Method, Uri};

use crate::gate::Target;
use crate::gate::call::{Call, parameter};

pub(super) const WRITE_VERBS: [&str; 5] = ["create", "update", "patch", "delete", "deletecollection"];

/// A request in the terms that RBAC uses. What does not apply is empty.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Attributes {
    pub(super) verb: String,
    pub(super) group: String,
    pub(super) resource: String,
    pub(super) subresource: String,
    pub(super) namespace: String,
    pub(super) name: String,
    /// Only for a request that names no resource.
    pub(super) path: String,
}

impl Attributes {
    pub(super) fn of(method: &Method, uri: &Uri) -> Self {
        let Call { target, verb, .. } = Call::new(method, uri, false);
        let Target { group, mut namespace, plural: resource, mut name, subresource, .. } = target;
        if resource.is_empty() {
            let (verb, path) = (method.as_str().to_lowercase(), uri.path().to_owned());
            return Self { verb, path, ..Self::default() };
        }
        // The API server counts a Namespace as being inside itself.
        if resource == "namespaces" {
            namespace.clone_from(&name);
        }
        // It counts a list or watch of one name as a request for that object.
        let selector = parameter(uri.query().unwrap_or_default(), "fieldSelector");
        let selected = selector.split(',').find_map(|term| term.strip_prefix("metadata.name="));
        if let Some(selected) = selected.filter(|_| name.is_empty()) {
            name = selected.to_owned();
        }
        Self { verb: verb.to_owned(), group, resource, subresource, namespace, name, path: String::new() }
    }

    fn is_discovery(&self) -> bool {
        matches!(self.path.split('/').nth(1), Some("api" | "apis"))
    }

    pub(super) fn is_watch(&self) -> bool {
        self.verb == "watch"
    }

    /// `pods`, or `pods/status`.
    pub(super) fn full_resource(&self) -> String {
        match self.subresource.as_str() {
            "" => self.resource.clone(),
            subresource => format!("{}/{subresource}", self.resource),
        }
    }
}

/// Selects requests: to inject a fault into them, to count them, or to read them from the audit log.
///
/// ```
/// # use dogwatch::testbed::Requests;
/// let pod_watches = Requests::watches().resource("pods").namespace("team-a");
/// let next_renewal = Requests::verb("update").resource("leases").times(1);
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[must_use]
pub struct Requests {
    verbs: Option<Vec<String>>,
    resource: Option<String>,
    namespace: Option<String>,
    name: Option<String>,
    path: Option<String>,
    discovery: bool,
    except_leases: bool,
    pub(super) times: Option<u64>,
    pub(super) spared_percent: u8,
}

impl Requests {
    /// Every request, discovery included.
    pub fn all() -> Self {
        Self::default()
    }

    /// Questions about which kinds are served: `/api`, `/apis`, and each group and version below them.
    pub fn discovery() -> Self {
        Self { discovery: true, ..Self::all() }
    }

    /// Watches.
    pub fn watches() -> Self {
        Self::verb("watch")
    }

    /// Lists, one for each page.
    pub fn lists() -> Self {
        Self::verb("list")
    }

    /// Creates, updates, patches and deletes.
    pub fn writes() -> Self {
        Self::verbs(WRITE_VERBS)
    }

    /// Requests with this RBAC verb, such as `get` or `create`.
    pub fn verb(verb: impl Into<String>) -> Self {
        Self::verbs([verb])
    }

    /// Requests with any of these RBAC verbs.
    pub fn verbs(verbs: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { verbs: Some(verbs.into_iter().map(Into::into).collect()), ..Self::all() }
    }

    /// Only this resource, in any group: `pods` with its subresources, or just `pods/status`.
    pub fn resource(mut self, plural: impl Into<String>) -> Self {
        self.resource = Some(plural.into());
        self
    }

    /// Only requests addressed to this namespace. A cluster-wide list or watch is addressed to none.
    pub fn namespace(mut self, namespace: impl Into<String>) -> Self {
        self.namespace = Some(namespace.into());
        self
    }

    /// Only requests for the object of this name. A proxy sees no name in a create.
    pub fn name(mut self, name: impl Into<String>) -> Self {
        self.name = Some(name.into());
        self
    }

    /// Only this path, which names no resource: `/apis/apps/v1`, say, or `/version`.
    pub fn path(mut self, path: impl Into<String>) -> Self {
        self.path = Some(path.into());
        self
    }

    /// Spares Leases, so that a replica can go on renewing while the rest is broken.
    pub fn except_leases(mut self) -> Self {
        self.except_leases = true;
        self
    }

    /// Lets a fault strike this many times and no more. Counts and the audit log ignore it.
    pub fn times(mut self, times: u64) -> Self {
        self.times = Some(times);
        self
    }

    /// Lets a fault strike this share of the requests, picked by a pseudo-random sequence that is the
    /// same in every run. From 100 up, that is all of them. Counts and the audit log ignore it.
    pub fn percent(mut self, percent: u8) -> Self {
        self.spared_percent = 100_u8.saturating_sub(percent);
        self
    }

    pub(super) fn matches(&self, request: &Attributes) -> bool {
        self.verbs.as_ref().is_none_or(|verbs| verbs.contains(&request.verb))
            && self.resource.as_ref().is_none_or(|r| *r == request.resource || *r == request.full_resource())
            && self.namespace.as_ref().is_none_or(|namespace| *namespace == request.namespace)
            && self.name.as_ref().is_none_or(|name| *name == request.name)
            && self.path.as_ref().is_none_or(|path| *path == request.path)
            && (!self.discovery || request.is_discovery())
            && !(self.except_leases && request.resource == "leases")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(line: &str) -> Attributes {
        let (method, uri) = line.split_once(' ').unwrap();
        Attributes::of(&method.parse().unwrap(), &uri.parse().unwrap())
    }

    #[test]
    fn requests_are_read_as_rbac_reads_them() {
        for (line, expected) in [
            ("GET /api/v1/pods?watch=true", "watch||pods||"),
            ("GET /api/v1/pods?&watch=1&timeoutSeconds=4", "watch||pods||"),
            ("GET /api/v1/pods?watch=false", "list||pods||"),
            ("GET /api/v1/pods?labelSelector=watch%3Dtrue", "list||pods||"),
            ("GET /api/v1/pods?fieldSelector=a%3Db,metadata.name%3Dp", "list||pods||p"),
            ("GET /api/v1/namespaces", "list||namespaces||"),
            ("GET /api/v1/namespaces/a", "get||namespaces|a|a"),
            ("PUT /api/v1/namespaces/a/finalize", "update||namespaces/finalize|a|a"),
            ("POST /api/v1/namespaces/a/pods?", "create||pods|a|"),
            ("DELETE /api/v1/namespaces/a/pods", "deletecollection||pods|a|"),
            ("DELETE /api/v1/namespaces/a/pods/p", "delete||pods|a|p"),
            ("PATCH /apis/apps/v1/namespaces/a/statefulsets/s/status", "patch|apps|statefulsets/status|a|s"),
            ("GET /apis/apps/v1", "get||||"),
            ("GET /version?watch=true", "get||||"),
        ] {
            let request = parse(line);
            let Attributes { verb, group, namespace, name, .. } = &request;
            assert_eq!(format!("{verb}|{group}|{}|{namespace}|{name}", request.full_resource()), expected);
        }
    }

    #[test]
    fn every_part_of_a_selector_narrows_it() {
        let status = parse("PATCH /api/v1/namespaces/a/pods/p/status");
        for resource in ["pods", "pods/status"] {
            assert!(
                Requests::writes()
                    .resource(resource)
                    .namespace("a")
                    .name("p")
                    .except_leases()
                    .matches(&status)
            );
        }
        for other in [
            Requests::lists(),
            Requests::verbs([""; 0]),
            Requests::all().resource("pods/exec"),
            Requests::all().namespace("b"),
            Requests::all().name("q"),
            Requests::discovery(),
        ] {
            assert!(!other.matches(&status), "{other:?}");
        }
        let apps = parse("GET /apis/apps/v1?timeout=32s");
        assert!(Requests::discovery().path("/apis/apps/v1").matches(&apps));
        assert!(!Requests::discovery().path("/apis/apps").matches(&apps));
        assert!(!Requests::discovery().matches(&parse("GET /version")));
        let renewal = parse("PUT /apis/coordination.k8s.io/v1/namespaces/a/leases/l");
        assert!(Requests::writes().matches(&renewal));
        assert!(!Requests::writes().except_leases().matches(&renewal));
    }
}
