//! Which watches the ring is told of, and their proofs: the operator's own on the holder, and probes of the same
//! collections on a standby. There may be thousands, and this runs in every step of the ring. So lists are packed
//! and parsed only when they have changed.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use tokio::sync::Semaphore;

use super::probe::Probe;
use super::problems::{Problems, WATCH_REFUSED};
use super::shared::Shared;
use super::watched::Watched;
use crate::feed::chain::SharedChain;
use crate::lease::watch_list::{self, LONGEST_URL, MOST_WATCHES, WatchList};
use crate::protocol::{Check, Health, Moment, Operator, Orders, Reach, Report, secs};

/// Each probe begins with a LIST. Thousands at once would overflow the API server's queue.
const MOST_LISTS_AT_ONCE: usize = 32;

type Chains = BTreeMap<Watched, Arc<SharedChain>>;

pub(super) struct Proving {
    shared: Arc<Shared>,
    /// Those of the operator's own watches that the ring is told of, as of the last report.
    own: Chains,
    is_at_work: bool,
    selection: Selection,
    /// What the other members have published of their operators, and the watches parsed from that.
    heard: (Vec<Arc<Operator>>, BTreeSet<Watched>),
    /// The ring's watches have to be gathered again.
    has_news: bool,
    probes: BTreeMap<Watched, Probe>,
    /// The probes that no shard rests on here. Their failures must not count against one: two replicas would then
    /// keep each other trying a watch that the operator has given up.
    only_asked: BTreeSet<Watched>,
    lists: Arc<Semaphore>,
    problems: Problems,
}

/// The operator's watches, divided into those that fit on its member's Lease and the rest.
#[derive(Default)]
struct Selection {
    /// In the order of [`Chains`].
    all: Vec<Watched>,
    list: WatchList,
    /// These are still relayed and mended, but their failure moves no shard.
    left_out: BTreeSet<Watched>,
    /// A sentence on them, if there are any.
    limit: Option<String>,
    made: Moment,
}

impl Selection {
    fn of(all: Vec<Watched>, now: Moment) -> Self {
        let (mut ranked, too_long): (Vec<_>, Vec<_>) =
            all.iter().partition(|it| it.url().len() <= LONGEST_URL);
        // If some must be left out, those that are kept are the widest.
        ranked.sort_by_key(|it| (it.has_selector(), it.0.namespace.is_some(), it.url()));
        let (list, kept) = WatchList::of(&ranked.iter().map(|it| it.url()).collect::<Vec<_>>());
        let left_out: BTreeSet<_> = ranked.iter().skip(kept).chain(&too_long).copied().cloned().collect();
        let cause = match kept {
            _ if kept == ranked.len() => format!("a URL may have {LONGEST_URL} bytes"),
            MOST_WATCHES => format!("a ring proves {MOST_WATCHES} at most"),
            _ => "their URLs do not fit on its Lease".to_owned(),
        };
        let limit = left_out.first().map(|example| {
            let (count, total, resource) = (left_out.len(), all.len(), &example.0.resource);
            format!("{count} of its {total} watches, such as one of {resource}, are not proven: {cause}")
        });
        Self { all, list, left_out, limit, made: now }
    }
}

impl Proving {
    pub(super) fn new(shared: Arc<Shared>) -> Self {
        let (own, is_at_work, selection, heard, has_news, probes, only_asked) = Default::default();
        let (lists, problems) =
            (Arc::new(Semaphore::new(MOST_LISTS_AT_ONCE)), Problems::new(Arc::clone(&shared)));
        Self { shared, own, is_at_work, selection, heard, has_news, probes, only_asked, lists, problems }
    }

    /// Takes in what the other members have published of their operators.
    pub(super) fn hear(&mut self, operators: &[Arc<Operator>]) {
        if operators == self.heard.0 {
            return;
        }
        let is_same = |(new, old): (&Arc<Operator>, &Arc<Operator>)| {
            new.watches == old.watches && new.activity.more_watches == old.activity.more_watches
        };
        if operators.len() != self.heard.0.len() || !operators.iter().zip(&self.heard.0).all(is_same) {
            let urls: BTreeSet<_> = operators.iter().flat_map(|it| watch_list::read(it)).collect();
            self.heard.1 = urls.iter().filter_map(|url| Watched::parse(url)).collect();
        }
        (self.heard.0, self.has_news) = (operators.to_vec(), true);
    }

    pub(super) fn obey(&mut self, orders: &Orders) {
        self.direct_probes(orders, &BTreeMap::new());
        let rechecks = orders.shards.values().map(|order| order.recheck_since);
        self.shared
            .ask_for_recheck(rechecks.chain(orders.probes.values().copied()).max().unwrap_or_default());
    }

