//! The operator's watches, as far as its requests show them: which it has, how their proofs stand, and
//! which it has failed to open again. Pure.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use super::watched::Watched;
use crate::feed::chain::SharedChain;
use crate::protocol::{Ending, Moment, Timing, secs};

/// A busy kopf can take half a minute to open a watch again. An operator that shows other signs of life
/// gets this many of its time-outs to do so.
pub(super) const TIMEOUTS_TO_RETURN: u32 = 4;

/// A client may or may not open a closed watch again. Its chain is kept for this long, in case it does.
const LINGER: Duration = secs(2);

/// The bound on watchers, and on the collections that are remembered as the operator's.
const MOST_WATCHERS: usize = 16_384;

/// The ring is asked about a refused watch again after at most this many lease periods.
const LONGEST_REFUSAL: u32 = 40;

/// An informer tries again within a minute. One that has not in this time has been stopped.
const REFUSAL_KEPT_FOR: Duration = secs(90);

/// The kind of client. kopf and informers always open a watch again when it ends, so ending one tests them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Client {
    /// One of kopf's watchers can die while its process lives on.
    Kopf,
    /// An informer of client-go. If it closes its watch, it was told to stop, which is no fault.
    Informer,
    Other,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum State {
    Watching,
    /// The client is being sent the objects that exist.
    Listing,
    /// The client has left so many events unread that no more are fetched.
    Behind,
    /// `wrap` has ended the watch cleanly, and expects the client to open it again.
    Ended,
    /// The client has hung up, or has been sent an error.
    Closed,
    /// The LIST that comes before the watch has failed.
    Unlisted,
}

struct Watcher {
    watched: Watched,
    client: Client,
    state: State,
    since: Moment,
    /// When [`Watchers::take_suspect`] last returned it.
    suspected: Moment,
    chain: Arc<SharedChain>,
    /// A client that gets no bookmarks comes back with the version of its last event, which may be too old
    /// by then. This is that version, and the later one that the chain had reached with no event for the
    /// client in between.
    skip: Option<(String, String)>,
}

impl Watcher {
    /// A watch that the client has closed and not opened again has nothing to prove, whether its watcher
    /// has died or was stopped.
    fn is_given_up(&self, now: Moment) -> bool {
        self.state == State::Closed && now.since(self.since) >= LINGER
    }

    fn is_open(&self) -> bool {
        matches!(self.state, State::Watching | State::Listing | State::Behind)
    }
}

/// A watch that the operator relies on and that fails on every replica, so that the operator gets the error.
struct Refused {
    cause: String,
    /// When the operator last got it.
    last: Moment,
    /// Until then it gets it at once. After that the ring is asked again whether any replica does better.
    until: Moment,
    /// How long that was the last time. It doubles.
    span: Duration,
}

/// The hash of its collection, so that the watchers of one collection lie side by side, and a serial number.
pub(super) type WatcherId = (u64, u64);

fn ids_of(watched: &Watched) -> RangeInclusive<WatcherId> {
    (watched.1, 0)..=(watched.1, u64::MAX)
}

#[derive(Default)]
pub(super) struct Watchers {
    all: BTreeMap<WatcherId, Watcher>,
    issued: u64,
    refused: BTreeMap<Watched, Refused>,
    /// The collections that the operator is known to rely on. It may also try a watch only to learn whether
    /// it has the right, so only a failure of these is a fault.
    known: BTreeSet<Watched>,
}

impl Watchers {
    pub(super) fn new(known: impl IntoIterator<Item = Watched>) -> Self {
        Self { known: known.into_iter().collect(), ..Self::default() }
    }

    pub(super) fn knows(&self, watched: &Watched) -> bool {
        self.known.contains(watched)
    }

    pub(super) fn learn(&mut self, watched: &Watched) {
        if self.known.len() >= MOST_WATCHERS {
            let watched: BTreeSet<_> = self.all.values().map(|it| &it.watched).collect();
            self.known.retain(|known| watched.contains(known));
        }
        self.known.insert(watched.clone());
    }

    fn of(&self, watched: &Watched) -> impl Iterator<Item = (WatcherId, &Watcher)> {
        self.all
            .range(ids_of(watched))
            .filter(move |(_, it)| it.watched == *watched)
            .map(|(&id, it)| (id, it))
    }

