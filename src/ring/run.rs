//! A replica's time in a ring, from starting its tasks to handing its shards over.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use futures::future::BoxFuture;
use tokio_util::sync::CancellationToken;

use super::driver::Driver;
use super::replica::Replica;
use super::work::Work;
use crate::gate::{Gate, LockFile};
use crate::lease::api::{Leases, RingLeases};
use crate::lease::predecessor;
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
    let Replica { context, lease_namespace, .. } = &*replica;
    let standbys = settings.standby_count();
    let Settings { ring, identity, .. } = settings;
    replica.status.show(work.status());

    tasks.push(("access reviews".into(), Box::pin(Arc::clone(&replica.rights).review_for_ever())));
    let barred = Arc::new(AtomicBool::new(settings.predecessor.is_some()));
    if let Some((namespace, name)) = settings.predecessor {
        let (leases, barred) = (Leases::new(context.transport.pool(), &namespace), Arc::clone(&barred));
        let allow = move |may_work: bool| barred.store(!may_work, Ordering::Relaxed);
        let (context, holder) = (Arc::clone(context), format!("dogwatch/{lease_namespace}/{ring}"));
        let deadline =
            move || Moment::now() + context.timing().write_patience() + context.timing().poll_gap();
        let keep = predecessor::keep(leases, name, holder, deadline, allow);
        tasks.push(("predecessor Lease".into(), Box::pin(keep)));
    }

    let random = getrandom::u64().map_err(|error| Error::Process(format!("no randomness: {error}")))?;
    let mut profile = Profile {
        version: env!("CARGO_PKG_VERSION").into(),
        namespaces: settings.namespaces,
        selector: settings.namespace_selector,
        standbys,
        location: settings.location,
        ..Profile::default()
    };
    work.describe(&mut profile);
    let (holder, timing) = (format!("{identity}_{random:016x}"), context.timing());
    let mut machine = Machine::new(holder.as_str().into(), profile, settings.shards, timing, Moment::now());
    if let Some(directory) = settings.state_dir {
        take_lock(&directory.join(format!("{ring}.lock")), &holder, &replica.gate, &mut machine)?;
    }
    let leases = Leases::new(context.transport.pool(), lease_namespace);
    let driver = Driver {
        machine,
        leases: Arc::new(RingLeases::new(leases, ring.clone(), timing.period)),
        reporter: Reporter::new(Arc::clone(&context.metrics), ring, identity, lease_namespace.clone()),
        replica: Arc::clone(&replica),
        orders: Default::default(),
        work,
        barred,
    };

    let supervisor = &context.supervisor;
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
    }
    tracing::info!("shutting down: handing over the shards");
    leave.cancel();
    // The machine is done in time, unless it is the task that hangs.
    let _ = tokio::time::timeout(LEAVE_WITHIN + millis(300), left.cancelled()).await;
    replica.gate.shut_all();
    Ok(())
}

/// Tells the machine of the process that had the lock before, and has the gate do the same for the next.
fn take_lock(path: &Path, holder: &str, gate: &Gate, machine: &mut Machine) -> Result<(), Error> {
    let taken = LockFile::take(path, holder).map_err(|error| Error::Setting {
        setting: "state directory",
        problem: format!("cannot use {path:?}: {error}"),
    })?;
    let Some((lock_file, former)) = taken else {
        tracing::warn!(?path, "another process uses the state directory, so this one does without");
        return Ok(());
    };
    gate.note_writes_in(lock_file);
    former.into_iter().for_each(|(former, quiet_from)| machine.follow(former, quiet_from));
    Ok(())
}
