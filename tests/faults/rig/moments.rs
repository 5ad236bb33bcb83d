//! The moments at which a fault does most harm.

use std::time::Duration;

use dogwatch::testbed::{Fault, Requests, Rule};
use jiff::Timestamp;
use tokio::time::{sleep, timeout};

use super::{Incident, TAKEOVER, timestamp};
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

/// Ends the open watches, and returns when the fault has struck a new one.
pub async fn strike_watches(replica: &Replica, watches: Requests, fault: Fault) -> (Rule, Timestamp) {
    let rule = replica.proxy.inject_now(watches, fault);
    let struck = first_hit(&rule).await;
    (rule, struck)
}

impl Incident<'_> {
    /// Returns just after the victim has written its Lease, which is when a fault leaves the others longest to wait.
    /// On a busy machine the work before may have needed a long permit, so that is let run out.
    pub async fn lease_renewed(&self) {
        let beats = Requests::verb("update").resource("leases");
        for _ in 0..3 {
            next_request(self.victim, &beats).await;
            promptly("the beat is answered", || self.victim.proxy.count_open(beats.clone()) == 0).await;
            if self.fleet.ledger().latest(self.shards[0]).is_some_and(|it| it.duration <= TAKEOVER) {
                break;
            }
        }
    }
}
