//! Starting a control plane without starving the tests that are running.

use std::time::{Duration, Instant};

use dogwatch::testbed::{ControlPlane, ControlPlaneBuilder};

/// The share of the processors' time above which no further test begins.
const BUSY: f64 = 0.6;

/// On a machine that something else keeps busy, tests begin this far apart, so only a few overlap.
const LONGEST_WAIT: Duration = Duration::from_secs(20);

pub async fn start_plane() -> ControlPlane {
    start_when_calm(ControlPlane::builder()).await
}

/// A starved API server takes seconds for a write, which breaks other tests' deadlines. So it is the
/// room on the processors, and not the number of threads, that decides how many tests run at once.
///
/// When the test ends, the control plane fails it if a replica has written without its shard.
pub async fn start_when_calm(plane: ControlPlaneBuilder) -> ControlPlane {
    static TURN: tokio::sync::Mutex<()> = tokio::sync::Mutex::const_new(());
    let _turn = TURN.lock().await;
    let began = Instant::now();
    while busy_share().await > BUSY && began.elapsed() < LONGEST_WAIT {}
    plane.check_one_writer().start().await.unwrap()
}

async fn busy_share() -> f64 {
    let (spare_before, all_before) = processor_time();
    tokio::time::sleep(Duration::from_millis(500)).await;
    let (spare, all) = processor_time();
    1.0 - (spare - spare_before) / (all - all_before)
}

/// Spare time, and all time. Work of low priority gives way, so its time is spare.
fn processor_time() -> (f64, f64) {
    let stat = std::fs::read_to_string("/proc/stat").unwrap();
    let ticks: Vec<f64> = stat.split_whitespace().skip(1).take(8).map(|it| it.parse().unwrap()).collect();
    let (nice, idle, waiting_for_disk) = (ticks[1], ticks[3], ticks[4]);
    (nice + idle + waiting_for_disk, ticks.iter().sum())
}
