//! How large the head of a request or an answer can be. hyper's defaults are lower than the API server's
//! limits, and an answer that hyper refuses makes a stored write look failed.

use hyper::client::conn::{http1, http2};
use hyper_util::client::legacy::{Builder, Client};
use hyper_util::rt::TokioExecutor;

/// The API server sends a `Warning` header for each unknown field and for each remark of a webhook or
/// policy, until their texts add up to 4,096 characters. The rest is room for all other headers.
pub(crate) const MOST_HEADERS: usize = 4096 + 256;

/// What the API server accepts in a request, and more than it sends.
pub(crate) const LARGEST_HEAD: usize = (1 << 20) + 4096;

pub(crate) fn http1() -> http1::Builder {
    let mut builder = http1::Builder::new();
    builder.max_headers(MOST_HEADERS).max_buf_size(LARGEST_HEAD);
    builder
}

pub(crate) fn http2() -> http2::Builder<TokioExecutor> {
    let mut builder = http2::Builder::new(TokioExecutor::new());
    builder.max_header_list_size(LARGEST_HEAD as u32);
    builder
}

/// For HTTP/1.1.
pub(super) fn pooled() -> Builder {
    let mut builder = Client::builder(TokioExecutor::new());
    builder.http1_max_headers(MOST_HEADERS).http1_max_buf_size(LARGEST_HEAD);
    builder
}