    /// Takes in that the API server has accepted a watch.
    pub(super) fn accepted(&mut self, watched: &Watched) {
        self.refused.remove(watched);
        self.learn(watched);
    }

    /// Takes in that the operator gets the error of a watch that it relies on, so that it lists instead. The watch is
    /// none of the ring's checks meanwhile: replicas that all lack one right are ready all the same.
    pub(super) fn give_up(&mut self, watched: &Watched, cause: &str, period: Duration, now: Moment) {
        self.known.remove(watched);
        let (until, span) = match self.refused.get(watched) {
            Some(it) if now < it.until => (it.until, it.span),
            Some(it) => (now + it.span * 2, (it.span * 2).min(period * LONGEST_REFUSAL / 2)),
            None => (now + period, period),
        };
        self.refused.insert(watched.clone(), Refused { cause: cause.to_owned(), last: now, until, span });
    }

    /// `None` unless the watch was given up. Otherwise, whether its error is still to be passed on at once.
    pub(super) fn is_given_up(&self, watched: &Watched, now: Moment) -> Option<bool> {
        self.refused.get(watched).map(|it| now < it.until)
    }

    /// A sentence on a watch that the operator needs, that is refused, and that is no fault in the ring.
    pub(super) fn refusal(&self, period: Duration, now: Moment) -> Option<String> {
        let given_up = self.refused.iter().map(|(watched, it)| ("watch", watched, it.cause.clone()));
        // kopf lists only in order to watch, and its watcher may die of one refusal.
        let is_stopped = |it: &&Watcher| {
            (it.client, it.state) == (Client::Kopf, State::Unlisted)
                && !self.knows(&it.watched)
                && !is_optional_for_kopf(&it.watched.0.resource)
        };
        let unlisted = self.all.values().filter(is_stopped).filter_map(|it| {
            let report = it.chain.lock().report(&it.watched.0, true, now);
            let cause = report.failure.filter(|_| now.since(report.proven_until) >= period / 3)?;
            Some(("list", &it.watched, cause.text.to_string()))
        });
        let mut all = given_up.chain(unlisted);
        let (verb, Watched(check, _), cause) = all.next()?;
        let place = check.namespace.as_ref().map(|it| format!(" in {it}")).unwrap_or_default();
        let others =
            Some(all.count()).filter(|&it| it > 0).map(|it| format!(", and {it} more")).unwrap_or_default();
        Some(format!("it cannot {verb} {}{place}: {cause}{others}", check.resource))
    }

    /// What the operator watches or keeps trying to, with its own rights.
    pub(super) fn relied_on(&self, now: Moment) -> Vec<(Watched, Client)> {
        let watching = self.proven(now).map(|it| (it.watched.clone(), it.client));
        watching.chain(self.refused.keys().map(|it| (it.clone(), Client::Informer))).collect()
    }

    fn proven(&self, now: Moment) -> impl Iterator<Item = &Watcher> {
        self.all.values().filter(move |it| self.knows(&it.watched) && !it.is_given_up(now))
    }

    /// The watcher that this client has left for this collection, so that its proof goes on, or else a new
    /// one.
    fn claim(
        &mut self,
        watched: &Watched,
        client: Client,
        timing: Timing,
        now: Moment,
    ) -> (WatcherId, &mut Watcher) {
        // A watcher of kopf's stays until its namespace is known to be gone, which a failing LIST never shows.
        if self.all.len() >= MOST_WATCHERS {
            let closed = self.all.iter().filter(|(_, it)| !it.is_open() && it.watched != *watched);
            let oldest = closed.min_by_key(|(_, it)| it.since).map(|(&id, _)| id);
            oldest.into_iter().for_each(|id| self.forget(id));
        }
        let closed = self.of(watched).find(|(_, it)| !it.is_open() && it.client == client);
        let id = closed.map_or((watched.1, self.issued), |(id, _)| id);
        self.issued += 1;
        let new = || {
            let (watched, chain) = (watched.clone(), SharedChain::new(&watched.0, timing, now));
            Watcher { watched, client, state: State::Closed, since: now, suspected: now, chain, skip: None }
        };
        (id, self.all.entry(id).or_insert_with(new))
    }

