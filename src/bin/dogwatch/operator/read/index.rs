//! Which objects of a feed are about which subject, such as a session or a URL. A cache can only list a whole
//! namespace, and to do that for every change takes quadratic time.
//!
//! The index is filled as objects are decoded, so it may name some that the cache does not hold yet, or no
//! longer does. A lookup therefore returns only those that the cache has.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use dogwatch::{Cache, Watchable};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use parking_lot::Mutex;
use tokio::time::Instant;

/// The objects on the first page of a long LIST are decoded long before the cache gets them. So an entry that
/// the cache lacks is dropped only after this long.
const ARRIVAL: Duration = Duration::from_secs(600);

/// By [`key`], the version that was decoded last, and when.
type Entries = BTreeMap<Box<str>, (Box<str>, Instant)>;

#[derive(Clone, Default)]
pub struct Index(Arc<Mutex<Entries>>);

impl Index {
    pub fn add(&self, subject: &str, object: &ObjectMeta) {
        let version = object.resource_version.as_deref().unwrap_or_default();
        self.0.lock().insert(key(subject, object), (version.into(), Instant::now()));
    }

    /// Takes `object` out, unless another version of it has been added since.
    pub fn remove(&self, subject: &str, object: &ObjectMeta) {
        let (key, mut entries) = (key(subject, object), self.0.lock());
        if entries.get(&key).map(|(version, _)| &**version) == object.resource_version.as_deref() {
            entries.remove(&key);
        }
    }

    pub fn find<K: Watchable>(&self, cache: &Cache<K>, namespace: &str, subject: &str) -> Vec<Arc<K>> {
        let keys = self.keys(&format!("{subject} {namespace}/"), |it| it == namespace);
        keys.iter().filter_map(|key| cached(cache, key)).collect()
    }

    /// The objects outside `namespace` whose subject is `path`, or lies above or under it. Each subject
    /// must end in a slash.
    pub fn overlapping<K: Watchable>(&self, cache: &Cache<K>, namespace: &str, path: &str) -> Vec<Arc<K>> {
        self.overlapping_keys(namespace, path).iter().filter_map(|key| cached(cache, key)).collect()
    }

    /// Forgets what has left the cache, and the subjects that only an earlier version of an object had.
    pub fn prune<K: Watchable>(&self, cache: &Cache<K>) {
        // The feed takes this lock for each object that it decodes. So that the feed is not held up, the lock
        // is released while the cache is asked.
        let mut gone = self.0.lock().clone();
        gone.retain(|key, (version, added)| {
            let is_current = |object: Arc<K>| object.meta().resource_version.as_deref() == Some(version);
            added.elapsed() >= ARRIVAL && !cached(cache, key).is_some_and(is_current)
        });
        self.0.lock().retain(|key, entry| gone.get(key) != Some(entry));
    }

    fn overlapping_keys(&self, namespace: &str, path: &str) -> Vec<Box<str>> {
        let above = path.match_indices('/').rev().skip(1).map(|(end, _)| format!("{} ", &path[..=end]));
        above.chain([path.into()]).flat_map(|prefix| self.keys(&prefix, |it| it != namespace)).collect()
    }

    /// The keys that begin with `prefix`, of objects in a namespace that `is_wanted`.
    fn keys(&self, prefix: &str, is_wanted: impl Fn(&str) -> bool) -> Vec<Box<str>> {
        let entries = self.0.lock();
        let keys = entries.range(Box::from(prefix)..).map(|(key, _)| key);
        let keys = keys.take_while(|key| key.starts_with(prefix));
        keys.filter(|key| object_of(key).is_some_and(|(namespace, _)| is_wanted(namespace)))
            .cloned()
            .collect()
    }
}

fn key(subject: &str, object: &ObjectMeta) -> Box<str> {
    let [namespace, name] = [&object.namespace, &object.name].map(|text| text.as_deref().unwrap_or_default());
    format!("{subject} {namespace}/{name}").into()
}

/// The namespace and the name in a key. A subject may hold any character, so the key is read from its end.
fn object_of(key: &str) -> Option<(&str, &str)> {
    let (rest, name) = key.rsplit_once('/')?;
    Some((rest.rsplit_once(' ')?.1, name))
}

fn cached<K: Watchable>(cache: &Cache<K>, key: &str) -> Option<Arc<K>> {
    object_of(key).and_then(|(namespace, name)| cache.get(namespace, name))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lookup_of_a_path_finds_only_what_overlaps_it_elsewhere() {
        let index = Index::default();
        let object = |namespace: &str| ObjectMeta { namespace: Some(namespace.into()), ..Default::default() };
        for path in ["a/", "a/lab/", "a/lab/api/", "a/lab2/", "b/lab/"] {
            index.add(path, &object("other"));
            index.add(path, &object("own"));
        }
        let found = index.overlapping_keys("own", "a/lab/");
        assert_eq!(found, ["a/ other/", "a/lab/ other/", "a/lab/api/ other/"].map(Box::from));
    }
}
