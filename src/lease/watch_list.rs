//! How a wrapped operator's watches are stored on its member's Lease. The annotations of one object may have
//! 256 KiB, and every replica reads each beat. So only the first watches are spelled out, and the rest
//! are compressed. URLs of one operator differ in a few letters, so that makes them about ten times smaller.

use std::io::Read;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use flate2::read::DeflateDecoder;

use crate::protocol::Operator;

/// The most watches that a ring proves.
pub(crate) const MOST_WATCHES: usize = 4000;

/// A Lease names up to 16 failing watches with their whole URLs, which must fit as well.
pub(crate) const LONGEST_URL: usize = 4096;

/// All the URLs that a member has published. What cannot be read is left out.
pub(crate) fn read(operator: &Operator) -> Vec<String> {
    let (packed, mut text) = (BASE64_STANDARD.decode(&*operator.activity.more_watches), String::new());
    let packed = packed.unwrap_or_default();
    let longest = MOST_WATCHES * (LONGEST_URL + 1);
    if DeflateDecoder::new(&packed[..]).take(longest as u64).read_to_string(&mut text).is_err() {
        text.clear();
    }
    let urls = operator.watches.iter().map(String::as_str).chain(text.lines());
    urls.filter(|url| url.len() <= LONGEST_URL).take(MOST_WATCHES).map(str::to_owned).collect()
}

#[cfg(feature = "cli")]
#[derive(Default)]
pub(crate) struct WatchList {
    plain: Vec<String>,
    packed: std::sync::Arc<str>,
}

#[cfg(feature = "cli")]
impl WatchList {
    pub(crate) const MOST_PLAIN: usize = 128;
    const PLAIN_BYTES: usize = 16 << 10;
    const PACKED_BYTES: usize = 96 << 10;

    /// Holds as many of `urls` as fit, from the first on, and returns their number too. None may be longer than
    /// [`LONGEST_URL`].
    pub(crate) fn of(urls: &[&str]) -> (Self, usize) {
        let mut bytes = 0;
        let has_room = |url: &&&str| {
            bytes += url.len();
            bytes <= Self::PLAIN_BYTES
        };
        let plain: Vec<_> =
            urls.iter().take(Self::MOST_PLAIN).take_while(has_room).map(|&url| url.to_owned()).collect();
        let mut rest = &urls[plain.len()..urls.len().min(MOST_WATCHES)];
        loop {
            let packed = if rest.is_empty() { String::new() } else { Self::pack(rest) };
            if packed.len() <= Self::PACKED_BYTES {
                let count = plain.len() + rest.len();
                return (Self { plain, packed: packed.into() }, count);
            }
            rest = &rest[..rest.len() * Self::PACKED_BYTES / packed.len() * 19 / 20];
        }
    }

    fn pack(urls: &[&str]) -> String {
        let (text, mut packed) = (urls.join("\n"), Vec::new());
        // Reading from memory cannot fail.
        let _ =
            flate2::read::DeflateEncoder::new(text.as_bytes(), Default::default()).read_to_end(&mut packed);
        BASE64_STANDARD.encode(packed)
    }

    pub(crate) fn write(&self, operator: &mut Operator) {
        operator.watches.clone_from(&self.plain);
        operator.activity.more_watches.clone_from(&self.packed);
    }
}

#[cfg(test)]
#[cfg(feature = "cli")]
mod tests {
    use super::*;

    /// How many of these are kept, and the bytes that they take on the Lease.
    fn stored(count: usize, url: impl FnMut(usize) -> String) -> (usize, usize) {
        let urls: Vec<_> = (0..count).map(url).collect();
        let (list, kept) = WatchList::of(&urls.iter().map(String::as_str).collect::<Vec<_>>());
        let mut operator = Operator::default();
        list.write(&mut operator);
        let text = serde_json::to_string(&operator).unwrap();
        assert_eq!(read(&serde_json::from_str(&text).unwrap()), urls[..kept]);
        (kept, text.len())
    }

    #[test]
    fn two_thousand_watches_fit_and_no_list_outgrows_a_lease() {
        let mut dice = fastrand::Rng::with_seed(1);
        let mut random = |digits| (0..digits).map(|_| dice.digit(16)).collect::<String>();
        assert_eq!(stored(0, |_| String::new()).0, 0);
        let (kept, bytes) = stored(5000, |it| format!("/api/v1/namespaces/team-{it}/pods?"));
        assert!(kept == MOST_WATCHES && bytes < 24 << 10, "{kept} in {bytes} bytes");
        let selector = "app.kubernetes.io%2Fpart-of%3Dwidgets%2C".repeat(20);
        let by_uid = |_| format!("/api/v1/namespaces/{}/pods?labelSelector={selector}", random(32));
        assert_eq!(stored(2000, by_uid).0, 2000);
        let (kept, bytes) = stored(500, |_| format!("/api/v1/pods?labelSelector={}", random(1000)));
        assert!((100..500).contains(&kept) && bytes < 114 << 10, "{kept} in {bytes} bytes");
    }

    #[test]
    fn a_damaged_list_leaves_the_plain_watches() {
        for damaged in ["?", "AAAA", "/////w=="] {
            let mut operator = Operator { watches: vec!["/api/v1/pods?".into()], ..Operator::default() };
            operator.activity.more_watches = damaged.into();
            assert_eq!(read(&operator), operator.watches);
        }
    }
}
