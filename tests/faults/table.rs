//! `dogwatch run` under the fault table that the testbed offers to any operator.

use dogwatch::testbed::{Job, Trial};

use crate::common::{Namespace, dogwatch, install_crds, start_plane};
use crate::rig::{L, notebook};

#[tokio::test(flavor = "multi_thread")]
#[ignore = "slow"]
async fn full_the_notebook_operator_passes() {
    let plane = start_plane().await;
    install_crds(&plane).await;
    let command = || {
        let mut command = dogwatch();
        command.arg("run");
        command
    };
    let submit = async |job: &Job| plane.apply_in(&job.namespace, &notebook(&job.name).to_string()).await;
    let is_served = async |job: &Job| {
        Namespace::existing(&plane, &job.namespace).api("StatefulSet").get(&job.name).await.is_ok()
    };
    let table = plane.fault_table(Trial::ALL, command, submit, is_served).await.unwrap();
    println!("measured: dogwatch run\n{table}");
    assert!(table.passes(L), "{table}");
}
