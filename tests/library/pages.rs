//! A LIST of many pages keeps what it has when one of them goes wrong.

use std::sync::Arc;
use std::time::Duration;

use dogwatch::testbed::{Fault, Requests};

use crate::common::eventually;
use crate::support::*;

#[tokio::test(flavor = "multi_thread")]
async fn a_page_that_is_late_or_throttled_is_asked_for_again_and_the_earlier_ones_are_not() {
    const PAGES: u64 = 30;
    let plane = plane_with_widgets().await;
    for index in 0..PAGES {
        put_widget(&plane, "east", &format!("w{index}"), 1).await;
    }
    let a = Member::start(&plane, "a", |ring| {
        ring.controller::<Widget>(all().page_size(1)).reconcile(serve, retry, Arc::new(ring.client()));
    })
    .await;
    let pages = || Requests::lists().resource("widgets");
    a.proxy.inject(pages(), Fault::SlowRequest(Duration::from_millis(200)));

    for (after, fault) in [(10, Fault::Stall), (18, Fault::TooManyRequests(Duration::from_secs(1)))] {
        eventually("some pages have arrived", async || a.proxy.count(pages()) >= after).await;
        let rule = a.proxy.inject(pages().times(1), fault);
        eventually("a page meets the fault", async || rule.hits() == 1).await;
    }
    eventually("the LIST has ended", async || is_served(&plane, "east", "w0").await).await;
    // A feed that has no shard yet lists one object for a version to watch from.
    let asked = a.proxy.count(pages());
    assert!(asked <= PAGES + 2 + 3, "{asked} requests for {PAGES} pages");
}
