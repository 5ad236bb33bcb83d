//! One shard's part of one feed's objects. Pure.
//!
//! A partition can be filled by a LIST while its feed's watch runs on, so warming a shard never
//! holds up the shards already served. The two are reconciled by resourceVersion.

use std::any::Any;
use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::sync::Arc;

use crate::protocol::{Revision, shard_of};

pub(crate) type Object = Arc<dyn Any + Send + Sync>;

/// An object, or why it does not fit its type.
pub(crate) type Decoded = Result<Object, Arc<str>>;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Key {
    /// Empty for a cluster-scoped object.
    pub(crate) namespace: Arc<str>,
    pub(crate) name: Arc<str>,
}

impl Key {
    pub(crate) fn new(namespace: &str, name: &str) -> Self {
        Self { namespace: namespace.into(), name: name.into() }
    }

    pub(crate) fn home(&self) -> &str {
        home(&self.namespace, &self.name)
    }
}

impl fmt::Display for Key {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let slash = if self.namespace.is_empty() { "" } else { "/" };
        write!(out, "{}{slash}{}", self.namespace, self.name)
    }
}

/// The name that is hashed to find an object's shard: its namespace, or its own name if it has none.
pub(crate) fn home<'a>(namespace: &'a str, name: &'a str) -> &'a str {
    if namespace.is_empty() { name } else { namespace }
}

#[derive(Clone)]
pub(crate) struct Entry {
    pub(crate) revision: Revision,
    pub(crate) decoded: Decoded,
    /// It came from the reply to a write, and the watch has not caught up with it.
    is_ahead: bool,
}

impl Entry {
    pub(crate) fn new(revision: Revision, decoded: Decoded) -> Self {
        Self { revision, decoded, is_ahead: false }
    }
}

pub(crate) struct Change {
    pub(crate) key: Key,
    pub(crate) old: Option<Object>,
    pub(crate) new: Option<Object>,
    pub(crate) origin: Origin,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Origin {
    /// The object went from `old` to `new`.
    Update,
    /// Nothing is known to have changed. The shard's first LIST has found the object.
    FirstList,
    /// Someone else's write made the object `old`. The cache never held that, because the reply to a later
    /// write of ours arrived first and made it `new`.
    Overtaken,
}

#[derive(Default)]
pub(super) struct Partition {
    objects: HashMap<Arc<str>, BTreeMap<Arc<str>, Entry>>,
    /// The revision of the LIST that filled it. Events up to there are in already.
    listed_at: Option<Revision>,
    /// An object can be deleted after a LIST was taken and before it arrives. So that the LIST does not
    /// bring it back, deletes are remembered while one is under way, and only then.
    deleted: Option<HashMap<Key, Revision>>,
    /// The cached versions are from before a restore of etcd, so an equal version proves nothing.
    is_invalid: bool,
}

impl Partition {
    /// The objects of `former`, in `count` shards.
    pub(super) fn divide(
        former: impl Iterator<Item = Self>,
        count: u16,
        listed_at: Option<Revision>,
    ) -> Vec<Self> {
        let mut divided: Vec<_> = (0..count).map(|_| Self { listed_at, ..Self::default() }).collect();
        for partition in former {
            divided.iter_mut().for_each(|it| it.is_invalid |= partition.is_invalid);
            for (namespace, objects) in partition.objects {
                if !namespace.is_empty() {
                    divided[usize::from(shard_of(&namespace, count))].objects.insert(namespace, objects);
                    continue;
                }
                for (name, entry) in objects {
                    let objects = &mut divided[usize::from(shard_of(&name, count))].objects;
                    objects.entry(Arc::clone(&namespace)).or_default().insert(name, entry);
                }
            }
        }
        divided
    }

    pub(super) fn is_loaded(&self) -> bool {
        self.listed_at.is_some()
    }

    pub(super) fn listed_at(&self) -> Option<Revision> {
        self.listed_at
    }

    /// Marks it as waiting for a LIST. The objects stay, and that LIST is merged with them.
    pub(super) fn unload(&mut self) {
        self.listed_at = None;
    }

    /// Makes the next LIST replace every object, whatever its version.
    pub(super) fn invalidate(&mut self) {
        (self.listed_at, self.is_invalid) = (None, true);
    }

    pub(super) fn get(&self, namespace: &str, name: &str) -> Option<&Entry> {
        self.objects.get(namespace)?.get(name)
    }

