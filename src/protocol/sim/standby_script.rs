//! What a seed means for standbys: who keeps them, and the faults that only they can meet.

use std::time::Duration;

use fastrand::Rng;

use super::script::{CALM_UNTIL, Feeds, Harm, Promise, Script, between};
use crate::protocol::secs;

pub(super) const LAGGING: &str = "hand-over to a lagging standby";
pub(super) const SLOW_LIST: &str = "stuck watch, standby, LIST of up to 40 s";
const REPLACED: &str = "stuck standby, then a crash of the holder";

impl Script {
    /// A quarter of the rings have no standbys, and some have members with and without.
    pub(super) fn add_standbys(&mut self, rng: &mut Rng) {
        let kind = rng.u8(..8);
        if kind < 2 {
            return;
        }
        self.has_state_dir = rng.bool();
        if kind >= 6 {
            self.replicas = self.replicas.max(2);
            self.faults.clear();
            self.promise = Promise {
                longest_gap: Some(self.period),
                after_repair: self.period,
                stays_put: false,
                moves_sparingly: false,
                spares_the_rest: false,
                ..self.promise
            };
            match rng.u8(..8) {
                0..4 => self.holder_fails_and_lists_are_slow(rng),
                4 => self.standby_lags(rng),
                5 => self.standby_fails_with_holder(rng),
                6 => self.standby_fails_before_holder(rng),
                _ => self.paced_rolling_update(rng),
            }
        }
        let count = if rng.u8(..4) == 0 { 2 } else { 1 };
        self.standbys = (0..self.replicas).map(|_| if kind == 2 { rng.u8(..3) } else { count }).collect();
        self.zones = if rng.u8(..4) == 0 { rng.usize(1..4) } else { 0 };

        // Storms begin at any moment. Other faults meet a ring whose standbys are filled.
        if !self.promise.name.ends_with("storm") {
            let filled = self.filling_time() + self.list_takes * 2;
            self.faults.iter_mut().for_each(|it| (it.from, it.until) = (it.from + filled, it.until + filled));
        }
    }

    /// Whether standbys are placed as even shares would have it, so that no second move is needed.
    pub(super) fn are_standbys_even(&self) -> bool {
        self.zones < 2 && self.standbys.iter().all(|count| Some(count) == self.standbys.first())
    }

    /// How long it takes all the replicas to list, one after another.
    pub(super) fn filling_time(&self) -> Duration {
        (self.list_takes + secs(2)) * (self.replicas as u32 + 1) + secs(5)
    }

    /// P1, however long a LIST takes.
    fn holder_fails_and_lists_are_slow(&mut self, rng: &mut Rng) {
        // Only a LIST of the whole cluster grows with it.
        self.list_takes = between(rng, 100, if self.is_listed { 3000 } else { 40_000 });
        let period = self.period;
        let (name, harm, gap) = match rng.u8(..7) {
            0 => ("403, standby, LIST of up to 40 s", Harm::Forbidden(Feeds::All), secs(4)),
            1 => (SLOW_LIST, Harm::Stuck(Feeds::All), period),
            2 => ("partition, standby, LIST of up to 40 s", Harm::Partition, period),
            3 => ("pause, standby, LIST of up to 40 s", Harm::Pause, period),
            4 => ("crash, standby, LIST of up to 40 s", Harm::Crash, period),
            5 => ("drain, standby, LIST of up to 40 s", Harm::Drain, secs(2)),
            _ => ("SIGTERM, standby, LIST of up to 40 s", Harm::Restart, secs(2)),
        };
        let victim = Some(rng.usize(..self.replicas));
        self.add(harm, victim, CALM_UNTIL + between(rng, 0, 12_000), between(rng, 20_000, 40_000));
        self.promise = Promise {
            name,
            longest_gap: Some(gap),
            moves_sparingly: true,
            lists_nothing: true,
            ..self.promise
        };
    }

    fn standby_lags(&mut self, rng: &mut Rng) {
        let (victim, from) = (rng.usize(..self.replicas), CALM_UNTIL + between(rng, 0, 12_000));
        for other in (0..self.replicas).filter(|&other| other != victim) {
            self.add(Harm::Lag(between(rng, 100, 900)), Some(other), CALM_UNTIL, secs(50));
        }
        let harm = [Harm::Restart, Harm::Drain, Harm::Forbidden(Feeds::Auxiliary), Harm::Partition];
        self.add(harm[rng.usize(..4)].clone(), Some(victim), from, secs(25));
        self.promise = Promise { name: LAGGING, longest_gap: Some(self.period + secs(1)), ..self.promise };
    }

    /// Then a third replica must list, as in a ring without standbys.
    fn standby_fails_with_holder(&mut self, rng: &mut Rng) {
        self.replicas = self.replicas.max(3);
        let from = CALM_UNTIL + between(rng, 0, 12_000);
        for victim in 0..2 {
            let harm = [Harm::Crash, Harm::Partition, Harm::Pause, Harm::Stuck(Feeds::All)];
            self.add(harm[rng.usize(..4)].clone(), Some(victim), from, secs(30));
        }
        self.promise.name = "holder and standby fail together";
    }

    fn standby_fails_before_holder(&mut self, rng: &mut Rng) {
        self.replicas = self.replicas.max(3);
        self.list_takes = between(rng, 100, if self.is_listed { 3000 } else { 10_000 });
        let from = CALM_UNTIL + between(rng, 0, 12_000);
        let replaced = self.period * 2 + self.filling_time();
        let feeds = self.some_feeds(rng);
        // Only a change shows that a watch with a witness is stuck.
        self.changes_every = Some(secs(1));
        self.add(
            Harm::Stuck(if feeds == Feeds::Auxiliary { Feeds::All } else { feeds }),
            Some(0),
            from,
            replaced + secs(20),
        );
        self.add(Harm::Crash, Some(1), from + replaced, secs(20));
        self.promise = Promise { name: REPLACED, lists_nothing: true, ..self.promise };
    }

    /// Each replica is ended only once the last one's replacement says that it is ready.
    fn paced_rolling_update(&mut self, rng: &mut Rng) {
        self.replicas = self.replicas.min(4);
        self.list_takes = between(rng, 100, if self.is_listed { 3000 } else { 10_000 });
        self.renames = true;
        self.new_count = Some([1, 3, 12, 30][rng.usize(..4)]).filter(|_| !self.is_listed);
        self.add(Harm::Rollout, None, CALM_UNTIL, (self.filling_time() + secs(10)) * self.replicas as u32);
        self.promise = Promise {
            name: if self.new_count.is_some() {
                "resharding, LIST of up to 10 s"
            } else {
                "rolling update, LIST of up to 10 s"
            },
            longest_gap: Some(secs(2)),
            ..self.promise
        };
    }
}
