//! A watch with its cache, and an index of which objects are about which subject, such as a session or a URL.
//! A cache can only list a whole namespace, and to do that for every change takes quadratic time.
//!
//! The index is filled as objects are decoded, so it may name some that the cache does not hold yet, or no
//! longer does. A lookup therefore returns only those that the cache has.

use std::collections::BTreeMap;
use std::ops::Deref;
use std::sync::Arc;
use std::time::Duration;

use dogwatch::{Cache, Ring, Watch, Watchable};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use parking_lot::Mutex;
use tokio::time::Instant;

/// The objects on the first page of a long LIST are decoded long before the cache gets them. So an entry that
/// the cache lacks is dropped only after this long.
const ARRIVAL: Duration = Duration::from_secs(600);

/// By [`key`], the version that was decoded last, and when.
type Entries = BTreeMap<Box<str>, (Box<str>, Instant)>;

#[derive(Clone)]
pub struct Feed<K: Watchable> {
    watch: Watch<K>,
    cache: Cache<K>,
    index: Arc<Mutex<Entries>>,
}

impl<K: Watchable> Deref for Feed<K> {
    type Target = Cache<K>;

    fn deref(&self) -> &Cache<K> {
        &self.cache
    }
}

impl<K: Watchable> Feed<K> {
    pub fn new(ring: &Ring, watch: Watch<K>) -> Self {
        Self { cache: ring.cache(watch.clone()), watch, index: Arc::default() }
    }

    /// `trim` also returns the subjects that the object is about.
    pub fn indexed(ring: &Ring, watch: Watch<K>, trim: fn(&mut K) -> Vec<String>) -> Self {
        let index = Arc::<Mutex<Entries>>::default();
        let entries = index.clone();
        let watch = watch.trim(move |object: &mut K| {
            for subject in trim(object) {
                let version = object.meta().resource_version.as_deref().unwrap_or_default();
                entries.lock().insert(key(&subject, object.meta()), (version.into(), Instant::now()));
            }
        });
        Self { index, ..Self::new(ring, watch) }
    }

    pub fn watch(&self) -> Watch<K> {
        self.watch.clone()
    }

    /// Takes `object` out of the index, unless another version of it has been added since.
    pub fn unindex(&self, subject: &str, object: &ObjectMeta) {
        let (key, mut entries) = (key(subject, object), self.index.lock());
        if entries.get(&key).map(|(version, _)| &**version) == object.resource_version.as_deref() {
            entries.remove(&key);
        }
    }

    pub fn about(&self, namespace: &str, subject: &str) -> Vec<Arc<K>> {
        let keys = keys(&self.index.lock(), &format!("{subject} {namespace}/"), |it| it == namespace);
        keys.iter().filter_map(|key| self.cached(key)).collect()
    }

    /// The objects outside `namespace` whose subject is `path`, or lies above or under it. Each subject
    /// must end in a slash.
    pub fn overlapping(&self, namespace: &str, path: &str) -> Vec<Arc<K>> {
        let keys = overlapping_keys(&self.index.lock(), namespace, path);
        keys.iter().filter_map(|key| self.cached(key)).collect()
    }

    /// Forgets what has left the cache, and the subjects that only an earlier version of an object had.
    pub fn prune(&self) {
        // The feed takes this lock for each object that it decodes. So that the feed is not held up, the lock
        // is released while the cache is asked.
        let mut gone = self.index.lock().clone();
        gone.retain(|key, (version, added)| {
            let is_current = |object: Arc<K>| object.meta().resource_version.as_deref() == Some(version);
            added.elapsed() >= ARRIVAL && !self.cached(key).is_some_and(is_current)
        });
        self.index.lock().retain(|key, entry| gone.get(key) != Some(entry));
    }

    fn cached(&self, key: &str) -> Option<Arc<K>> {
        object_of(key).and_then(|(namespace, name)| self.get(namespace, name))
    }
}

fn overlapping_keys(entries: &Entries, namespace: &str, path: &str) -> Vec<Box<str>> {
    let above = path.match_indices('/').rev().skip(1).map(|(end, _)| format!("{} ", &path[..=end]));
    above.chain([path.into()]).flat_map(|prefix| keys(entries, &prefix, |it| it != namespace)).collect()
}

/// The keys that begin with `prefix`, of objects in a namespace that `is_wanted`.
fn keys(entries: &Entries, prefix: &str, is_wanted: impl Fn(&str) -> bool) -> Vec<Box<str>> {
    let keys = entries.range(Box::from(prefix)..).map(|(key, _)| key);
    let keys = keys.take_while(|key| key.starts_with(prefix));
    keys.filter(|key| object_of(key).is_some_and(|(namespace, _)| is_wanted(namespace))).cloned().collect()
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lookup_of_a_path_finds_only_what_overlaps_it_elsewhere() {
        let paths = ["a/", "a/lab/", "a/lab/api/", "a/lab2/", "b/lab/"];
        let keys = paths.iter().flat_map(|path| [format!("{path} other/"), format!("{path} own/")]);
        let entries = keys.map(|key| (key.into(), ("1".into(), Instant::now()))).collect();
        let found = overlapping_keys(&entries, "own", "a/lab/");
        assert_eq!(found, ["a/ other/", "a/lab/ other/", "a/lab/api/ other/"].map(Box::from));
    }
}
