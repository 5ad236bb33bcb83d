//! The real clock behind a [`Moment`].

use std::time::Duration;

use crate::protocol::Moment;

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

    pub(crate) async fn reached(self) {
        tokio::time::sleep(self.since(Self::now())).await;
    }
}