    /// All objects, or those of one namespace.
    pub(super) fn entries<'a>(
        &'a self,
        namespace: Option<&str>,
    ) -> impl Iterator<Item = (Key, &'a Entry)> + use<'a> {
        let one = namespace.and_then(|namespace| self.objects.get_key_value(namespace));
        let all = namespace.is_none().then(|| self.objects.iter());
        one.into_iter().chain(all.into_iter().flatten()).flat_map(|(namespace, objects)| {
            objects.iter().map(|(name, entry)| {
                (Key { namespace: Arc::clone(namespace), name: Arc::clone(name) }, entry)
            })
        })
    }

    /// Each of our writes comes back as a watch event. Returns whether the event at `revision` is such an
    /// echo, whose object is cached already and need not be decoded.
    pub(super) fn absorb_echo(&mut self, key: &Key, revision: Revision) -> bool {
        let entry = self.objects.get_mut(&key.namespace).and_then(|objects| objects.get_mut(&key.name));
        let echoed = entry.filter(|entry| entry.is_ahead && entry.revision == revision);
        echoed.map(|entry| entry.is_ahead = false).is_some()
    }

    /// Takes in a watch event; `None` is a delete.
    pub(super) fn apply(&mut self, key: Key, revision: Revision, decoded: Option<Decoded>) -> Option<Change> {
        if revision != 0 && self.listed_at.is_some_and(|listed_at| revision <= listed_at) {
            return None;
        }
        if let Some(ahead) =
            self.get(&key.namespace, &key.name).filter(|it| it.is_ahead && it.revision > revision)
        {
            // The reply to our write has overtaken this event, which is someone else's change. The cache is
            // newer and stays, but controllers must still hear of that change.
            let (old, new) = (decoded.and_then(Result::ok), ahead.decoded.clone().ok());
            return Some(Change { key, old, new, origin: Origin::Overtaken });
        }
        if let (None, Some(deleted)) = (&decoded, &mut self.deleted) {
            deleted.insert(key.clone(), revision);
        }
        Some(self.set(key, decoded.map(|decoded| Entry::new(revision, decoded))))
    }

    /// Takes in the reply to a write, so that the next reconcile sees its own write. If the watch, which is
    /// at `cursor`, has passed that revision, the object may have changed or gone since, and the reply is
    /// dropped.
    pub(super) fn record(
        &mut self,
        key: Key,
        revision: Revision,
        object: Object,
        cursor: Revision,
    ) -> Option<Change> {
        let cached = self.get(&key.namespace, &key.name).map_or(0, |entry| entry.revision);
        (revision > cursor.max(cached).max(self.listed_at?))
            .then(|| self.set(key, Some(Entry { revision, decoded: Ok(object), is_ahead: true })))
    }

    /// Takes in a LIST made at `listed_at` beside the running watch. What the watch has brought
    /// since then is newer, and stays.
    pub(super) fn merge(&mut self, listed: HashMap<Key, Entry>, listed_at: Revision) -> Vec<Change> {
        self.load(listed, listed_at, listed_at)
    }

    /// Takes in a LIST that the watch will resume from. It overrules everything, since after a
    /// restore of etcd a higher revision is not a newer one.
    pub(super) fn replace(&mut self, listed: HashMap<Key, Entry>, listed_at: Revision) -> Vec<Change> {
        self.load(listed, listed_at, Revision::MAX)
    }

    fn load(
        &mut self,
        listed: HashMap<Key, Entry>,
        listed_at: Revision,
        overrules_up_to: Revision,
    ) -> Vec<Change> {
        let unlisted = self
            .entries(None)
            .filter(|(key, it)| it.revision <= overrules_up_to && !listed.contains_key(key));
        let unlisted: Vec<_> = unlisted.map(|(key, _)| key).collect();
        let mut changes: Vec<_> = unlisted.into_iter().map(|key| self.set(key, None)).collect();
        for (key, entry) in listed {
            let cached = self.get(&key.namespace, &key.name).map(|cached| cached.revision);
            let is_same = !self.is_invalid && entry.revision != 0 && cached == Some(entry.revision);
            if !is_same && self.latest_revision(&key) <= overrules_up_to {
                changes.push(self.set(key, Some(entry)));
            }
        }
        if !self.is_loaded() {
            changes.iter_mut().for_each(|change| change.origin = Origin::FirstList);
        }
        (self.listed_at, self.deleted, self.is_invalid) = (Some(listed_at), None, false);
        changes
    }

    pub(super) fn remember_deletes(&mut self) {
        self.deleted.get_or_insert_default();
    }

    pub(super) fn forget_deletes(&mut self) {
        self.deleted = None;
    }

    /// How many objects the watch has left behind a LIST made at `listed_at`, during this audit.
    pub(super) fn missed(&self, listed: &HashMap<Key, Revision>, listed_at: Revision) -> usize {
        // A cached version that is newer than the LIST is fine. Any other must equal the listed one, even
        // if it is higher: after a restore of etcd the higher version can be the wrong one.
        let behind = listed.iter().filter(|&(key, &revision)| {
            let cached = self.latest_revision(key);
            cached != revision && cached <= listed_at
        });
        let leftover = self
            .entries(None)
            .filter(|(key, entry)| entry.revision <= listed_at && !listed.contains_key(key));
        behind.count() + leftover.count()
    }

    #[cfg(test)]
    pub(super) fn remembered_deletes(&self) -> usize {
        self.deleted.as_ref().map_or(0, HashMap::len)
    }

    fn latest_revision(&self, key: &Key) -> Revision {
        let cached = self.get(&key.namespace, &key.name).map(|entry| entry.revision);
        cached.max(self.deleted.as_ref().and_then(|deleted| deleted.get(key).copied())).unwrap_or(0)
    }

    fn set(&mut self, key: Key, entry: Option<Entry>) -> Change {
        let new = entry.as_ref().and_then(|entry| entry.decoded.clone().ok());
        let objects = self.objects.entry(Arc::clone(&key.namespace)).or_default();
        let old = match entry {
            Some(entry) => objects.insert(Arc::clone(&key.name), entry),
            None => objects.remove(&key.name),
        };
        if objects.is_empty() {
            self.objects.remove(&key.namespace);
        }
        Change { key, old: old.and_then(|old| old.decoded.ok()), new, origin: Origin::Update }
    }
}

#[cfg(test)]
mod tests {
    use fastrand::Rng;

