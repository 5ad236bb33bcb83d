//! The cursor of a kind that has no watch cache, as Events have none.
//!
//! Such a kind gets no bookmarks, so while it is quiet its cursor falls behind until etcd compacts
//! it away. Its watches come straight from etcd, so a whole window without events shows that
//! nothing changed, and the cursor may move to where etcd stood a few seconds before that window ended.

use super::revision::Revision;
use crate::protocol::Moment;

/// Where etcd stood by a Lease request, and when that was sent.
pub(super) type Polled = (Revision, Moment);

#[derive(Debug)]
pub(super) struct QuietCursor {
    /// A watch cache may lag behind etcd, so a kind that has one must wait for its bookmarks.
    is_uncached: bool,
    was_gone: bool,
    etcd: Etcd,
}

/// Whether the kind is stored with the Leases. Large clusters keep Events in an etcd of their own,
/// whose revisions have nothing to do with the others.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Etcd {
    Unknown,
    Other,
    /// A LIST had this revision and was answered at this time. It was not behind the poll before it. If it
    /// is not ahead of the poll after it either, the two count the same revisions.
    PerhapsSame(Revision, Moment),
    Same,
}

impl QuietCursor {
    pub(super) fn new(is_uncached: bool) -> Self {
        Self { is_uncached, was_gone: false, etcd: Etcd::Unknown }
    }

    pub(super) fn saw_bookmark(&mut self) {
        (self.is_uncached, self.was_gone) = (false, false);
    }

    /// One 410 may be a restart of the API server. Two with no bookmark between are compaction.
    pub(super) fn saw_gone(&mut self) {
        self.is_uncached |= std::mem::replace(&mut self.was_gone, true);
    }

    pub(super) fn wants_list(&self) -> bool {
        self.is_uncached && self.etcd == Etcd::Unknown
    }

    pub(super) fn listed(&mut self, polled_before: Revision, listed_at: Revision, now: Moment) {
        let may_be_same = (1..=listed_at).contains(&polled_before);
        self.etcd = if may_be_same { Etcd::PerhapsSame(listed_at, now) } else { Etcd::Other };
    }

    /// Where the cursor may move if a watch brings no event, and lasts for a few more seconds.
    pub(super) fn target(&mut self, (revision, sent): Polled) -> Option<Revision> {
        if let Etcd::PerhapsSame(listed_at, answered) = self.etcd
            && sent >= answered
        {
            self.etcd = if listed_at <= revision { Etcd::Same } else { Etcd::Other };
        }
        (self.is_uncached && self.etcd == Etcd::Same).then_some(revision)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::secs;

    fn target(mut cursor: QuietCursor, listed_at: Revision) -> Option<Revision> {
        cursor.listed(100, listed_at, Moment(secs(1)));
        assert_eq!(cursor.target((100, Moment(secs(0)))), None);
        cursor.target((110, Moment(secs(2))))
    }

    #[test]
    fn a_cursor_takes_the_revision_of_the_leases_only_from_the_same_etcd() {
        let found = [7, 100, 110, 9000].map(|listed_at| target(QuietCursor::new(true), listed_at));
        assert_eq!(found, [None, Some(110), Some(110), None]);
    }

    #[test]
    fn a_kind_counts_as_uncached_after_two_410s_without_a_bookmark() {
        let after = |steps: &[fn(&mut QuietCursor)]| {
            let mut cursor = QuietCursor::new(false);
            steps.iter().for_each(|step| step(&mut cursor));
            target(cursor, 105).is_some()
        };
        let (gone, bookmark) = (QuietCursor::saw_gone, QuietCursor::saw_bookmark);
        assert!(!after(&[gone]) && !after(&[gone, bookmark, gone]) && after(&[gone, gone]));
    }
}
