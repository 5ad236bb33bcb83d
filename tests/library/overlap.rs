//! When answers come late, each watch opens before the end of the last has been heard.

use std::sync::Arc;
use std::time::Duration;

use dogwatch::testbed::{Fault, Requests};
use dogwatch::{Action, Watch};
use kube::runtime::watcher;
use parking_lot::Mutex;

use crate::common::{equal, eventually};
use crate::support::*;

#[tokio::test(flavor = "multi_thread")]
async fn watches_that_overlap_bring_every_event_once_and_in_order() {
    let plane = plane_with_widgets().await;
    let decoded = Arc::new(Mutex::new(Vec::new()));
    let member = Member::start(&plane, "a", |ring| {
        let decoded = Arc::clone(&decoded);
        let widgets = Watch::new(watcher::Config::default())
            .trim(move |widget: &mut Widget| decoded.lock().push(widget.spec.size));
        let do_nothing = async |_, _| Ok::<_, kube::Error>(Action::await_change());
        ring.controller(widgets).reconcile(do_nothing, retry, Arc::new(()));
    })
    .await;
    member.holds(2).await;
    member.proxy.inject(Requests::all(), Fault::Latency(Duration::from_millis(1500)));

    let (mut size, mut edits_in_an_overlap) = (0, 0);
    eventually("many edits fall into an overlap", async || {
        size += 1;
        put_widget(&plane, NAMESPACES[0], "busy", size).await;
        edits_in_an_overlap += u32::from(member.proxy.count_open(Requests::watches()) > 1);
        edits_in_an_overlap >= 30
    })
    .await;
    eventually("the last edit arrives", async || equal(decoded.lock().last().copied(), Some(size))).await;
    assert_eq!(*decoded.lock(), (1..=size).collect::<Vec<_>>());
}
