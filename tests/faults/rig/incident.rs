//! One fault on one replica, and what must be true of it afterwards.

use std::collections::BTreeMap;
use std::time::Duration;

use dogwatch::shard_of;
use dogwatch::testbed::Requests;
use jiff::Timestamp;
use serde_json::Value;

use super::{Fleet, L, SHARDS, Work, secs};
use crate::common::{Replica, equal, eventually, field, shares_the_processor};

pub struct Incident<'a> {
    pub fleet: &'a Fleet,
    pub victim: &'a Replica,
    /// What the victim held when it began; never nothing.
    pub shards: Vec<u16>,
    pub namespaces: Vec<String>,
    pub began: Timestamp,
    what: &'a str,
    lines_before: usize,
}

impl Fleet {
    pub fn incident<'a>(&'a self, what: &'a str, victim: usize) -> Incident<'a> {
        let victim = &self.replicas[victim];
        let shards = self.ledger().shards_of(victim.identity());
        let mut namespaces = self.namespaces.clone();
        namespaces.retain(|name| shards.contains(&shard_of(name, SHARDS)));
        assert!(!namespaces.is_empty(), "{what}: {} serves nothing", victim.identity());
        let lines_before = victim.logs().len();
        Incident { fleet: self, victim, shards, namespaces, began: Timestamp::now(), what, lines_before }
    }
}

impl Incident<'_> {
    /// Makes a round of work, which others must serve within `bound` of `struck`. The victim's
    /// shards move once each, and no other does.
    pub async fn expect_takeover(&self, struck: Timestamp, bound: Duration) {
        let work = Work::round(self.fleet).await;
        // Other tests starve the API server, so the permits grow. P1 then promises only the lease period.
        let slowest = self.fleet.ledger().slowest_write(struck - secs(5), work.served(self.fleet).await);
        let is_starved = shares_the_processor() && slowest > secs(1) / 2;
        self.fleet
            .expect_served(self.what, &work, struck, if is_starved { bound.max(L) } else { bound })
            .await;
        for namespace in &self.namespaces {
            assert_ne!(work.finisher(self.fleet, namespace), self.victim.identity(), "in {namespace}");
        }
        self.assert_moved_once();
    }

    /// Others hold the victim's shards within `bound` of `struck`.
    pub async fn expect_shards_lost(&self, struck: Timestamp, bound: Duration) {
        let lost = eventually("the victim's shards move", async || {
            let ledger = self.fleet.ledger();
            self.shards
                .iter()
                .map(|&shard| ledger.acquired_since(shard, self.began))
                .collect::<Option<Vec<_>>>()
        });
        let what = format!("{}, until others hold its shards", self.what);
        self.fleet.measure(&what, struck, lost.await.into_iter().max().unwrap(), bound);
    }

    pub fn assert_moved_once(&self) {
        assert_eq!(self.fleet.ledger().moves_since(self.began), self.shards, "{}: the moves", self.what);
    }

    /// Makes a round of work, which must be served within `bound` of `struck` with no hand-over.
    pub async fn expect_no_hand_over(&self, struck: Timestamp, bound: Duration) {
        let work = Work::round(self.fleet).await;
        self.fleet.expect_served(self.what, &work, struck, bound).await;
        self.fleet.ledger().assert_no_hand_over_since(self.began);
    }

    /// The victim is alive but not ready, and both its log and `/readyz` say why.
    pub async fn expect_unready(&self, in_readyz: &str, in_log: &str) {
        eventually(&format!("{}: /readyz fails with {in_readyz:?}", self.what), async || {
            let (status, checks) = self.victim.get("/readyz?verbose").await;
            if status == 503 && checks.contains(in_readyz) { Ok(()) } else { Err(checks) }
        })
        .await;
        equal(self.victim.get("/livez").await.0, 200).unwrap();
        self.expect_logged("WARN", in_log).await;
    }

    /// Every other replica is alive and ready.
    pub async fn expect_others_ready(&self) {
        for replica in self.fleet.replicas.iter().filter(|it| it.identity() != self.victim.identity()) {
            for route in ["/livez?verbose", "/readyz?verbose"] {
                let (status, checks) = replica.get(route).await;
                assert_eq!(status, 200, "{}: {route} of {}: {checks}", self.what, replica.identity());
            }
        }
    }

    pub async fn expect_logged(&self, level: &str, text: &str) {
        let says_it = |line: &Value| field(line, "level") == Some(level) && line.to_string().contains(text);
        let what = format!("{}: {} logs {text:?} as {level}", self.what, self.victim.identity());
        eventually(&what, async || self.lines().iter().any(says_it)).await;
    }

    /// The victim goes on trying for a while, and has still said nothing more than once.
    pub async fn expect_no_flood(&self) {
        let (before, wait) = (self.attempts(), secs(3));
        tokio::time::sleep(wait).await;
        eventually("the victim tries again", async || self.attempts() > before).await;
        self.assert_no_flood();
    }

    pub fn assert_no_flood(&self) {
        let mut counts = BTreeMap::<_, usize>::new();
        for mut line in self.lines() {
            line.as_object_mut().unwrap().retain(|key, _| !key.starts_with("time"));
            *counts.entry(line.to_string()).or_default() += 1;
        }
        // Events have two feeds, which fail in the same words.
        counts.retain(|line, count| *count > if line.contains(r#""resource":"events""#) { 2 } else { 1 });
        assert!(counts.is_empty(), "{}: lines were repeated: {counts:#?}", self.what);
    }

    /// Lifts the fault. The victim says that it has recovered, and is ready again.
    pub async fn expect_recovery(&self, in_log: &str) {
        self.victim.proxy.lift_all();
        self.victim.wait_ready().await;
        self.expect_logged("INFO", in_log).await;
    }

    fn attempts(&self) -> u64 {
        self.victim.proxy.count(Requests::all().except_leases())
    }

    fn lines(&self) -> Vec<Value> {
        self.victim.logs().split_off(self.lines_before)
    }
}
