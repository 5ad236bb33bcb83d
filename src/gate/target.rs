//! What a request is aimed at, read from its path.

use http::Method;

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Target {
    pub(crate) group: String,
    pub(crate) version: String,
    /// Empty for a cluster-scoped kind.
    pub(crate) namespace: String,
    pub(crate) plural: String,
    /// Empty for a collection.
    pub(crate) name: String,
    pub(crate) subresource: String,
}

impl Target {
    pub(crate) fn parse(path: &str) -> Self {
        let segments: Vec<_> = path.split('/').filter(|segment| !segment.is_empty()).collect();
        let (group, version, rest) = match segments.as_slice() {
            ["api", version, rest @ ..] => ("", *version, rest),
            ["apis", group, version, rest @ ..] => (*group, *version, rest),
            _ => return Self::default(),
        };
        let (namespace, rest) = match rest {
            ["namespaces", _] | ["namespaces", _, "status" | "finalize"] => ("", rest),
            ["namespaces", namespace, rest @ ..] => (*namespace, rest),
            _ => ("", rest),
        };
        let part = |index: usize| rest.get(index).copied().unwrap_or_default().to_owned();
        let (group, version, namespace) = (group.into(), version.into(), namespace.into());
        Self { group, version, namespace, plural: part(0), name: part(1), subresource: part(2) }
    }

    /// As RBAC's messages spell it: `notebooks.kubeflow.org/status`.
    pub(crate) fn resource(&self) -> String {
        let suffix = |separator: &str, part: &str| {
            if part.is_empty() { String::new() } else { format!("{separator}{part}") }
        };
        format!("{}{}{}", self.plural, suffix(".", &self.group), suffix("/", &self.subresource))
    }

    /// The resource whose watch brings the write.
    pub(super) fn watched_resource(&self) -> String {
        Self { plural: self.plural.clone(), group: self.group.clone(), ..Self::default() }.resource()
    }

    pub(crate) fn collection_path(&self) -> String {
        let Self { group, version, namespace, plural, .. } = self;
        let root = if group.is_empty() { "/api".to_owned() } else { format!("/apis/{group}") };
        let within = if namespace.is_empty() { String::new() } else { format!("/namespaces/{namespace}") };
        format!("{root}/{version}{within}/{plural}")
    }

    pub(super) fn is_event(&self) -> bool {
        self.plural == "events" && matches!(self.group.as_str(), "" | "events.k8s.io")
    }

    /// The RBAC verb of a request that changes something; `None` for one that does not.
    pub(crate) fn write_verb(&self, method: &Method) -> Option<&'static str> {
        // Access and token reviews are questions, although they are posted.
        if matches!(self.group.as_str(), "authorization.k8s.io" | "authentication.k8s.io") {
            return None;
        }
        match *method {
            Method::GET | Method::HEAD | Method::OPTIONS => None,
            Method::PUT => Some("update"),
            Method::PATCH => Some("patch"),
            Method::DELETE if self.name.is_empty() => Some("deletecollection"),
            Method::DELETE => Some("delete"),
            _ => Some("create"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn paths_of_every_shape() {
        for (path, namespace, resource, name) in [
            ("/api/v1/namespaces/a/pods", "a", "pods", ""),
            (
                "/apis/kubeflow.org/v1/namespaces/a/notebooks/n/status",
                "a",
                "notebooks.kubeflow.org/status",
                "n",
            ),
            ("/api/v1/namespaces/a", "", "namespaces", "a"),
            ("/api/v1/namespaces/a/finalize", "", "namespaces/finalize", "a"),
            ("/api/v1/namespaces", "", "namespaces", ""),
            ("/api/v1/nodes/n", "", "nodes", "n"),
            ("/version", "", "", ""),
        ] {
            let target = Target::parse(path);
            assert_eq!(
                (&*target.namespace, &*target.resource(), &*target.name),
                (namespace, resource, name),
                "{path}"
            );
            assert!(resource.is_empty() || path.starts_with(&target.collection_path()), "{path}");
        }
    }
}
