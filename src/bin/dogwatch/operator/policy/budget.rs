//! A cap on stops, so that a wrong setting is noticed before it has stopped everything.

use std::collections::VecDeque;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

const WINDOW: Duration = Duration::from_secs(60);

#[derive(Debug)]
pub struct StopBudget {
    per_minute: usize,
    spent: Mutex<VecDeque<Instant>>,
}

impl StopBudget {
    pub fn new(per_minute: usize) -> Self {
        Self { per_minute, spent: Mutex::default() }
    }

    pub fn has_room(&self) -> bool {
        self.spent.lock().iter().filter(|at| at.elapsed() < WINDOW).count() < self.per_minute
    }

    /// Takes one stop from the budget, unless the last minute has used it up.
    pub fn try_spend(&self) -> bool {
        let now = Instant::now();
        let mut spent = self.spent.lock();
        spent.retain(|at| now - *at < WINDOW);
        let allowed = spent.len() < self.per_minute;
        if allowed {
            spent.push_back(now);
        }
        allowed
    }

    /// Gives a stop back if `error` shows that it did not happen, so that one session whose stop
    /// keeps being refused cannot use up everyone's budget.
    pub fn refund_if_refused(&self, error: &kube::Error) {
        if matches!(error, kube::Error::Api(status) if status.code < 500) {
            self.spent.lock().pop_back();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn no_minute_holds_more_stops_than_the_cap() {
        let budget = StopBudget::new(2);
        assert!(budget.try_spend());
        tokio::time::advance(WINDOW / 2).await;
        assert_eq!([budget.try_spend(), budget.try_spend()], [true, false]);
        tokio::time::advance(WINDOW / 2).await;
        assert_eq!([budget.try_spend(), budget.try_spend()], [true, false]);
    }

    #[test]
    fn only_a_stop_that_surely_did_not_happen_is_given_back() {
        let budget = StopBudget::new(1);
        assert!(budget.try_spend());
        for (code, is_given_back) in [(409, true), (504, false)] {
            budget.refund_if_refused(&kube::Error::Api(
                kube::core::Status::failure("", "").with_code(code).boxed(),
            ));
            assert_eq!(budget.try_spend(), is_given_back);
        }
    }
}