    /// Takes in that a watch from `version` has been asked for. Returns its chain, and the version to go on
    /// from.
    pub(super) fn open(
        &mut self,
        watched: &Watched,
        client: Client,
        version: &str,
        timing: Timing,
        now: Moment,
    ) -> (WatcherId, Arc<SharedChain>, String) {
        let (id, watcher) = self.claim(watched, client, timing, now);
        (watcher.state, watcher.since) = (State::Watching, now);
        let later = watcher.skip.take().filter(|(got_to, _)| got_to == version).map(|(_, later)| later);
        (id, Arc::clone(&watcher.chain), later.unwrap_or_else(|| version.to_owned()))
    }

    pub(super) fn set(&mut self, id: WatcherId, state: State, skip: Option<(String, String)>, now: Moment) {
        if let Some(watcher) = self.all.get_mut(&id) {
            (watcher.state, watcher.since, watcher.skip) = (state, now, skip);
            if state != State::Watching {
                watcher.chain.lock().idle(now);
            }
            // A client whose watch we have ended comes back at once, and takes up the follower.
            if !matches!(state, State::Watching | State::Ended) {
                watcher.chain.drop_follower();
            }
        }
    }

    /// A LIST has been answered, so a watch may be about to follow.
    pub(super) fn listed(&mut self, watched: &Watched, client: Client, now: Moment) {
        // A handler may list the same kind through another client. That is no sign that kopf's watcher
        // lives, so the client must match too.
        let is_its = |it: &Watcher| (&it.watched, it.client) == (watched, client);
        // A closed watch that met a 404 is settled too. The kind is back, or the operator now knows that it is gone.
        let was_missing = |it: &Watcher| !it.is_open() && it.chain.lock().missing_for(now).is_some();
        let is_settled = |it: &Watcher| is_its(it) && (it.state == State::Unlisted || was_missing(it));
        self.all.extract_if(ids_of(watched), |_, it| is_settled(it)).for_each(drop);
        self.all.range_mut(ids_of(watched)).filter(|(_, it)| is_its(it)).for_each(|(_, it)| it.since = now);
    }

    /// A LIST has failed, perhaps by a `fault` of this replica. Returns whether the ring will hear of that.
    pub(super) fn unlisted(
        &mut self,
        watched: &Watched,
        client: Client,
        fault: Option<Ending>,
        timing: Timing,
        now: Moment,
    ) -> bool {
        let is_known = self.knows(watched) && fault.is_some();
        let is_watched = self.of(watched).any(|(_, it)| it.is_open());
        if is_watched || self.all.len() >= MOST_WATCHERS || !(is_known || client == Client::Kopf) {
            return false;
        }
        let (_, watcher) = self.claim(watched, client, timing, now);
        (watcher.state, watcher.since) = (State::Unlisted, now);
        let mut chain = watcher.chain.lock();
        if let Some(ending) = fault {
            chain.list_failed(now, ending, now, timing);
        }
        chain.idle(now);
        is_known
    }

    /// Forgets the watchers that need not come back, and those that have done so on another connection.
    pub(super) fn tidy(&mut self, timeout: Duration, now: Moment) {
        self.refused.retain(|_, it| now.since(it.last) < REFUSAL_KEPT_FOR);
        let is_late = |it: &&Watcher| it.state == State::Ended && now.since(it.since) >= LINGER / 2;
        self.all.values().filter(is_late).for_each(|it| it.chain.drop_follower());
        let open: BTreeSet<_> =
            self.all.values().filter(|it| it.is_open()).map(|it| it.watched.clone()).collect();
        self.all.retain(|_, it| match (it.state, it.client) {
            (State::Closed | State::Unlisted, _) if open.contains(&it.watched) => false,
            (_, Client::Kopf) | (State::Watching | State::Listing | State::Behind, _) => true,
            (State::Unlisted, _) | (State::Ended, Client::Informer) => {
                now.since(it.since) < timeout * TIMEOUTS_TO_RETURN
            }
            (State::Closed | State::Ended, _) => now.since(it.since) < LINGER,
        });
    }

    /// A frozen operator shows only by not opening a watch again. So its oldest watch stays short, although it has
    /// a witness.
    pub(super) fn is_canary(&self, id: WatcherId) -> bool {
        let comes_back =
            |it: &Watcher| it.client != Client::Other && (it.is_open() || it.state == State::Ended);
        self.all.iter().filter(|(_, it)| comes_back(it)).all(|(other, _)| other.1 >= id.1)
    }

