//! The four example operators: with and without a ring, and under the fault table.
//!
//! A plain `cargo test` builds them. With `--test library`, add `--examples`.

mod certificates;
mod documents;
mod replicator;
mod tenants;

use std::process::Command;
use std::time::Duration;

use dogwatch::testbed::{ControlPlane, FaultTable, Job, Process, Trial};
use serde_json::Value;

use crate::common::{eventually, start_plane};

pub const L: Duration = Duration::from_secs(15);

pub trait Example: Sized {
    const NAME: &str;

    /// Installs what it needs.
    async fn prepare(plane: &ControlPlane) -> Self;

    fn configure(&self, _: &mut Command) {}

    fn work(job: &Job) -> Value;

    async fn is_served(&self, plane: &ControlPlane, job: &Job) -> bool;

    /// Changes what `job` relates to, and waits for the operator to follow.
    async fn follows_its_relations(&self, plane: &ControlPlane, job: &Job);

    fn command(&self, suffix: &str) -> Command {
        let tests = std::env::current_exe().unwrap();
        let program = tests.ancestors().nth(2).unwrap().join(format!("examples/{}{suffix}", Self::NAME));
        assert!(program.exists(), "{} is missing: run `cargo build --examples`", program.display());
        let mut command = Command::new(program);
        self.configure(&mut command);
        command
    }
}

pub use documents::Documents;
pub use tenants::Tenants;

pub async fn plane() -> ControlPlane {
    start_plane().await
}

pub async fn table_of<E: Example>(suffix: &str, trials: &[Trial]) -> FaultTable {
    let plane = plane().await;
    let example = E::prepare(&plane).await;
    let submit = async |job: &Job| plane.apply_object(&E::work(job)).await;
    let is_served = async |job: &Job| example.is_served(&plane, job).await;
    let table = plane.fault_table(trials, || example.command(suffix), submit, is_served).await.unwrap();
    println!("measured: {}{suffix}\n{table}", E::NAME);
    table
}

/// The stock operator, then two replicas of the ported one.
async fn both_versions_work<E: Example>(plane: &ControlPlane) {
    let example = E::prepare(plane).await;
    for (suffix, replicas) in [("-stock", 1), ("", 2)] {
        let name = format!("{}{suffix}", E::NAME);
        let spawn = |number| {
            let (mut command, identity) = (example.command(suffix), format!("{name}-{number}"));
            command.env("KUBECONFIG", plane.kubeconfig()).env("DOGWATCH_IDENTITY", &identity);
            Process::spawn(command, plane.dir().join(format!("{identity}.log"))).unwrap()
        };
        let replicas: Vec<_> = (0..replicas).map(spawn).collect();
        let job = Job::new(&name, &name);
        plane.create_namespaces([&name]).await.unwrap();
        plane.apply_object(&E::work(&job)).await.unwrap();
        eventually(&format!("{name} serves"), async || {
            example.is_served(plane, &job).await.then_some(()).ok_or_else(|| replicas[0].log())
        })
        .await;
        example.follows_its_relations(plane, &job).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn each_does_its_job_before_and_after_the_port() {
    let plane = plane().await;
    tokio::join!(
        both_versions_work::<certificates::Certificates>(&plane),
        both_versions_work::<Documents>(&plane),
        both_versions_work::<replicator::Replicator>(&plane),
        both_versions_work::<Tenants>(&plane),
    );
}

async fn passes_the_fault_table<E: Example>() {
    let table = table_of::<E>("", Trial::ALL).await;
    assert!(table.rows.len() == Trial::ALL.len() && table.passes(L), "{table}");
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "slow"]
async fn full_certificates_pass_the_fault_table() {
    passes_the_fault_table::<certificates::Certificates>().await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "slow"]
async fn full_documents_pass_the_fault_table() {
    passes_the_fault_table::<Documents>().await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "slow"]
async fn full_the_replicator_passes_the_fault_table() {
    passes_the_fault_table::<replicator::Replicator>().await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "slow"]
async fn full_tenants_pass_the_fault_table() {
    passes_the_fault_table::<Tenants>().await;
}
