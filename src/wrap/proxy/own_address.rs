//! Some operators copy `KUBERNETES_SERVICE_HOST` into the pods that they make. Under `wrap` that is a loopback
//! address, at which those pods would find nothing, so such a write is refused. Pure.
//!
//! The address is drawn at random from 127.0.0.0/8, so no write has it by chance. JSON, YAML and protobuf all
//! store text as it is, and one search serves them all.

use std::net::{Ipv4Addr, SocketAddr};

use base64::{Engine, prelude::BASE64_STANDARD};
use http::StatusCode;
use memchr::memmem;

use super::request::Asked;
use crate::wrap::refusal::Refusal;

/// Operators also store the errors that they get, and those quote the address. This is what follows the address
/// or its port in the errors of Go, urllib3 and aiohttp, and in a request's URL.
const IN_AN_ERROR: [&str; 6] = ["/api", "/openapi", "/version", ": ", "', port=", " ssl:"];

pub(super) fn check(addr: SocketAddr, asked: &Asked) -> Result<(), Refusal> {
    let is_report = asked.target.plural == "events" || asked.target.subresource == "status";
    if is_report || !is_in(asked.request.body(), addr) {
        return Ok(());
    }
    let (resource, namespace) = (asked.target.resource(), &asked.target.namespace);
    tracing::warn!(resource, namespace, "refused a write that has wrap's own address as the API server's");
    Err(Refusal::new(
        StatusCode::BAD_REQUEST,
        "the write was not sent: it has the address from the operator's KUBERNETES_SERVICE_HOST, which is that of \
         `dogwatch wrap` and works in no other pod; tell the operator the API server's address in another way",
    ))
}

fn is_in(body: &[u8], addr: SocketAddr) -> bool {
    // On a system that has only 127.0.0.1, the port must make the address ours.
    let text = if addr.ip() == Ipv4Addr::LOCALHOST { addr.to_string() } else { addr.ip().to_string() };
    let port = format!(":{}", addr.port());
    let is_used = |at: usize| {
        let rest = &body[at + text.len()..];
        let rest = rest.strip_prefix(port.as_bytes()).unwrap_or(rest);
        !IN_AN_ERROR.iter().any(|it| rest.starts_with(it.as_bytes()))
    };
    memmem::find_iter(body, &text).any(is_used)
        || in_base64(&text).any(|it| memmem::find(body, it.as_bytes()).is_some())
}

/// In JSON a Secret's data is in base64. That has three spellings of a text, according to where it begins. The
/// characters at each end also depend on the text's neighbours, and are left out.
fn in_base64(text: &str) -> impl Iterator<Item = String> {
    (0..3_usize).map(move |offset| {
        let encoded = BASE64_STANDARD.encode(" ".repeat(offset) + text);
        encoded[(offset * 8).div_ceil(6)..(offset + text.len()) * 8 / 6].to_owned()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_address_counts_as_a_value_and_not_in_an_error() {
        let addr = "127.101.102.103:4567".parse().unwrap();
        for (body, counts) in [
            (r#"{"name":"KUBERNETES_SERVICE_HOST","value":"127.101.102.103"}"#, true),
            ("server: https://127.101.102.103:4567\n", true),
            ("\x12\x0f127.101.102.103\x1a", true),
            ("--listen=127.0.0.1:4567", false),
            (
                r#"Get \"https://127.101.102.103:4567/apis\": dial tcp 127.101.102.103:4567: i/o timeout"#,
                false,
            ),
            ("HTTPSConnectionPool(host='127.101.102.103', port=4567)", false),
        ] {
            assert_eq!(is_in(body.as_bytes(), addr), counts, "{body}");
        }
        for before in ["", "a", "ab"] {
            let secret = |host| BASE64_STANDARD.encode(format!("{before}https://{host}:4567\n"));
            assert!(is_in(secret("127.101.102.103").as_bytes(), addr));
            assert!(!is_in(secret("127.0.0.1").as_bytes(), addr));
        }
        let plain = "127.0.0.1:4567".parse().unwrap();
        assert!(is_in(b"https://127.0.0.1:4567", plain) && !is_in(b"127.0.0.1", plain));
    }
}
