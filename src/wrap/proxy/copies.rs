//! Some operators copy `KUBERNETES_SERVICE_HOST` or `ca.crt` into the pods and kubeconfigs that they make. Under `wrap`
//! those are a loopback address and an authority of its own, which work in no other pod, so such a write is refused. Pure.
//!
//! Both are drawn at random, so no write has them by chance. JSON, YAML and protobuf all store text as it is, and one
//! search serves them all.

use std::net::{Ipv4Addr, SocketAddr};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use http::StatusCode;
use memchr::memmem;

use super::request::Asked;
use crate::wrap::refusal::Refusal;

/// Operators also store the errors that they get, and those quote the address. This is what follows the address
/// or its port in the errors of Go, urllib3 and aiohttp, and in a request's URL.
const IN_AN_ERROR: [&str; 6] = ["/api", "/openapi", "/version", ": ", "', port=", " ssl:"];

const PEM_LINE: usize = 64;

/// What the operator has from `wrap` in place of the cluster's own.
pub(super) struct Copies {
    addr: SocketAddr,
    /// The spellings of one line of the authority's certificate.
    authority: Vec<String>,
}

impl Copies {
    pub(super) fn new(addr: SocketAddr, authority: &str) -> Self {
        // The last whole line is of the signature. A kubeconfig has it in base64, and a Secret has the kubeconfig so.
        let line = authority.lines().rfind(|line| line.len() == PEM_LINE);
        let once: Vec<_> = line.into_iter().flat_map(in_base64).collect();
        let twice = once.iter().flat_map(|it| in_base64(it));
        Self { addr, authority: twice.chain(once.clone()).chain(line.map(str::to_owned)).collect() }
    }

    pub(super) fn check(&self, asked: &Asked) -> Result<(), Refusal> {
        if asked.target.is_event() || asked.target.subresource == "status" {
            return Ok(());
        }
        let Some((what, remedy)) = self.find(asked.request.body()) else { return Ok(()) };
        let (resource, namespace) = (asked.target.resource(), &asked.target.namespace);
        tracing::warn!(resource, namespace, "refused a write that has {what}");
        let reason = format!(
            "the write was not sent: it has {what}, which is that of `dogwatch wrap` and works in no other pod; {remedy}"
        );
        Err(Refusal::new(StatusCode::BAD_REQUEST, &reason))
    }

    /// What `body` has a copy of, and what to do about that.
    fn find(&self, body: &[u8]) -> Option<(&'static str, &'static str)> {
        if is_in(body, self.addr) {
            let remedy = "tell the operator the API server's address in another way";
            return Some(("the address from the operator's KUBERNETES_SERVICE_HOST", remedy));
        }
        let remedy =
            "the cluster's is in the ConfigMap kube-root-ca.crt, and in /var/run/dogwatch/account/ca.crt";
        let has_authority = self.authority.iter().any(|it| memmem::find(body, it.as_bytes()).is_some());
        has_authority.then_some(("the certificate from the operator's ca.crt", remedy))
    }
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
    use crate::client::crypto::new_key;

    #[test]
    fn the_authority_counts_as_text_in_a_secret_and_in_a_secret_s_kubeconfig() {
        let pem = || rcgen::CertificateParams::default().self_signed(&new_key().unwrap()).unwrap().pem();
        let (own, other) = (pem(), pem());
        let copies = Copies::new("127.101.102.103:4567".parse().unwrap(), &own);
        for before in ["", "a", "ab"] {
            let encoded = |text: &str| BASE64_STANDARD.encode(format!("{before}{text}"));
            let forms =
                |pem: &str| [serde_json::json!(pem).to_string(), encoded(pem), encoded(&encoded(pem))];
            assert_eq!(forms(&own).map(|it| copies.find(it.as_bytes()).is_some()), [true; 3]);
            assert_eq!(forms(&other).map(|it| copies.find(it.as_bytes()).is_some()), [false; 3]);
        }
    }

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
