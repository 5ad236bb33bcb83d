//! What a request is aimed at, read from its path.

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};

/// What cannot stand as it is in a path or a query. No valid namespace or resource has any of these.
const RESERVED: &AsciiSet =
    &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b':').remove(b'/');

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
        Self::parse_with_watch(path).0
    }

    /// Also says whether the path has the older form of a watch, such as `/api/v1/watch/pods`.
    pub(super) fn parse_with_watch(path: &str) -> (Self, bool) {
        // The API server decodes a path before it splits it, so `%65xec` is an exec.
        let path = utf8_percent_encode(&percent_decode_str(path).decode_utf8_lossy(), RESERVED).to_string();
        let segments: Vec<_> = path.split('/').filter(|segment| !segment.is_empty()).collect();
        let (group, version, rest) = match segments.as_slice() {
            ["api", version, rest @ ..] => ("", *version, rest),
            ["apis", group, version, rest @ ..] => (*group, *version, rest),
            _ => return Default::default(),
        };
        let (rest, is_watch) = rest.strip_prefix(&["watch"]).map_or((rest, false), |rest| (rest, true));
        let (namespace, rest) = match rest {
            ["namespaces", _] | ["namespaces", _, "status" | "finalize"] => ("", rest),
            ["namespaces", namespace, rest @ ..] => (*namespace, rest),
            _ => ("", rest),
        };
        let part = |index: usize| rest.get(index).copied().unwrap_or_default().to_owned();
        let (group, version, namespace) = (group.into(), version.into(), namespace.into());
        (Self { group, version, namespace, plural: part(0), name: part(1), subresource: part(2) }, is_watch)
    }

    /// As RBAC's messages spell it: `notebooks.kubeflow.org/status`.
    pub(crate) fn resource(&self) -> String {
        let suffix = |separator: &str, part: &str| {
            if part.is_empty() { String::new() } else { format!("{separator}{part}") }
        };
        format!("{}{}{}", self.plural, suffix(".", &self.group), suffix("/", &self.subresource))
    }

    /// A write to a subresource, such as the status, shows in the watch of the object itself.
    pub(super) fn watched_resource(&self) -> String {
        Self { plural: self.plural.clone(), group: self.group.clone(), ..Self::default() }.resource()
    }

    pub(crate) fn collection_path(&self) -> String {
        let Self { group, version, namespace, plural, .. } = self;
        let root = if group.is_empty() { "/api".to_owned() } else { format!("/apis/{group}") };
        let within = if namespace.is_empty() { String::new() } else { format!("/namespaces/{namespace}") };
        format!("{root}/{version}{within}/{plural}")
    }

    pub(crate) fn is_event(&self) -> bool {
        self.plural == "events" && matches!(self.group.as_str(), "" | "events.k8s.io")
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
