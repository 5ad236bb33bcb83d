//! Which shards rest on a feed, and whose objects it keeps for them.

use crate::protocol::Shard;

/// The shard whose holder runs the unsharded controllers. This is part of the stored format.
pub(crate) const UNSHARDED: Shard = 0;

/// Who needs all of a kind's objects, and not only those of its own shards.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Extent {
    #[default]
    Sharded,
    /// Whoever caches the shard [`UNSHARDED`].
    Unsharded,
    Everywhere,
}

impl Extent {
    pub(crate) fn is_whole_for(self, shard: Shard) -> bool {
        self == Self::Everywhere || (self == Self::Unsharded && shard == UNSHARDED)
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Reach {
    /// The shard of the feed's namespace, if it has one.
    pub(crate) only: Option<Shard>,
    pub(crate) extent: Extent,
    pub(crate) shard_count: u16,
}

impl Reach {
    pub(crate) fn sharded(only: Option<Shard>) -> Self {
        Self { only, ..Self::default() }
    }

    pub(crate) fn concerns(self, shard: Shard) -> bool {
        self.only.is_none_or(|only| only == shard) || self.extent.is_whole_for(shard)
    }

    /// The shards that the feed keeps for the sake of `shards`.
    pub(crate) fn kept_for(self, mut shards: Vec<Shard>) -> Vec<Shard> {
        if shards.iter().any(|&shard| self.extent.is_whole_for(shard)) {
            shards.extend(self.only.map_or(0..self.shard_count, |only| only..only + 1));
            shards.sort_unstable();
            shards.dedup();
        }
        shards
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_feed_is_whole_only_for_those_who_need_that() {
        for (only, extent, wanted, kept) in [
            (None, Extent::Sharded, &[0, 2][..], &[0, 2][..]),
            (None, Extent::Unsharded, &[2], &[2]),
            (None, Extent::Unsharded, &[0], &[0, 1, 2, 3]),
            (None, Extent::Everywhere, &[2], &[0, 1, 2, 3]),
            (Some(3), Extent::Unsharded, &[0, 2], &[0, 3]),
            (Some(3), Extent::Unsharded, &[1, 2], &[]),
            (Some(3), Extent::Everywhere, &[1], &[1, 3]),
        ] {
            let reach = Reach { only, extent, shard_count: 4 };
            let concerned = wanted.iter().copied().filter(|&shard| reach.concerns(shard)).collect();
            assert_eq!(reach.kept_for(concerned), kept, "{reach:?} for {wanted:?}");
        }
    }
}
