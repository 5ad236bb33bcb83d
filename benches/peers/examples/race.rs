//! Has two kube-leader-election candidates try for an expired Lease at once, as often as the
//! argument says, and prints how often both were told that they lead.

use std::time::Duration;

use k8s_openapi::api::coordination::v1::Lease;
use kube::api::PostParams;
use kube::{Api, Client};
use kube_leader_election::{LeaseLock, LeaseLockParams, LeaseLockResult};
use serde_json::json;

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let races: u32 = std::env::args().nth(1).ok_or("usage: race COUNT")?.parse()?;
    let client = Client::try_default().await?;
    let mut double_wins = 0;
    for race in 0..races {
        let name = format!("race-{}-{race}", std::process::id());
        let spec = json!({"holderIdentity": "gone", "leaseDurationSeconds": 1, "leaseTransitions": 0, "renewTime": "2020-01-01T00:00:00.000000Z"});
        let expired: Lease = serde_json::from_value(json!({"metadata": {"name": name}, "spec": spec}))?;
        Api::namespaced(client.clone(), "default").create(&PostParams::default(), &expired).await?;
        let wins = async |holder: &str| {
            let (holder_id, lease_name) = (holder.to_owned(), name.clone());
            let params = LeaseLockParams { holder_id, lease_name, lease_ttl: Duration::from_secs(15) };
            let outcome = LeaseLock::new(client.clone(), "default", params).try_acquire_or_renew().await;
            matches!(outcome, Ok(LeaseLockResult::Acquired(_)))
        };
        match tokio::join!(wins("a"), wins("b")) {
            (false, false) => return Err(format!("nobody won {name}").into()),
            (a, b) => double_wins += u32::from(a && b),
        }
    }
    println!("{double_wins}");
    Ok(())
}
