//! Which shard a namespace belongs to. This is a stored format: it can never change.

use sha2::{Digest, Sha256};

pub(crate) type Shard = u16;

pub(crate) const MOST_SHARDS: u16 = 256;

/// The shard of a namespace, or of a cluster-scoped object's name, in a ring of `shards` shards:
/// the first eight bytes of its SHA-256, big-endian, modulo the count.
///
/// ```
/// assert_eq!(dogwatch::shard_of("default", 12), 1);
/// ```
#[must_use]
pub fn shard_of(namespace: &str, shards: u16) -> u16 {
    (hash_of(namespace) % u64::from(shards.max(1))) as u16
}

pub(crate) fn hash_of(name: &str) -> u64 {
    Sha256::digest(name.as_bytes()).iter().take(8).fold(0, |hash: u64, &byte| hash << 8 | u64::from(byte))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The expected values come from Python's hashlib.
    #[test]
    fn the_shard_function_is_frozen() {
        let names = ["default", "kube-system", "kubeflow-user-example-com", "team-07", ""];
        assert_eq!(names.map(|name| shard_of(name, 12)), [1, 1, 4, 1, 4]);
        assert_eq!(names.map(|name| shard_of(name, 97)), [21, 10, 72, 60, 46]);
    }
}
