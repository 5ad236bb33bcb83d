//! A reconcile that records its write, when the watch has brought that version first.

use std::sync::Arc;
use std::time::Duration;

use dogwatch::{Action, Cache};
use kube::api::{Patch, PatchParams};
use kube::runtime::watcher;
use kube::{Client, ResourceExt};
use parking_lot::Mutex;
use serde_json::json;

use crate::common::{equal, eventually, throughout};
use crate::support::*;

struct Context {
    client: Client,
    admin: Client,
    cache: Cache<Widget>,
    runs: Arc<Mutex<Vec<(String, u32)>>>,
}

async fn reconcile(widget: Arc<Widget>, context: Arc<Context>) -> kube::Result<Action> {
    let (name, params) = (widget.name_any(), PatchParams::default());
    context.runs.lock().push((name.clone(), widget.spec.size));
    let api = api_for(&widget, &context.client);
    let reply = if name == "guarded" {
        let patch =
            json!({"metadata": {"resourceVersion": widget.resource_version()}, "status": {"size": 1}});
        api.patch_status(&name, &params, &Patch::Merge(patch)).await?
    } else {
        // Its user edits it meanwhile, and the reply to a write that changes nothing shows that edit.
        let edit = Patch::Merge(json!({"spec": {"size": 2}}));
        api_for(&widget, &context.admin).patch(&name, &params, &edit).await?;
        api.patch(&name, &params, &Patch::Merge(json!({}))).await?
    };
    while context.cache.get(NAMESPACES[0], &name).unwrap().resource_version() != reply.resource_version() {
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    // The feed tells the controller a moment after it has stored the object.
    tokio::time::sleep(Duration::from_millis(200)).await;
    context.cache.record(reply);
    Ok(Action::await_change())
}

#[tokio::test(flavor = "multi_thread")]
async fn its_own_write_does_not_run_it_again_but_an_edit_that_the_reply_shows_does() {
    let (plane, runs) = (plane_with_widgets().await, Arc::new(Mutex::new(Vec::new())));
    for name in ["guarded", "unguarded"] {
        put_widget(&plane, NAMESPACES[0], name, 1).await;
    }
    let _member = Member::start(&plane, "a", |ring| {
        let cache = ring.cache(watcher::Config::default());
        let context = Context { client: ring.client(), admin: plane.client(), cache, runs: runs.clone() };
        let controller = ring.controller::<Widget>(watcher::Config::default()).never_blocks();
        controller.reconcile(reconcile, retry, Arc::new(context));
    })
    .await;
    let sizes_seen = |name: &str| -> Vec<u32> {
        runs.lock().iter().filter(|(run, _)| run == name).map(|&(_, size)| size).collect()
    };
    let is_right = async || equal((sizes_seen("guarded"), sizes_seen("unguarded")), (vec![1], vec![1, 2]));
    eventually("each version is reconciled", is_right).await;
    throughout(Duration::from_secs(2), "nothing else is", is_right).await;
}
