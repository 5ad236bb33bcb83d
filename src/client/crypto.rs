//! Which implementation of TLS is used, and which curves.

use rustls::NamedGroup;
use rustls::crypto::CryptoProvider;

/// Installs a provider of TLS for the whole process, unless it has one. [`Ring::new`](crate::Ring::new)
/// calls this, so call it yourself only before you make another client first, such as reqwest's.
///
/// The provider is ring or, with the feature `aws-lc-rs`, that. rustls alone would panic if it found both
/// in the build. To use any other, install it before.
pub fn install_crypto() {
    #[cfg(feature = "aws-lc-rs")]
    let mut provider = rustls::crypto::aws_lc_rs::default_provider();
    #[cfg(not(feature = "aws-lc-rs"))]
    #[allow(deprecated, reason = "ring is kube's default, and needs no more than a C compiler")]
    let mut provider = rustls::crypto::ring::default_provider();
    // rustls prefers P-384, for which ring takes milliseconds: many times what the other curves cost.
    provider.kx_groups.sort_by_key(|group| group.name() == NamedGroup::secp384r1);
    let _ = CryptoProvider::install_default(provider);
}

/// rcgen too would choose P-384.
#[cfg(feature = "testbed")]
pub(crate) fn new_key() -> Result<rcgen::KeyPair, rcgen::Error> {
    rcgen::KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)
}

/// The client chooses the curve, and kopf opens hundreds of connections as it starts. So this server does
/// not offer P-384 at all. Every client has P-256.
#[cfg(feature = "testbed")]
pub(crate) fn loopback_server(
    certificate: &rcgen::Certificate,
    key: &rcgen::KeyPair,
) -> Result<rustls::ServerConfig, rustls::Error> {
    install_crypto();
    let installed = CryptoProvider::get_default().ok_or(rustls::Error::General("no provider".into()))?;
    let mut provider = CryptoProvider::clone(installed);
    provider.kx_groups.retain(|group| group.name() != NamedGroup::secp384r1);
    let key = rustls::pki_types::PrivatePkcs8KeyDer::from(key.serialize_der());
    rustls::ServerConfig::builder_with_provider(provider.into())
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(vec![certificate.der().clone()], key.into())
}

#[cfg(feature = "testbed")]
#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use rustls::crypto::ring::kx_group::{SECP256R1, SECP384R1};
    use rustls::{ClientConfig, RootCertStore};
    use tokio_rustls::{TlsAcceptor, TlsConnector};

    use super::*;

    #[tokio::test]
    async fn a_client_that_prefers_the_slow_exchange_gets_a_quick_one() {
        let own = rcgen::generate_simple_self_signed(["localhost".to_owned()]).unwrap();
        let mut roots = RootCertStore::empty();
        roots.add(own.cert.der().clone()).unwrap();
        let server = loopback_server(&own.cert, &own.signing_key).unwrap();
        let provider = CryptoProvider {
            kx_groups: vec![SECP384R1, SECP256R1],
            ..CryptoProvider::clone(server.crypto_provider())
        };
        let client = ClientConfig::builder_with_provider(Arc::new(provider));
        let client = client.with_safe_default_protocol_versions().unwrap().with_root_certificates(roots);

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
