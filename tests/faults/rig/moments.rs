//! The moments at which a fault does most harm.

use std::time::Duration;

use dogwatch::testbed::{Requests, Rule, Term};
use jiff::Timestamp;
use tokio::time::{sleep, timeout};

use super::{Incident, secs, timestamp};
use crate::common::{Replica, TIMEOUT};

/// Waits on something that is cheap to look at, and returns without delay.
pub async fn promptly(what: &str, mut holds: impl FnMut() -> bool) {
    let wait = async {
        while !holds() {
            sleep(Duration::from_millis(10)).await;
        }
    };
    timeout(TIMEOUT, wait).await.unwrap_or_else(|_| panic!("waited in vain for: {what}"));
}

/// Waits for a fault to strike, and returns when it first did.
pub async fn first_hit(rule: &Rule) -> Timestamp {
    promptly("the fault strikes", || rule.hits() > 0).await;
    timestamp(rule.first_hit().unwrap())
}

/// Waits until no watch is left through which the replica could learn of new work.
pub async fn watches_closed(replica: &Replica) {
    promptly("the open watches end", || replica.proxy.count_open(Requests::watches()) == 0).await;
}

pub async fn next_request(replica: &Replica, requests: &Requests) {
    let before = replica.proxy.count(requests.clone());
    promptly(&format!("{requests:?}"), || replica.proxy.count(requests.clone()) > before).await;
}

impl Incident<'_> {
    /// Returns as a watch of Pods has just opened, so that silence takes longest to notice.
    pub async fn window_opens(&self) {
        let pods = self.fleet.feeds_of(&self.namespaces[0], Requests::watches().resource("pods"));
        next_request(self.victim, &pods).await;
        // The other feeds open their watches at about the same moment, and must be open too.
        sleep(Duration::from_millis(100)).await;
    }

    /// Returns just after the victim has renewed a shard, which is when a fault leaves the others longest to
    /// wait. A renewal that rests on a fresh proof lasts longest, so this waits up to three renewals for one.
    pub async fn lease_renewed(&self) {
        let (renewals, deadline) = (Requests::verb("update").resource("leases"), Timestamp::now() + secs(9));
        while Timestamp::now() < deadline {
            let since = Timestamp::now();
            next_request(self.victim, &renewals).await;
            promptly("the renewal is answered", || self.victim.proxy.count_open(renewals.clone()) == 0).await;
            let is_it = |term: &Term| term.from >= since && term.duration >= secs(11);
            if self.fleet.ledger().latest(self.shards[0]).is_some_and(is_it) {
                return;
            }
        }
    }
}