    use super::*;

    type World = HashMap<Key, Revision>;

    fn object() -> Object {
        Arc::new(())
    }

    fn entries(world: &World) -> HashMap<Key, Entry> {
        world.iter().map(|(key, &revision)| (key.clone(), Entry::new(revision, Ok(object())))).collect()
    }

    fn contents(partition: &Partition) -> World {
        partition.entries(None).map(|(key, entry)| (key, entry.revision)).collect()
    }

    /// The world at each revision, and the key that changed to reach it.
    fn history(rng: &mut Rng) -> Vec<(Key, World)> {
        let mut world = World::new();
        let step = |revision| {
            let key = Key::new(["a", "b"][rng.usize(..2)], ["x", "y", "z"][rng.usize(..3)]);
            if revision > 0 && (rng.u8(..3) > 0 || world.remove(&key).is_none()) {
                world.insert(key.clone(), revision);
            }
            (key, world.clone())
        };
        (0..30).map(step).collect()
    }

    fn deliver(partition: &mut Partition, history: &[(Key, World)], revision: usize) {
        let (key, world) = &history[revision];
        if !partition.absorb_echo(key, revision as u64) {
            partition.apply(key.clone(), revision as u64, world.contains_key(key).then(|| Ok(object())));
        }
    }

    #[test]
    fn a_list_and_replies_merge_with_a_running_watch_in_any_order() {
        for seed in 0..3000 {
            let rng = &mut Rng::with_seed(seed);
            let history = history(rng);
            let attached_at = rng.usize(..29);
            let (listed_at, merged_at) = (rng.usize(attached_at.max(1)..30), rng.usize(attached_at + 1..30));
            let mut partition = Partition::default();
            partition.remember_deletes();
            for revision in attached_at + 1..30 {
                deliver(&mut partition, &history, revision);
                if revision == merged_at {
                    partition.merge(entries(&history[listed_at].1), listed_at as u64);
                    assert_eq!(contents(&partition), history[listed_at.max(revision)].1, "seed {seed}");
                }
                let reply = rng.usize(1..30);
                if history[reply].1.contains_key(&history[reply].0) {
                    partition.record(history[reply].0.clone(), reply as u64, object(), revision as u64);
                }
            }
            assert_eq!(contents(&partition), history[29].1, "seed {seed}");
        }
    }

    #[test]
    fn an_audit_finds_exactly_the_losses_that_left_a_mark() {
        let mut found = 0;
        for seed in 0..3000 {
            let rng = &mut Rng::with_seed(seed);
            let history = history(rng);
            let (began_at, lost) = (rng.usize(1..30), rng.usize(1..40));
            let listed_at = rng.usize(began_at..30);
            let mut partition = Partition::default();
            partition.replace(HashMap::new(), 0);
            for revision in 1..30 {
                if revision == began_at {
                    partition.remember_deletes();
                }
                if revision != lost || lost > listed_at {
                    deliver(&mut partition, &history, revision);
                }
            }
            let missed = partition.missed(&history[listed_at].1, listed_at as u64);
            assert_eq!(missed > 0, contents(&partition) != history[29].1, "seed {seed}");
            found += missed;
        }
        assert!(found > 100);
    }

    #[test]
    fn a_relist_after_a_restore_overrules_higher_revisions() {
        let world = |revision| World::from([(Key::new("a", "x"), revision)]);
        let mut partition = Partition::default();
        partition.replace(entries(&world(90)), 100);
        assert_eq!(partition.replace(entries(&world(40)), 50).len(), 1);
        assert_eq!(contents(&partition), world(40));
    }

    #[test]
    fn after_a_restore_neither_a_higher_nor_an_equal_version_is_trusted() {
        let world = |revision| World::from([(Key::new("a", "x"), revision)]);
        let mut partition = Partition::default();
        partition.replace(entries(&world(90)), 100);
        assert_eq!([90, 80].map(|listed| partition.missed(&world(listed), 120)), [0, 1]);
        assert_eq!(partition.replace(entries(&world(90)), 120).len(), 0);
        partition.invalidate();
        assert_eq!(partition.replace(entries(&world(90)), 120).len(), 1);
    }
}
