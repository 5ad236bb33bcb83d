//! Anyone in the cluster can read the admin port, so it names no user's namespace or Notebook.

use dogwatch::testbed::{Fault, Requests};

use crate::common::{equal, eventually, plane_with_crds};
use crate::culling::{culler, stale};
use crate::servers::{Answer, Servers};
use crate::team::*;

#[tokio::test]
async fn no_route_names_a_namespace_or_a_notebook() {
    let plane = plane_with_crds().await;
    let (team, servers) = (Team::new(&plane, "alice").await, Servers::start().await);
    let replica = culler(&plane, "only", &servers.url).args(["--namespace=alice"]).start().await;
    let naming = async || {
        let mut found = Vec::new();
        for route in ["/metrics", "/shards", "/readyz?verbose", "/livez?verbose"] {
            let (_, text) = replica.get(route).await;
            found.extend((text.contains("alice") || text.contains("thesis")).then_some(route));
        }
        found
    };

    servers.kernels("thesis", Answer::no_kernels());
    team.old_notebook("thesis", stale()).await;
    let stopped = team.until_stopped("thesis").await.as_second() as f64;
    eventually("the stop is counted", async || {
        let at = replica.metric("last_notebook_culling_timestamp_seconds", &[]).await;
        equal((replica.metric("notebook_culling_total", &[]).await, at), (1.0, stopped))
    })
    .await;
    let while_well = naming().await;

    replica.proxy.inject_now(Requests::watches(), Fault::Forbidden);
    eventually("/readyz says why it fails", async || {
        replica.get("/readyz").await.1.contains("403 Forbidden")
    })
    .await;
    assert_eq!((while_well, naming().await), (vec![], vec![]));
}