    /// Since when the operator has left a watch unattended that `wrap` has ended or holds back. A live
    /// operator opens it again, or reads on, at once.
    pub(super) fn awaited_since(&self) -> Option<Moment> {
        let is_awaited =
            |it: &&Watcher| it.client != Client::Other && matches!(it.state, State::Ended | State::Behind);
        self.all.values().filter(is_awaited).map(|it| it.since).min()
    }

    /// One of kopf's watchers that has been away for too long. It has died, unless kopf had a reason to
    /// stop it, which the caller must find out. The same watcher is not returned again for as long a time.
    pub(super) fn take_suspect(&mut self, timeout: Duration, now: Moment) -> Option<(WatcherId, Watched)> {
        let is_suspect = |it: &Watcher| {
            it.client == Client::Kopf
                && !matches!(it.state, State::Watching | State::Listing)
                && now.since(it.since.max(it.suspected)) >= timeout * TIMEOUTS_TO_RETURN
        };
        let (&id, watcher) = self.all.iter_mut().find(|(_, it)| is_suspect(it))?;
        watcher.suspected = now;
        Some((id, watcher.watched.clone()))
    }

    /// Whether nothing has been heard of a suspect since it was taken at `taken`.
    pub(super) fn is_still_suspect(&self, id: WatcherId, taken: Moment) -> bool {
        self.all.get(&id).is_some_and(|it| it.since < taken)
    }

    pub(super) fn forget(&mut self, id: WatcherId) {
        self.all.remove(&id);
    }

    /// The chain of each collection that the operator relies on. Of several for one collection, the one
    /// that does worst.
    pub(super) fn proofs(&self, now: Moment) -> BTreeMap<Watched, Arc<SharedChain>> {
        let badness = |it: &Watcher| {
            let report = it.chain.lock().report(&it.watched.0, true, now);
            (report.failure.is_some(), now.since(report.proven_until))
        };
        let known: Vec<_> = self.proven(now).collect();
        let worst = known.chunk_by(|a, b| a.watched == b.watched).filter_map(|alike| match alike {
            [only] => Some(only),
            several => several.iter().max_by_key(|it| badness(it)),
        });
        worst.map(|it| (it.watched.clone(), Arc::clone(&it.chain))).collect()
    }
}

