//! Threads for work that blocks, apart from the runtime's own.
//!
//! A Tokio runtime has one pool of 512 blocking threads, for name look-ups, files and whatever else the
//! program gives it. If reconciles filled that pool, a Lease request could not look up the API server,
//! and the replica would lose its shards. So reconciles and look-ups each have a pool of their own.

use tokio::runtime::{Builder, Handle, Runtime};

use crate::Error;

pub(crate) struct Threads {
    /// Only its blocking pool is used.
    pub(crate) pool: Handle,
    runtime: Option<Runtime>,
}

impl Threads {
    pub(crate) fn new(name: &str, most: usize) -> Result<Self, Error> {
        let runtime = Builder::new_current_thread().thread_name(name).max_blocking_threads(most).build();
        let runtime = runtime.map_err(|error| Error::Process(format!("cannot make threads: {error}")))?;
        Ok(Self { pool: runtime.handle().clone(), runtime: Some(runtime) })
    }
}

/// A thread may be blocked for good, so none is waited for.
impl Drop for Threads {
    fn drop(&mut self) {
        if let Some(runtime) = self.runtime.take() {
            runtime.shutdown_background();
        }
    }
}
