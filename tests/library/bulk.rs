//! Work that grows with a shard never runs on the task that renews the Leases.

use std::borrow::Cow;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use dogwatch::{Action, Ring};
use kube::Resource;
use kube::api::ObjectMeta;
use kube::core::NamespaceResourceScope;
use kube::runtime::watcher;
use parking_lot::RwLock;
use serde::{Deserialize, Serialize};

use crate::common::{eventually, throughout};
use crate::support::*;

static MAY_DROP: RwLock<()> = RwLock::new(());
static IS_DROPPING: AtomicBool = AtomicBool::new(false);

/// A Widget that takes as long to free as a whole shard of any size.
#[derive(Clone, Debug, Serialize, Deserialize)]
struct Heavy {
    metadata: ObjectMeta,
}

impl Drop for Heavy {
    fn drop(&mut self) {
        IS_DROPPING.store(true, Ordering::Relaxed);
        drop(MAY_DROP.read());
    }
}

impl Resource for Heavy {
    type DynamicType = ();
    type Scope = NamespaceResourceScope;

    fn kind(unit: &()) -> Cow<'_, str> {
        Widget::kind(unit)
    }

    fn group(unit: &()) -> Cow<'_, str> {
        Widget::group(unit)
    }

    fn version(unit: &()) -> Cow<'_, str> {
        Widget::version(unit)
    }

    fn plural(unit: &()) -> Cow<'_, str> {
        Widget::plural(unit)
    }

    fn meta(&self) -> &ObjectMeta {
        &self.metadata
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        &mut self.metadata
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[expect(clippy::await_holding_lock, reason = "holding it is the fault")]
async fn freeing_a_shard_does_not_hold_up_the_renewal_of_another() {
    let plane = plane_with_widgets().await;
    for namespace in NAMESPACES {
        put_widget(&plane, namespace, "heavy", 1).await;
    }
    let register = |ring: &Ring| {
        let reconcile = async |_, _| kube::Result::<_>::Ok(Action::await_change());
        ring.controller::<Heavy>(watcher::Config::default()).reconcile(reconcile, retry, Arc::new(()));
    };
    // A standby would keep the shard.
    let a = Member::start_with(&plane, "a", settings("a").standbys(0), register).await;
    a.holds(2).await;

    let _no_drop_ends = MAY_DROP.write();
    let b = Member::start(&plane, "b", register).await;
    b.holds(1).await;
    eventually("a frees the shard that it gave up", async || IS_DROPPING.load(Ordering::Relaxed)).await;
    let kept = a.handle.tenure(a.held()[0]).unwrap();
    throughout(Duration::from_secs(15), "a keeps its other shard", async || kept.is_valid()).await;
}
