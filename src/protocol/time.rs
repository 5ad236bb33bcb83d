//! Time as the Lease logic sees it. No wall clock takes part in any decision.

use std::ops::{Add, Sub};
use std::time::Duration;

/// A reading of this process's clock. It means nothing to another process.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Moment(pub(crate) Duration);

impl Moment {
    /// `CLOCK_BOOTTIME` keeps counting while the machine is suspended; `Instant` does not, and a
    /// holder that slept would wake up believing in a Lease that has long passed on.
    #[cfg(target_os = "linux")]
    pub(crate) fn now() -> Self {
        let reading = rustix::time::clock_gettime(rustix::time::ClockId::Boottime);
        Self(Duration::try_from(reading).unwrap_or_default())
    }

    #[cfg(not(target_os = "linux"))]
    pub(crate) fn now() -> Self {
        static START: std::sync::LazyLock<std::time::Instant> =
            std::sync::LazyLock::new(std::time::Instant::now);
        Self(START.elapsed() + Duration::from_secs(3600))
    }

    /// Zero if `earlier` is not earlier.
    pub(crate) fn since(self, earlier: Self) -> Duration {
        self.0.saturating_sub(earlier.0)
    }

    pub(crate) async fn reached(self) {
        tokio::time::sleep(self.since(Self::now())).await;
    }
}

impl Add<Duration> for Moment {
    type Output = Self;

    fn add(self, span: Duration) -> Self {
        Self(self.0.saturating_add(span))
    }
}

impl Sub<Duration> for Moment {
    type Output = Self;

    fn sub(self, span: Duration) -> Self {
        Self(self.0.saturating_sub(span))
    }
}

pub(crate) const fn secs(count: u64) -> Duration {
    Duration::from_secs(count)
}

pub(crate) const fn millis(count: u64) -> Duration {
    Duration::from_millis(count)
}
