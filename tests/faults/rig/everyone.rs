//! What is done to, and asked of, a whole ring.

use std::time::Duration;

use dogwatch::testbed::{Fault, Proxy, Requests, Rule};
use jiff::Timestamp;

use super::{Chore, Fleet, Work, secs, sleep_until};
use crate::common::{LEASE_NAMESPACE, dogwatch, eventually};

impl Fleet {
    pub fn inject_everywhere(&self, requests: &Requests, fault: Fault) -> Vec<Rule> {
        let is_refusal = matches!(fault, Fault::Forbidden | Fault::Unauthorized | Fault::Gone);
        let inject = if is_refusal { Proxy::inject_now } else { Proxy::inject };
        self.replicas.iter().map(|replica| inject(&replica.proxy, requests.clone(), fault)).collect()
    }

    pub fn lift_everywhere(&self) {
        self.replicas.iter().for_each(|replica| replica.proxy.lift_all());
    }

    /// How many such requests the replicas have sent.
    pub fn count(&self, requests: &Requests) -> u64 {
        self.replicas.iter().map(|replica| replica.proxy.count(requests.clone())).sum()
    }

    /// How many pages the replicas' feeds have listed.
    pub fn lists(&self) -> u64 {
        self.count(&Requests::lists().except_leases())
    }

    /// How many connections the replicas have made.
    pub fn connections(&self) -> u64 {
        self.replicas.iter().map(|replica| replica.proxy.connections()).sum()
    }

    /// Creates a Notebook each second, in one namespace after another, however slow the server is.
    pub async fn trickle(&self, length: Duration) -> Work {
        let made = Timestamp::now();
        let create = async |(second, namespace): (u64, &String)| {
            sleep_until(made + secs(second)).await;
            let chore = Chore::Create(format!("n-{}-{second}", made.as_millisecond()));
            Work::make(self, [(namespace.clone(), chore)]).await
        };
        let creations = (0..length.as_secs()).zip(self.namespaces.iter().cycle()).map(create);
        let works = futures::future::join_all(creations).await;
        sleep_until(made + length).await;
        Work::joined(works)
    }

    /// Expects all of `work` to be served, and each new Notebook to have its StatefulSet within `bound`.
    pub async fn expect_started(&self, what: &str, work: &Work, bound: Duration) {
        work.served(self).await;
        let (created, started) = work.longest_start(self);
        self.measure(what, created, started, bound);
    }

    /// No shard has changed hands since `time`.
    pub fn assert_steady_since(&self, time: Timestamp) {
        self.ledger().assert_no_hand_over_since(time);
    }

    /// Waits until the ring allows for no slowness, as it may after a start on a busy machine. Only then
    /// is the lease period L.
    pub async fn await_quick(&self) {
        eventually("the API server counts as quick", async || {
            self.status().await.slowness.map_or(Ok(()), Err)
        })
        .await;
    }

    /// Waits for `dogwatch status` to say `text`, and returns when it did.
    pub async fn expect_status(&self, text: &str) -> Timestamp {
        self.await_status(text, |_, output| output.contains(text)).await
    }

    /// As [`Self::expect_status`], with exit code 1.
    pub async fn expect_problem(&self, text: &str) -> Timestamp {
        self.await_status(text, |code, output| code == Some(1) && output.contains(text)).await
    }

    /// Waits for `dogwatch status` to exit with 0, and no longer to say `text`.
    pub async fn expect_all_clear(&self, text: &str) {
        self.await_status(&format!("no more {text}"), |code, output| {
            code == Some(0) && !output.contains(text)
        })
        .await;
    }

    /// The exit code and the output of `dogwatch status`.
    pub async fn run_status(&self) -> (Option<i32>, String) {
        let mut status = tokio::process::Command::from(dogwatch());
        status.env("KUBECONFIG", self.plane.kubeconfig()).args(["status", "-n", LEASE_NAMESPACE]);
        let output = status.kill_on_drop(true).output().await.unwrap();
        (output.status.code(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
    }

    async fn await_status(&self, what: &str, fits: impl Fn(Option<i32>, &str) -> bool) -> Timestamp {
        eventually(&format!("status says: {what}"), async || {
            let (code, text) = self.run_status().await;
            if fits(code, &text) {
                return Ok(Timestamp::now());
            }
            // Each look starts a process, which takes processor time from the replicas.
            tokio::time::sleep(Duration::from_millis(400)).await;
            Err((code, text))
        })
        .await
    }
}
