//! Faults that make things late. Only lower bounds on time are asserted, so load cannot fail them.

use std::time::{Duration, Instant};

use dogwatch::testbed::{Fault, Requests};
use http_body_util::BodyExt;

use crate::common::{equal, eventually};
use crate::fixture::{Fixture, assert_silent, create, get, in_time, names, refusal};

const DELAY: Duration = Duration::from_millis(700);
const FOREVER: Duration = Duration::MAX;

async fn late<T>(by: Duration, future: impl Future<Output = T>) -> T {
    let started = Instant::now();
    let output = in_time(future).await;
    assert!(started.elapsed() >= by, "it took only {:?}", started.elapsed());
    output
}

pub async fn latency_delays_every_part_of_a_response(fixture: Fixture) {
    let mut open = fixture.working_watch("a").await;
    let rule = fixture.proxy.inject(Requests::all(), Fault::Latency(DELAY));
    let change = async {
        fixture.add("b").await;
        open.next().await
    };
    assert_eq!(late(DELAY, change).await, "added b");
    assert_eq!(late(DELAY, names(&fixture.api)).await.unwrap(), ["a", "b"]);
    assert_eq!(rule.hits(), 2);

    fixture.proxy.inject(Requests::lists().times(1), Fault::Forbidden);
    fixture.proxy.inject(Requests::lists(), Fault::Latency(DELAY));
    assert_eq!(refusal(late(2 * DELAY, names(&fixture.api)).await).code, 403);
    let end = async {
        fixture.proxy.inject(Requests::watches(), Fault::EndWatch);
        open.next().await
    };
    assert_eq!(late(DELAY, end).await, "ended");
}

pub async fn latency_does_not_add_up_or_outlast_its_rule(fixture: Fixture) {
    let mut open = fixture.working_watch("a").await;
    fixture.proxy.inject(Requests::all(), Fault::Latency(FOREVER)).lift();
    fixture.add("b").await;
    assert_eq!(open.next().await, "added b");

    // One delay for each of these items would take many times the test's timeout.
    fixture.proxy.inject(Requests::lists(), Fault::Latency(DELAY));
    fixture.proxy.inject(Requests::lists(), Fault::EndlessBody);
    let mut body = fixture.fresh_client().send(get(&fixture.path())).await.unwrap().into_body();
    in_time(async {
        let mut received = 0;
        while received < 16 << 20 {
            received += body.frame().await.unwrap().unwrap().into_data().unwrap().len();
        }
    })
    .await;

    // The write lands, although its answer never does.
    fixture.proxy.inject(Requests::writes(), Fault::Latency(FOREVER));
    let api = fixture.api.clone();
    let unanswered = tokio::spawn(async move { create(&api, "c").await });
    assert_eq!(open.next().await, "added c");
    assert_silent(unanswered).await;
}

pub async fn a_slow_request_lands_late_or_never(fixture: Fixture) {
    let rule = fixture.proxy.inject(Requests::writes().times(1), Fault::SlowRequest(10 * DELAY));
    let api = fixture.api.clone();
    let given_up = tokio::spawn(async move { create(&api, "given-up").await });
    eventually("the create is held", async || rule.hits() == 1).await;
    given_up.abort();
    eventually("it is dropped", async || equal(fixture.proxy.count_open(Requests::writes()), 0)).await;

    let mut open = fixture.working_watch("a").await;
    fixture.proxy.inject(Requests::writes(), Fault::SlowRequest(DELAY));
    let (landed, created) = tokio::join!(late(DELAY, open.next()), create(&fixture.api, "b"));
    assert_eq!((landed.as_str(), created.is_ok()), ("added b", true));
    assert_eq!(names(&fixture.direct).await.unwrap(), ["a", "b"]);
}
