//! What fails on this replica, as it tells the others, and what fails on them, which it tries too.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use super::ring::Ring;
use crate::protocol::{
    Check, Clock, Fault, Health, Moment, Note, Report, Score, Shard, Stage, StandbyState, Timing, Trouble,
    secs,
};

/// A fault stands if it has lasted this long, even if no second attempt has ended.
const LASTING: Duration = secs(3);

/// How many faults a Lease names in all. Each shard keeps enough for its refused writes.
const MOST_NAMED: usize = 256;

/// How many L the LIST of a shard may take, or keep timing out. Each try is given longer than the last.
pub(super) const SLOW_LIST: u32 = 8;

#[derive(Debug)]
struct Spell {
    since: Moment,
    score: Score,
    stage: Stage,
    /// When that stage began.
    staged_at: Moment,
    /// Since when the holder has done better.
    outdone_since: Option<Moment>,
}

#[derive(Debug, Default)]
pub(crate) struct Troubles {
    spells: BTreeMap<Shard, Spell>,
    /// The checks that fail on other replicas, and since when that has been known.
    pub(crate) probes: BTreeMap<Arc<Check>, Moment>,
    /// When one of those last recovered.
    relieved_at: Moment,
    /// When something last recovered here.
    pub(crate) improved_at: Option<Moment>,
}

/// What a shard rests on here: its own checks if it is cached, and the probes of what its holder fails at.
pub(super) fn reports<'h>(ring: &Ring<'_>, health: &'h Health, shard: Shard) -> Vec<&'h Report> {
    let mut reports: Vec<_> = health.shards.get(&shard).iter().flat_map(|it| &it.reports).collect();
    let holders = ring.other_holder(shard).and_then(|holder| holder.trouble(shard));
    for probe in holders.iter().flat_map(|it| &it.faults).filter_map(|fault| health.probes.get(&fault.check))
    {
        if reports.iter().all(|report| report.check != probe.check) {
            reports.push(probe);
        }
    }
    reports
}

impl Troubles {
    pub(crate) fn is_empty(&self) -> bool {
        self.spells.is_empty()
    }

    /// The API server checks rights only when a watch opens, so after one failure all of a shard's watches open
    /// again. They do so too when another replica recovers, or it would seem to do better for a while.
    pub(crate) fn recheck_since(&self, shard: Shard) -> Moment {
        self.spells.get(&shard).map(|spell| spell.since.max(self.relieved_at)).unwrap_or_default()
    }

