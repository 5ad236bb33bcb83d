//! Stands for an operator that a ring replaces: it campaigns for the Lease `default/old-operator`
//! with kube-leader-election, and prints `leading` or `following` each second.

use std::time::Duration;

use kube_leader_election::{LeaseLock, LeaseLockParams, LeaseLockResult};

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), kube::Error> {
    let params = LeaseLockParams {
        holder_id: format!("old-{}", std::process::id()),
        lease_name: "old-operator".into(),
        lease_ttl: Duration::from_secs(6),
    };
    let lock = LeaseLock::new(kube::Client::try_default().await?, "default", params);
    loop {
        match lock.try_acquire_or_renew().await {
            Ok(LeaseLockResult::Acquired(_)) => println!("leading"),
            Ok(LeaseLockResult::NotAcquired(_)) => println!("following"),
            Err(error) => println!("error: {error}"),
        }
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
}
