//! The time by which sessions' limits are counted.
//!
//! A replica whose clock is hours behind would store times that are hours early. Its successor would believe
//! them, and stop or delete sessions early. So the time is never earlier than the API server's, which is read
//! from the `Date` of an answer.

use std::time::{Duration, Instant};

use jiff::fmt::rfc2822::DateTimeParser;
use jiff::{SignedDuration, Timestamp};
use kube::Client;
use parking_lot::Mutex;

/// How far the two clocks may differ, and so how early a stop can come.
const TOLERANCE: SignedDuration = SignedDuration::from_secs(60);
const PERIOD: Duration = Duration::from_secs(60);

/// The API server's time, and when it was received. It is carried forward by the monotonic clock, so that
/// it stays right when someone sets the replica's clock.
static READING: Mutex<Option<(Timestamp, Instant)>> = Mutex::new(None);

/// The replica's clock, compared with the API server's.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Skew {
    Tolerable,
    Ahead,
    Behind,
}

/// The later of the replica's time and the API server's.
pub fn now() -> Timestamp {
    let by_server = READING.lock().and_then(|(time, received)| time.checked_add(received.elapsed()).ok());
    Timestamp::now().max(by_server.unwrap_or(Timestamp::MIN))
}

/// Reads the API server's time unless that is known. Call it before deciding on a time to store.
pub async fn ensure_read(client: &Client) -> kube::Result<()> {
    if READING.lock().is_some() { Ok(()) } else { compare(client).await.map(drop) }
}

/// Runs for ever. A machine that is suspended stops both of its clocks, so one reading does not last.
pub async fn follow(client: Client) {
    loop {
        // After a failure, the last reading stays in use.
        let _ = compare(&client).await;
        tokio::time::sleep(PERIOD).await;
    }
}

/// Reads the API server's time. A slow answer must not look like skew, so the replica is ahead only by its time
/// before the request, and behind only by its time after the answer.
pub async fn compare(client: &Client) -> kube::Result<Skew> {
    let request = http::Request::get("/version").body(Vec::new().into()).map_err(kube::Error::HttpError)?;
    let (sent, answer, received) = (now(), client.send(request).await?, Timestamp::now());
    let date = answer.headers().get(http::header::DATE);
    let date = date.and_then(|date| DateTimeParser::new().parse_timestamp(date.as_bytes()).ok());
    let date = date.unwrap_or(received);
    *READING.lock() = Some((date, Instant::now()));
    Ok(match date {
        _ if sent.duration_since(date) > TOLERANCE => Skew::Ahead,
        _ if date.duration_since(received) > TOLERANCE => Skew::Behind,
        _ => Skew::Tolerable,
    })
}
