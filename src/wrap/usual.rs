//! The kinds that this version of the operator usually watches. A thread of the operator can die while its process
//! lives on, or a successor can hang before its first watch. No request fails then, and only the ring's memory of
//! earlier watches shows that something is missing. Pure.

use std::collections::BTreeMap;
use std::time::Duration;

use super::watched::Watched;
use super::watchers::Client;
use crate::protocol::Moment;

/// These are published, so they are kept few and short.
const MOST_KINDS: usize = 32;
const LONGEST_URL: usize = 256;

/// The following are in lease periods. This is how long a kind may go unwatched.
const GRACE: u32 = 2;
/// A watch that begins later than this was opened for some object's sake, and a successor may never need it.
const START: u32 = 8;
/// A watch with a selector may only be waiting for one pod or Job. It must last this long to count as steady.
const STEADY_WITH_SELECTOR: u32 = 40;

#[derive(Default)]
pub(super) struct Usual {
    /// By resource: one of its watches, and whether its absence alone is a problem.
    kinds: BTreeMap<String, (Watched, bool)>,
    /// When the present run of the operator began its work.
    began: Moment,
    /// By resource: from when until when that run has watched it.
    seen: BTreeMap<String, (Moment, Moment)>,
}

impl Usual {
    pub(super) fn begin_run(&mut self, now: Moment) {
        (self.began, self.seen) = (now, BTreeMap::new());
    }

    /// Takes in what the operator watches now.
    pub(super) fn observe(&mut self, watches: &[(Watched, Client)], period: Duration, now: Moment) {
        for (watched, client) in watches {
            let resource = &watched.0.resource;
            let (first, last) = self.seen.entry(resource.clone()).or_insert((now, now));
            *first = if now.since(*last) >= period * GRACE { now } else { *first };
            *last = now;
            let (lasted, is_from_start) = (now.since(*first), first.since(self.began) < period * START);
            let is_steady = match client {
                Client::Kopf | Client::Informer => lasted >= period,
                Client::Other if watched.has_selector() => {
                    is_from_start && lasted >= period * STEADY_WITH_SELECTOR
                }
                Client::Other => is_from_start && lasted >= period,
            };
            // An informer cannot die alone. It is started at its first use and stopped on purpose, so one that
            // is absent says nothing while others run.
            let is_required = *client != Client::Informer;
            if is_steady && watched.url().len() <= LONGEST_URL {
                self.remember(watched, is_required);
            }
        }
        let latest = self.last_watch();
        self.seen.retain(|kind, (_, last)| {
            self.kinds.contains_key(kind) || *last == latest || now.since(*last) < period * GRACE
        });
    }

    fn remember(&mut self, watched: &Watched, is_required: bool) {
        if self.kinds.len() < MOST_KINDS || self.kinds.contains_key(&watched.0.resource) {
            self.kinds.insert(watched.0.resource.clone(), (watched.clone(), is_required));
        }
    }

    fn last_watch(&self) -> Moment {
        self.seen.values().map(|&(_, last)| last).max().unwrap_or(self.began)
    }

    /// A usual watch that is absent, and whether the operator watches nothing at all.
    pub(super) fn missing(&self, period: Duration, now: Moment) -> Option<(&Watched, bool)> {
        let is_long_ago = |last: Moment| now.since(last) >= period * GRACE;
        let watches_nothing = is_long_ago(self.last_watch());
        let is_absent = |kind| is_long_ago(self.seen.get(kind).map_or(self.began, |&(_, last)| last));
        let mut kinds = self.kinds.iter();
        let found =
            kinds.find(|&(kind, &(_, is_required))| watches_nothing || (is_required && is_absent(kind)));
        found.map(|(_, (watched, _))| (watched, watches_nothing))
    }

    /// Its kind or its namespace is gone.
    pub(super) fn forget(&mut self, watched: &Watched) {
        self.kinds.remove(&watched.0.resource);
    }

    pub(super) fn is_empty(&self) -> bool {
        self.kinds.is_empty()
    }

    pub(super) fn published(&self) -> BTreeMap<String, bool> {
        self.kinds.values().map(|(watched, is_required)| (watched.url().to_owned(), *is_required)).collect()
    }

    /// Takes over what another member has published. Unless that `is_surely_same_version`, this one may have dropped
    /// any of those watches, and only having none at all is a problem.
    pub(super) fn adopt(&mut self, published: &BTreeMap<String, bool>, is_surely_same_version: bool) {
        self.kinds.clear();
        for (url, &is_required) in published.iter().filter(|(url, _)| url.len() <= LONGEST_URL) {
            Watched::parse(url).inspect(|it| self.remember(it, is_required && is_surely_same_version));
        }
    }
}

#[cfg(test)]
mod tests {
    use std::ops::Range;

    use super::*;
    use crate::protocol::secs;

    const L: Duration = secs(15);
    const PODS: &str = "/api/v1/pods?";
    const NODES: &str = "/api/v1/nodes?";

    /// What is missing after 20 minutes, in which each URL was watched during its range of seconds.
    fn missing(mut usual: Usual, client: Client, watches: &[(&str, Range<u64>)]) -> Option<(String, bool)> {
        for second in 0..=1200 {
            let open = watches.iter().filter(|(_, range)| range.contains(&second));
            let open: Vec<_> = open.map(|(url, _)| (Watched::parse(url).unwrap(), client)).collect();
            usual.observe(&open, L, Moment(secs(second)));
        }
        usual.missing(L, Moment(secs(1200))).map(|(watched, is_all)| (watched.url().to_owned(), is_all))
    }

    #[test]
    fn a_steady_watch_is_missed_and_a_passing_one_is_not() {
        let beside_nodes =
            |client, url, range| missing(Usual::default(), client, &[(NODES, 0..2000), (url, range)]);
        assert_eq!(beside_nodes(Client::Other, PODS, 0..60), Some((PODS.into(), false)));
        assert_eq!(beside_nodes(Client::Kopf, PODS, 300..400), Some((PODS.into(), false)));
        assert_eq!(beside_nodes(Client::Other, PODS, 0..1180), None);
        assert_eq!(beside_nodes(Client::Other, PODS, 0..10), None);
        assert_eq!(beside_nodes(Client::Other, PODS, 300..900), None);
        assert_eq!(beside_nodes(Client::Other, "/api/v1/pods?labelSelector=job", 0..300), None);
        assert_eq!(beside_nodes(Client::Informer, PODS, 0..60), None);
    }

    #[test]
    fn watching_nothing_is_a_problem_only_for_an_operator_that_has_watched() {
        assert_eq!(missing(Usual::default(), Client::Informer, &[(PODS, 0..60)]), Some((PODS.into(), true)));
        assert_eq!(missing(Usual::default(), Client::Other, &[]), None);
    }

    #[test]
    fn a_successor_that_may_be_another_version_may_watch_less() {
        let successor = |is_same, watches| {
            let mut usual = Usual::default();
            usual.adopt(&[(PODS.into(), true), (NODES.into(), true)].into(), is_same);
            missing(usual, Client::Other, watches)
        };
        assert_eq!(successor(true, &[(NODES, 0..2000)]), Some((PODS.into(), false)));
        assert_eq!(successor(false, &[(NODES, 0..2000)]), None);
        assert_eq!(successor(false, &[]), Some((NODES.into(), true)));
    }
}