    /// Adds a report on each watch to `health`, and returns those reports. `operator` gets what is to be published
    /// of the watches. The shared state must not be locked.
    pub(super) fn report(
        &mut self,
        orders: &Orders,
        health: &mut Health,
        operator: &mut Operator,
        now: Moment,
    ) -> Vec<Report> {
        let instance = self.shared.instance();
        let own = instance.as_ref().map(|instance| instance.watchers.lock().proofs(now)).unwrap_or_default();
        let former = self.select(own, now);
        let at_work = instance.as_deref().filter(|instance| instance.tenures.get().is_some());
        self.has_news |= std::mem::replace(&mut self.is_at_work, at_work.is_some()) != at_work.is_some();
        self.problems.publish(at_work, &self.heard.0, self.selection.limit.as_deref(), operator, now);
        if self.is_at_work {
            self.selection.list.write(operator);
        }
        if std::mem::take(&mut self.has_news) {
            self.gather_ring_watches();
        }
        self.direct_probes(orders, &former);

        let probes = self.probes.iter().map(|(watched, probe)| (watched, &probe.chain));
        let reports = self.own.iter().chain(probes).map(|(watched, chain)| {
            let report = chain.lock().report(&watched.0, true, now);
            if self.only_asked.contains(watched) {
                health.probes.insert(Arc::clone(&watched.0), report.clone());
            } else {
                health.add_feed(orders, self.reach(watched), &watched.0, |_| report.clone());
            }
            report
        });
        reports.collect()
    }

    /// After a restore of etcd, the probes' cursors may name versions that no longer exist.
    pub(super) fn restart_probes(&mut self) {
        self.probes.clear();
    }

    /// Keeps those of the operator's watches that the ring has room for, and returns the ones from before. A long
    /// list changes at every step while the operator starts, so it is packed only once a second.
    fn select(&mut self, mut own: Chains, now: Moment) -> Chains {
        let is_due = own.len() <= WatchList::MOST_PLAIN || now.since(self.selection.made) >= secs(1);
        if is_due && !own.keys().eq(&self.selection.all) {
            (self.selection, self.has_news) = (Selection::of(own.keys().cloned().collect(), now), true);
        }
        self.selection.left_out.iter().for_each(|watched| _ = own.remove(watched));
        std::mem::replace(&mut self.own, own)
    }

    /// Between two holders nobody publishes a watch, and the successor must still prove the last ones. So those are
    /// kept, unless the holder has none because every replica is refused them.
    fn gather_ring_watches(&self) {
        let published = self.own.keys().filter(|_| self.is_at_work);
        let of_the_ring: BTreeSet<_> = self.heard.1.iter().chain(published).collect();
        let are_refused = self.heard.0.iter().any(|it| it.activity.problems.contains_key(WATCH_REFUSED));
        if !of_the_ring.is_empty() || are_refused {
            self.shared.state.lock().ring_watches =
                of_the_ring.into_iter().take(MOST_WATCHES).cloned().collect();
        }
    }

    fn reach(&self, watched: &Watched) -> Reach {
        Reach::sharded(watched.0.namespace.as_deref().and_then(|it| self.shared.ring().shard_of(it)))
    }

    /// Runs a probe for each watch that the ring wants proven and that the operator does not have open
    /// itself. `former` has the watches that the operator had at the last report.
    fn direct_probes(&mut self, orders: &Orders, former: &Chains) {
        let of_the_ring =
            if self.is_at_work { Vec::new() } else { self.shared.state.lock().ring_watches.clone() };
        let is_ordered = |watched: &Watched| {
            let reach = self.reach(watched);
            orders.shards.keys().any(|&shard| reach.concerns(shard))
        };
        let asked = orders.probes.keys().filter(|check| check.verb == Check::WATCH);
        // Parsing is what costs, so it is left out for a check that is being proven already.
        let asked = asked.filter_map(|check| {
            Some(Watched::of(Arc::clone(check)))
                .filter(|it| self.probes.contains_key(it) || self.own.contains_key(it))
                .or_else(|| Watched::parse(&check.selector))
        });
        let is_missing = |watched: &Watched| !self.own.contains_key(watched);
        let mut wanted: BTreeSet<_> = of_the_ring.into_iter().filter(is_ordered).filter(is_missing).collect();
        self.only_asked = asked.filter(|it| is_missing(it) && !wanted.contains(it)).collect();
        wanted.extend(self.only_asked.iter().cloned());
        if self.probes.keys().eq(&wanted) {
            return;
        }
        self.probes.retain(|watched, _| wanted.contains(watched));
        for watched in wanted {
            self.probes
                .entry(watched)
                .or_insert_with_key(|it| Probe::start(&self.shared, it, former.get(it), &self.lists));
        }
    }
}
