//! Time as the Lease logic sees it. No wall clock takes part in any decision.

use std::cell::Cell;
use std::ops::{Add, Sub};
use std::time::Duration;

/// A reading of this process's clock. It means nothing to another process.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Moment(pub(crate) Duration);

impl Moment {
    /// Zero if `earlier` is not earlier.
    pub(crate) fn since(self, earlier: Self) -> Duration {
        self.0.saturating_sub(earlier.0)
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

/// The time of one step. Asking it about a later moment sets the alarm for the next step.
pub(crate) struct Clock {
    pub(crate) now: Moment,
    alarm: Cell<Moment>,
}

impl Clock {
    /// The work's health ages without any word, so there is a step every second.
    pub(crate) fn at(now: Moment) -> Self {
        Self { now, alarm: Cell::new(now + secs(1)) }
    }

    pub(crate) fn has_come(&self, moment: Moment) -> bool {
        if self.now < moment {
            self.wake_at(moment);
        }
        self.now >= moment
    }

    pub(crate) fn wake_at(&self, moment: Moment) {
        self.alarm.set(self.alarm.get().min(moment));
    }

    pub(crate) fn alarm(&self) -> Moment {
        self.alarm.get()
    }
}

pub(crate) const fn secs(count: u64) -> Duration {
    Duration::from_secs(count)
}

pub(crate) const fn millis(count: u64) -> Duration {
    Duration::from_millis(count)
}
