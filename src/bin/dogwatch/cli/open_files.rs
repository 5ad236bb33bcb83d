//! The limit on open files, which each connection counts against.

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tracing::warn;

use crate::operator::text::report::Right;

/// For the admin port, Leases, writes, probes of sessions and the process itself.
const SPARE: usize = 256;

/// The soft limit; `None` if there is none.
pub fn limit() -> Option<u64> {
    getrlimit(Resource::Nofile).current
}

pub fn set_limit(current: Option<u64>) -> std::io::Result<()> {
    Ok(setrlimit(Resource::Nofile, Rlimit { current, ..getrlimit(Resource::Nofile) })?)
}

/// Raises the soft limit to the hard one, as Go programs do, and returns the limit in force.
pub fn raise_limit() -> Option<u64> {
    // macOS refuses "unlimited", and the limit then stays as it was.
    let _ = set_limit(getrlimit(Resource::Nofile).maximum);
    limit()
}

/// A replica whose peers are all down watches every listed namespace. Warns if `limit` is too low for that.
pub fn warn_if_short(limit: Option<u64>, namespaces: usize, rights: &[Right]) {
    let watched = rights.iter().filter(|right| right.verbs.contains(&"watch"));
    // Events and Ingresses have up to two feeds.
    let feeds = namespaces
        * watched.map(|it| if matches!(it.resource, "events" | "ingresses") { 2 } else { 1 }).sum::<usize>();
    let needed = feeds + SPARE;
    if let Some(limit) = limit.filter(|&limit| namespaces > 0 && limit < needed as u64) {
        warn!(
            limit,
            needed,
            namespaces,
            "the limit on open files may be too low: if the API server is reached without HTTP/2, each feed \
             takes a connection; raise the hard limit, or use --namespace-selector"
        );
    }
}
