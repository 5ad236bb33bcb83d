//! A replica's time in a ring, from starting its tasks to handing its shards over.

use std::path::Path;
use std::sync::Arc;

use futures::future::{BoxFuture, OptionFuture};
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use super::crashes::CrashFile;
use super::driver::Driver;
use super::replica::Replica;
use super::work::Work;
use crate::gate::{Gate, LockFile};
use crate::lease::api::Leases;
use crate::lease::predecessor;
use crate::lease::ring::RingLeases;
use crate::observe::Reporter;
use crate::protocol::{LEAVE_WITHIN, Machine, Moment, Profile, millis};
use crate::{Error, Settings};

/// Something that runs for as long as the ring does.
pub(crate) type NamedTask = (String, BoxFuture<'static, ()>);

pub(crate) async fn run(
    replica: Arc<Replica>,
    settings: Settings,
    work: Box<dyn Work>,
    mut tasks: Vec<NamedTask>,
    shutdown: impl Future<Output = ()>,
) -> Result<(), Error> {
    let Replica { transport, metrics, supervisor, ring: link, lease_namespace, .. } = &*replica;
    let count = settings.shard_count();
    let permits = settings.permits();
    let Settings { ring, identity, .. } = settings;
    replica.status.show(work.status());

    tasks.push(("access reviews".into(), Box::pin(Arc::clone(&replica.rights).review_for_ever())));
    let (checked, pool) = (Arc::clone(&replica), transport.pool());
    let check = async move { checked.client.deadlines.check_for_ever(pool, &checked.ring).await };
    tasks.push(("deadlines of writes".into(), Box::pin(check)));
    let barred_from = settings.predecessor.is_some().then(Arc::<Mutex<Moment>>::default);
    if let Some(((namespace, name), barred_from)) = settings.predecessor.zip(barred_from.clone()) {
        let leases = Leases::new(transport.pool(), &namespace);
        let allow = move |until| *barred_from.lock() = until;
        let (link, holder) = (Arc::clone(link), format!("dogwatch/{lease_namespace}/{ring}"));
        let deadline = move || Moment::now() + link.timing().write_timeout() + link.timing().read_delay();
        let keep = predecessor::keep(leases, name, holder, deadline, allow);
        tasks.push(("predecessor Lease".into(), Box::pin(keep)));
    }

    let random = getrandom::u64().map_err(|error| Error::Process(format!("no randomness: {error}")))?;
    let mut profile = Profile {
        version: env!("CARGO_PKG_VERSION").into(),
        count,
        namespaces: settings.namespaces,
        selector: settings.namespace_selector,
        asked_count: settings.shards,
        standbys: settings.standbys,
        location: settings.location,
        ..Profile::default()
    };
    work.describe(&mut profile);
    let (holder, timing) = (format!("{identity}_{random:016x}"), link.timing());
    let mut machine = Machine::new(holder.as_str().into(), profile, permits, timing.period, Moment::now());
    let state = settings.state_dir.map(|directory| {
        use_state_dir(&directory, &ring, &holder, &replica.gate, &mut machine).map_err(|error| {
            Error::Setting {
                setting: "state directory",
                problem: format!("cannot use {directory:?}: {error}"),
            }
        })
    });
    let crash_file = state.transpose()?.flatten();
    let leases = Leases::new(transport.pool(), lease_namespace);
    let driver = Driver {
        machine,
        leases: Arc::new(RingLeases::new(leases, ring.clone())),
        reporter: Reporter::new(Arc::clone(metrics), ring, identity, lease_namespace.clone()),
        replica: Arc::clone(&replica),
        orders: Default::default(),
        work,
        barred_from,
    };

    let (leave, left) = (CancellationToken::new(), CancellationToken::new());
    let (driving, has_left) = (driver.run(leave.clone()), left.clone().drop_guard());
    let drive = async move {
        driving.await;
        drop(has_left);
        std::future::pending().await
    };
    tasks.push(("Leases".into(), Box::pin(drive)));
    let _tasks: Vec<_> = tasks.into_iter().map(|(name, task)| supervisor.spawn(name, task)).collect();

    let give_up_if_broken = async {
        supervisor.broken().await;
        leave.cancel();
        std::future::pending().await
    };
    tokio::select! {
        () = shutdown => {}
        () = supervisor.look_for_hung_tasks() => {}
        () = give_up_if_broken => {}
        Some(()) = OptionFuture::from(crash_file.as_ref().map(CrashFile::forget_in_time)) => {}
    }
    // The kubelet ends a broken replica with SIGTERM, which must count as a crash all the same.
    if let Some(crash_file) = crash_file.filter(|_| supervisor.fault().is_none()) {
        crash_file.note_clean_exit();
    }
    tracing::info!("shutting down: handing over the shards");
    leave.cancel();
    // The machine is done in time, unless it is the task that hangs.
    let _ = tokio::time::timeout(LEAVE_WITHIN + millis(300), left.cancelled()).await;
    replica.gate.shut_all();
    Ok(())
}

/// Tells the machine of the processes that used the directory before, and prepares the same for the next.
/// `None` if a running process has it.
fn use_state_dir(
    directory: &Path,
    ring: &str,
    holder: &str,
    gate: &Gate,
    machine: &mut Machine,
) -> std::io::Result<Option<CrashFile>> {
    let Some((lock_file, former)) = LockFile::take(&directory.join(format!("{ring}.lock")), holder)? else {
        tracing::warn!(?directory, "another process uses the state directory, so this one does without");
        return Ok(None);
    };
    gate.note_writes_in(lock_file);
    let (crash_file, crashes) = CrashFile::open(directory.join(format!("{ring}.crashes")))?;
    machine.follow(former, crashes);
    Ok(Some(crash_file))
}
