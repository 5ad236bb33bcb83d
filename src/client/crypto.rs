//! Which curves TLS uses. *ring* takes milliseconds for P-384, many times what the others cost, and both
//! rustls and rcgen prefer it. kopf alone opens hundreds of connections as it starts.

use std::sync::Arc;

use rcgen::{Certificate, KeyPair};
use rustls::crypto::CryptoProvider;
use rustls::crypto::ring::kx_group::{SECP256R1, SECP384R1, X25519};
use rustls::pki_types::PrivatePkcs8KeyDer;
use rustls::{ServerConfig, crypto};

fn provider(kx_groups: Vec<&'static dyn crypto::SupportedKxGroup>) -> CryptoProvider {
    #[allow(deprecated, reason = "ring is the provider that kube is built with")]
    CryptoProvider { kx_groups, ..crypto::ring::default_provider() }
}

/// Chooses for all of the process's clients, unless that has been done. reqwest has no default of its own.
pub fn install_crypto() {
    let _ = provider(vec![X25519, SECP256R1, SECP384R1]).install_default();
}

pub(crate) fn new_key() -> Result<KeyPair, rcgen::Error> {
    KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)
}

/// It does not offer P-384, which a client could otherwise choose. Every client has P-256.
pub(crate) fn loopback_server(
    certificate: &Certificate,
    key: &KeyPair,
) -> Result<ServerConfig, rustls::Error> {
    ServerConfig::builder_with_provider(Arc::new(provider(vec![X25519, SECP256R1])))
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(
            vec![certificate.der().clone()],
            PrivatePkcs8KeyDer::from(key.serialize_der()).into(),
        )
}

#[cfg(test)]
mod tests {
    use rustls::{ClientConfig, NamedGroup, RootCertStore};
    use tokio_rustls::{TlsAcceptor, TlsConnector};

    use super::*;

    #[tokio::test]
    async fn a_client_that_prefers_the_slow_exchange_gets_a_quick_one() {
        let own = rcgen::generate_simple_self_signed(["localhost".to_owned()]).unwrap();
        let mut roots = RootCertStore::empty();
        roots.add(own.cert.der().clone()).unwrap();
        let client = ClientConfig::builder_with_provider(Arc::new(provider(vec![SECP384R1, SECP256R1])));
        let client = client.with_safe_default_protocol_versions().unwrap().with_root_certificates(roots);
        let server = loopback_server(&own.cert, &own.signing_key).unwrap();

        let (near, far) = tokio::io::duplex(1 << 16);
        let (connected, _) = tokio::try_join!(
            TlsConnector::from(Arc::new(client.with_no_client_auth()))
                .connect("localhost".try_into().unwrap(), near),
            TlsAcceptor::from(Arc::new(server)).accept(far)
        )
        .unwrap();
        assert_eq!(
            connected.get_ref().1.negotiated_key_exchange_group().unwrap().name(),
            NamedGroup::secp256r1
        );
    }
}
