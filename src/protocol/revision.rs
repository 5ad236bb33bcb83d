//! resourceVersions as numbers, so that two of one kind can be compared.

/// Zero if the resourceVersion is not a number, as on some aggregated API servers.
pub(crate) type Revision = u64;

pub(crate) fn revision(resource_version: &str) -> Revision {
    resource_version.parse().unwrap_or(0)
}
