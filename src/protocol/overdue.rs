//! Tells a dead connection from a slow server. A late answer alone could be either; a request that a
//! later poll has overtaken is probably lost.

use std::collections::BTreeSet;

use super::record::LeaseId;
use super::time::Moment;

/// The Lease requests whose answers are overdue. A poll has no [`LeaseId`].
#[derive(Debug, Default)]
pub(crate) struct Overdue {
    waiting: BTreeSet<(Moment, Option<LeaseId>)>,
    /// When the latest poll that was answered had been sent.
    polled_at: Moment,
}

impl Overdue {
    pub(crate) fn add(&mut self, id: Option<LeaseId>, sent: Moment) {
        self.waiting.insert((sent, id));
    }

    pub(crate) fn remove(&mut self, id: Option<LeaseId>, sent: Moment) {
        self.waiting.remove(&(sent, id));
    }

    /// Takes in that the server has answered a request, overdue or not.
    pub(crate) fn answered(&mut self, id: Option<LeaseId>, sent: Moment) {
        if id.is_none() {
            self.polled_at = self.polled_at.max(sent);
        }
        self.remove(id, sent);
    }

    pub(crate) fn has_poll(&self) -> bool {
        self.waiting.iter().any(|(_, id)| id.is_none())
    }

    /// Forgets those that are probably lost, and returns when the last of them was sent.
    pub(crate) fn take_overtaken(&mut self) -> Option<Moment> {
        self.waiting.extract_if(..(self.polled_at, None), |_| true).last().map(|(sent, _)| sent)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::time::secs;

    #[test]
    fn only_a_request_that_a_later_poll_overtakes_is_lost() {
        let (mut overdue, at) = (Overdue::default(), |seconds| Moment(secs(seconds)));
        overdue.add(None, at(1));
        overdue.add(Some(LeaseId::Shard(0)), at(1));
        assert!(overdue.has_poll());
        overdue.answered(None, at(1));
        assert_eq!((overdue.take_overtaken(), overdue.has_poll()), (None, false));
        overdue.answered(None, at(3));
        assert_eq!([overdue.take_overtaken(), overdue.take_overtaken()], [Some(at(1)), None]);
    }
}