    /// Returns what to publish, and what fails only here, which is ground for probation.
    pub(crate) fn review<'h>(
        &mut self,
        ring: &Ring<'_>,
        health: &'h Health,
        timing: Timing,
        clock: &Clock,
        notes: &mut Vec<Note>,
    ) -> (Vec<Trouble>, Vec<&'h Report>) {
        self.choose_probes(ring, health, clock.now);
        let (mut troubles, mut shortcomings, now) = (Vec::<Trouble>::new(), Vec::new(), clock.now);
        for &shard in &ring.me.profile.shards {
            let is_mine = ring.is_mine(shard);
            let mut failing = reports(ring, health, shard);
            failing
                .retain(|it| it.failure.is_some() || ((it.loaded || is_mine) && it.is_unproven(now, timing)));
            if failing.is_empty() {
                if self.spells.remove(&shard).is_some() {
                    notes.extend(is_mine.then_some(Note::Recovered { shard }));
                    self.improved_at = Some(now);
                }
                continue;
            }
            let (score, faults) =
                (Score::of(failing.iter().copied()), Fault::summarise(failing.iter().copied()));
            let spell = self.spells.entry(shard).or_insert_with(|| {
                notes.extend(is_mine.then(|| Note::Troubled { shard, faults: faults.clone() }));
                Spell { since: now, score, stage: Stage::Suspected, staged_at: now, outdone_since: None }
            });
            let stage = spell.next_stage(ring, shard, &failing, timing, clock);
            if stage != spell.stage {
                notes.extend(
                    (stage == Stage::Quarantined)
                        .then(|| Note::Quarantined { shard, faults: faults.clone() }),
                );
                (spell.stage, spell.staged_at) = (stage, now);
            }
            if score < std::mem::replace(&mut spell.score, score) {
                self.improved_at = Some(now);
            }

            // The holder needs time to find a fault that they share.
            let is_outdone = ring.other_holder(shard).is_some_and(|holder| holder.score(shard) < score)
                && !ring.is_in_doubt;
            spell.outdone_since = is_outdone.then(|| spell.outdone_since.unwrap_or(now));
            let is_listing =
                |it: &&Report| !it.loaded && it.failure.as_ref().is_some_and(|cause| !cause.refused);
            let time = match failing.iter().all(is_listing)
                && ring.other_holder(shard).is_some_and(|it| it.takes_share())
            {
                true => timing.period * SLOW_LIST,
                false => timing.stale_after() + timing.allowance(now) + secs(1),
            };
            if spell.outdone_since.is_some_and(|since| now.since(since) > time) {
                shortcomings.extend(failing);
            }

            match troubles.iter_mut().find(|it| (it.score, it.stage, &it.faults) == (score, stage, &faults)) {
                Some(same) => _ = same.shards.insert(shard),
                None => troubles.push(Trouble {
                    shards: [shard].into(),
                    score,
                    stage,
                    faults,
                    ..Trouble::default()
                }),
            }
        }
        self.spells.retain(|shard, _| ring.me.profile.shards.contains(shard));
        let most = (MOST_NAMED / troubles.len().max(1)).max(4);
        troubles.iter_mut().for_each(|trouble| trouble.faults.truncate(most));
        (troubles, shortcomings)
    }

    /// What a holder fails at is tried by everyone at once: it is cheap, and shows whether the fault is its own.
    /// What a standby fails at is tried by the holder, whose open watches would hide that for a long time.
    fn choose_probes(&mut self, ring: &Ring<'_>, health: &Health, now: Moment) {
        let troubles = ring.others().flat_map(|member| member.troubles.iter().map(move |it| (member, it)));
        let relevant = troubles.filter(|(member, trouble)| {
            trouble.shards.iter().any(|&shard| {
                let is_its = ring.map.holder(shard) == Some(&member.holder);
                (is_its && ring.me.profile.shards.contains(&shard)) || health.shards.contains_key(&shard)
            })
        });
        let checks = relevant.flat_map(|(_, trouble)| &trouble.faults).map(|fault| &fault.check);
        let probes: BTreeMap<_, _> =
            checks.map(|it| (Arc::clone(it), self.probes.get(it).copied().unwrap_or(now))).collect();
        // The others recover one by one. If each made our watches start over, none would last long enough for a proof.
        if self.probes.keys().any(|check| !probes.contains_key(check))
            && now.since(self.relieved_at) >= secs(2)
        {
            self.relieved_at = now;
        }
        self.probes = probes;
    }
}

impl Spell {
    fn next_stage(
        &self,
        ring: &Ring<'_>,
        shard: Shard,
        failing: &[&Report],
        timing: Timing,
        clock: &Clock,
    ) -> Stage {
        let has_lasted = || clock.has_come(self.staged_at + LASTING + timing.allowance(clock.now));
        let has_failed_again = |report: &&Report| {
            report
                .failure
                .as_ref()
                .is_some_and(|cause| cause.witnessed || report.attempted >= Some(self.since))
        };
        let (score, line) = (Score::of(failing.iter().copied()), ring.line(shard));
        let is_filling = line.iter().any(|it| it.standby_for(shard) == Some(StandbyState::Filling));
        let nobody_does_better =
            || line.iter().all(|it| it.score(shard) >= score) || (!is_filling && has_lasted());
        match self.stage {
            Stage::Suspected if failing.iter().any(has_failed_again) || has_lasted() => Stage::Confirmed,
            Stage::Confirmed if ring.is_mine(shard) && nobody_does_better() => Stage::Quarantined,
            stage => stage,
        }
    }
}