/// kopf tries these at its start, and does without them if it may not.
pub(super) fn is_optional_for_kopf(resource: &str) -> bool {
    matches!(resource, "namespaces" | "customresourcedefinitions.apiextensions.k8s.io")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::Cause;

    const L: Duration = secs(15);

    fn at(seconds: u64) -> Moment {
        Moment(secs(100 + seconds))
    }

    fn pods() -> Watched {
        Watched::parse("/api/v1/pods?").unwrap()
    }

    fn open(watchers: &mut Watchers, client: Client, version: &str) -> (WatcherId, String) {
        let (id, _, version) = watchers.open(&pods(), client, version, Timing::new(L), at(0));
        (id, version)
    }

    fn left(client: Client, state: State) -> Watchers {
        let mut watchers = Watchers::new([pods()]);
        let (id, _) = open(&mut watchers, client, "1");
        watchers.set(id, state, Some(("1".into(), "9".into())), at(0));
        watchers
    }

    fn is_suspect(watchers: &mut Watchers, seconds: u64) -> bool {
        watchers.tidy(L, at(seconds));
        watchers.take_suspect(L, at(seconds)).is_some()
    }

    #[test]
    fn only_kopf_s_watchers_are_taken_for_dead_and_only_after_four_lease_periods() {
        for state in [State::Ended, State::Closed, State::Behind, State::Unlisted] {
            let mut kopf = left(Client::Kopf, state);
            assert_eq!([59, 60, 119, 120].map(|now| is_suspect(&mut kopf, now)), [false, true, false, true]);
            for client in [Client::Informer, Client::Other] {
                assert!(!is_suspect(&mut left(client, state), 60));
            }
        }
        assert!(!is_suspect(&mut left(Client::Kopf, State::Watching), 600));
    }

    #[test]
    fn an_answer_is_owed_only_for_what_we_ended_or_hold_back() {
        let is_owed = |client, state| left(client, state).awaited_since().is_some();
        for client in [Client::Kopf, Client::Informer] {
            assert!(is_owed(client, State::Ended) && is_owed(client, State::Behind));
            assert!(!is_owed(client, State::Closed) && !is_owed(client, State::Watching));
        }
        assert!(!is_owed(Client::Other, State::Ended));
    }

    #[test]
    fn a_watch_that_came_back_before_its_hang_up_was_seen_is_not_missed() {
        let mut watchers = Watchers::new([pods()]);
        let (first, _) = open(&mut watchers, Client::Kopf, "1");
        open(&mut watchers, Client::Kopf, "1");
        watchers.set(first, State::Closed, None, at(0));
        assert!(!is_suspect(&mut watchers, 60));
    }

    #[test]
    fn a_watch_that_was_given_up_is_not_proven_and_only_kopf_s_own_list_puts_off_suspicion() {
        for (lister, is_suspected) in [(Client::Other, true), (Client::Kopf, false)] {
            let mut watchers = left(Client::Kopf, State::Closed);
            assert_eq!([1, 2].map(|now| watchers.proofs(at(now)).len()), [1, 0]);
            watchers.listed(&pods(), lister, at(30));
            assert_eq!(is_suspect(&mut watchers, 60), is_suspected);
        }
    }

    #[test]
    fn watchers_that_never_come_back_do_not_pile_up() {
        let mut watchers = Watchers::default();
        for index in 0..MOST_WATCHERS + 10 {
            let watched = Watched::parse(&format!("/api/v1/namespaces/n{index}/pods?")).unwrap();
            let (id, ..) = watchers.open(&watched, Client::Kopf, "1", Timing::new(L), at(0));
            watchers.set(id, State::Closed, None, at(0));
        }
        assert_eq!(watchers.all.len(), MOST_WATCHERS);
    }

    #[test]
    fn lists_of_an_uninstalled_kind_do_not_keep_its_watch_s_404_standing() {
        let mut watchers = left(Client::Other, State::Closed);
        watchers.proofs(at(0))[&pods()].lock().list_failed(at(0), Ending::NotFound, at(0), Timing::new(L));
        watchers.listed(&pods(), Client::Other, at(1));
        assert!(watchers.proofs(at(1)).is_empty());
    }

    #[test]
    fn the_ring_is_asked_about_a_refused_watch_ever_less_often() {
        let mut watchers = left(Client::Informer, State::Closed);
        let mut asked = Vec::new();
        for second in 0..2200 {
            asked.extend((watchers.is_given_up(&pods(), at(second)) != Some(true)).then_some(second));
            watchers.give_up(&pods(), "403 Forbidden", L, at(second));
        }
        assert_eq!(asked, [0, 15, 45, 105, 225, 465, 945, 1545, 2145]);
        assert!(watchers.proofs(at(0)).is_empty());
        assert_eq!(watchers.refusal(L, at(2200)).unwrap(), "it cannot watch pods: 403 Forbidden");
        watchers.accepted(&pods());
        assert_eq!(watchers.refusal(L, at(2200)), None);
    }

    #[test]
    fn a_watch_skips_ahead_only_from_where_it_had_got_to() {
        let resumed = |version| open(&mut left(Client::Kopf, State::Ended), Client::Kopf, version).1;
        assert_eq!([resumed("1"), resumed("5")], ["9", "5"]);
    }

    #[test]
    fn waiting_for_a_busy_operator_is_no_fault_but_a_refused_list_of_its_kind_is() {
        let is_failing = |watchers: &Watchers| {
            let is_unproven = |it: &Arc<SharedChain>| {
                it.lock().report(&pods().0, true, at(50)).is_unproven(at(50), Timing::new(L))
            };
            watchers.proofs(at(50)).values().any(is_unproven)
        };
        assert!(is_failing(&left(Client::Kopf, State::Watching)));
        assert!(
            !is_failing(&left(Client::Kopf, State::Ended)) && !is_failing(&left(Client::Kopf, State::Behind))
        );
        for (mut watchers, is_known) in [(Watchers::new([pods()]), true), (Watchers::default(), false)] {
            let refused = Ending::Failed(Cause::refusal("403"));
            assert_eq!(
                watchers.unlisted(&pods(), Client::Kopf, Some(refused), Timing::new(L), at(0)),
                is_known
            );
            assert_eq!(is_failing(&watchers), is_known);
            watchers.listed(&pods(), Client::Kopf, at(1));
            assert!(!is_failing(&watchers) && !is_suspect(&mut watchers, 600));
        }
    }
}
