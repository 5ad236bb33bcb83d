//! Which objects of a feed are about which session. A cache can only list a whole namespace, and to do that
//! for every change takes quadratic time.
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

/// By `namespace/subject/name`, the version that was decoded last, and when.
type Entries = BTreeMap<Box<str>, (Box<str>, Instant)>;

#[derive(Clone, Default)]
pub struct Index(Arc<Mutex<Entries>>);

impl Index {
    pub fn add(&self, subject: &str, object: &ObjectMeta) {
        let version = object.resource_version.as_deref().unwrap_or_default();
        if !subject.contains('/') {
            self.0.lock().insert(key(subject, object), (version.into(), Instant::now()));
        }
    }

    /// Takes `object` out, unless another version of it has been added since.
    pub fn remove(&self, subject: &str, object: &ObjectMeta) {
        let (key, mut entries) = (key(subject, object), self.0.lock());
        if entries.get(&key).map(|(version, _)| &**version) == object.resource_version.as_deref() {
            entries.remove(&key);
        }
    }

    pub fn find<K: Watchable>(&self, cache: &Cache<K>, namespace: &str, subject: &str) -> Vec<Arc<K>> {
        let prefix: Box<str> = format!("{namespace}/{subject}/").into();
        let names: Vec<_> = {
            let entries = self.0.lock();
            let names = entries.range(prefix.clone()..).map_while(|(key, _)| key.strip_prefix(&*prefix));
            names.map(str::to_owned).collect()
        };
        names.iter().filter_map(|name| cache.get(namespace, name)).collect()
    }

    /// Forgets what has left the cache.
    pub fn prune<K: Watchable>(&self, cache: &Cache<K>) {
        // The feed takes this lock for each object that it decodes. So that the feed is not held up, the lock
        // is released while the cache is asked.
        let is_old = |added: &Instant| added.elapsed() >= ARRIVAL;
        let mut gone: Vec<_> = self
            .0
            .lock()
            .iter()
            .filter(|(_, (_, added))| is_old(added))
            .map(|(key, _)| key.clone())
            .collect();
        gone.retain(|key| {
            let mut parts = key.splitn(3, '/');
            parts.next().zip(parts.nth(1)).and_then(|(namespace, name)| cache.get(namespace, name)).is_none()
        });
        let mut entries = self.0.lock();
        for key in gone {
            if entries.get(&key).is_some_and(|(_, added)| is_old(added)) {
                entries.remove(&key);
            }
        }
    }
}

fn key(subject: &str, object: &ObjectMeta) -> Box<str> {
    let [namespace, name] = [&object.namespace, &object.name].map(|text| text.as_deref().unwrap_or_default());
    format!("{namespace}/{subject}/{name}").into()
}
