//! Reading a whole body, up to a limit and by a deadline.

use bytes::Bytes;
use http_body::Body;
use http_body_util::BodyExt;
use tower::BoxError;

use super::{Failure, within};
use crate::protocol::Moment;

/// For answers whose size we choose or know: a page of a list, or one object, which etcd keeps to 1.5 MiB.
pub(crate) const PAGE_LIMIT: usize = 64 << 20;
/// For a list that a reconciler or a tool asks for, which may be of everything at once.
pub(crate) const LIST_LIMIT: usize = 2 << 30;

pub(crate) async fn read_body(
    body: impl Body<Data = Bytes, Error: Into<BoxError>> + Unpin,
    limit: usize,
    deadline: Moment,
) -> Result<Bytes, Failure> {
    within(deadline, read(body, limit)).await?
}

async fn read(
    mut body: impl Body<Data = Bytes, Error: Into<BoxError>> + Unpin,
    limit: usize,
) -> Result<Bytes, Failure> {
    if body.size_hint().lower() > limit as u64 {
        return Err(Failure::TooLarge(limit));
    }
    // A server may send one byte in each frame. Keeping the frames would then cost many times the limit, so
    // their bytes are copied into one buffer.
    let mut whole = Vec::new();
    while let Some(frame) = body.frame().await {
        let data = frame.map_err(Failure::from_error)?.into_data().unwrap_or_default();
        if data.len() > limit - whole.len() {
            return Err(Failure::TooLarge(limit));
        }
        whole.extend_from_slice(&data);
    }
    Ok(whole.into())
}

#[cfg(test)]
mod tests {
    use futures::{StreamExt, stream};
    use http_body::Frame;
    use http_body_util::{Full, StreamBody};

    use super::*;

    #[tokio::test]
    async fn a_body_may_reach_the_limit_and_not_pass_it() {
        let frames = |count| {
            let frame = || Ok::<_, Failure>(Frame::data(Bytes::from("12345")));
            StreamBody::new(stream::repeat_with(frame).take(count))
        };
        assert_eq!(read(frames(2), 10).await.unwrap(), "1234512345");
        assert!(matches!(read(frames(usize::MAX), 10).await, Err(Failure::TooLarge(10))));
        assert!(matches!(read(Full::from("12345"), 4).await, Err(Failure::TooLarge(4))));
    }
}
