//! What may be a name, and the digests that names and annotations are made of.

use sha2::{Digest, Sha256};

/// An RFC 1123 label, as a namespace's name is.
pub fn is_label(text: &str) -> bool {
    !text.contains('.') && is_subdomain(text, 63)
}

/// An RFC 1123 subdomain, as an object's name is.
pub fn is_subdomain(text: &str, longest: usize) -> bool {
    let is_part = |part: &str| !part.is_empty() && part.trim_matches('-') == part;
    let is_allowed = |byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-' | b'.');
    text.len() <= longest && text.bytes().all(is_allowed) && text.split('.').all(is_part)
}

/// The first `bytes` of a SHA-256, in hex. It is stored on objects, so it must never change.
pub fn digest(text: &str, bytes: usize) -> String {
    hex(Sha256::digest(text).into_iter().take(bytes))
}

/// In lower case.
pub fn hex(bytes: impl IntoIterator<Item = u8>) -> String {
    bytes.into_iter().map(|byte| format!("{byte:02x}")).collect()
}
