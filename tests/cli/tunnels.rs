//! Forward proxies that want a password, and lead to one address whatever they are asked for.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};

const PASSWORD: &str = "hunter2@/:";
pub const ENCODED_PASSWORD: &str = "hunter2%40%2F%3A";

pub struct Tunnel {
    pub url: String,
    /// In PEM. Only an `https://` proxy presents it.
    pub certificate: String,
    admitted: Arc<AtomicUsize>,
}

impl Tunnel {
    /// `scheme` is `http`, `https` or `socks5`.
    pub async fn start(scheme: &'static str, target: SocketAddr) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("{scheme}://me:{ENCODED_PASSWORD}@{}", listener.local_addr().unwrap());
        let (key, mut params) = (
            rcgen::KeyPair::generate().unwrap(),
            rcgen::CertificateParams::new(["127.0.0.1".into()]).unwrap(),
        );
        params.distinguished_name.push(rcgen::DnType::CommonName, "tunnel");
        let certificate = params.self_signed(&key).unwrap();
        #[allow(deprecated, reason = "ring is the provider that kube is built with")]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let tls = rustls::ServerConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_no_client_auth()
            .with_single_cert(vec![certificate.der().clone()], key.serialize_der().try_into().unwrap());
        let tls = tokio_rustls::TlsAcceptor::from(Arc::new(tls.unwrap()));
        let admitted = Arc::<AtomicUsize>::default();
        let tunnel = Self { url, certificate: certificate.pem(), admitted: Arc::clone(&admitted) };
        tokio::spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                let (tls, admitted) = (tls.clone(), Arc::clone(&admitted));
                tokio::spawn(async move {
                    match scheme {
                        "https" => relay(tls.accept(client).await?, scheme, target, &admitted).await,
                        _ => relay(client, scheme, target, &admitted).await,
                    }
                });
            }
        });
        tunnel
    }

    /// How many connections it has let through since this was last asked.
    pub fn take_admitted(&self) -> usize {
        self.admitted.swap(0, Ordering::Relaxed)
    }
}

trait Stream: AsyncRead + AsyncWrite + Unpin {}
impl<S: AsyncRead + AsyncWrite + Unpin> Stream for S {}

async fn relay(
    client: impl Stream,
    scheme: &str,
    target: SocketAddr,
    admitted: &AtomicUsize,
) -> io::Result<()> {
    let client = &mut BufReader::new(client);
    if if scheme == "socks5" { greet_socks(client).await? } else { greet_http(client).await? } {
        admitted.fetch_add(1, Ordering::Relaxed);
        tokio::io::copy_bidirectional(client, &mut TcpStream::connect(target).await?).await?;
    }
    client.shutdown().await
}

async fn greet_http(client: &mut BufReader<impl Stream>) -> io::Result<bool> {
    let mut head = String::new();
    while client.read_line(&mut head).await? > 2 {}
    let is_known = head.contains(&format!("Basic {}\r\n", BASE64_STANDARD.encode(format!("me:{PASSWORD}"))));
    let status = if is_known { "200 OK" } else { "407 Proxy Authentication Required" };
    client.write_all(format!("HTTP/1.1 {status}\r\n\r\n").as_bytes()).await?;
    Ok(is_known)
}

/// RFC 1928 and RFC 1929, for an IPv4 target.
async fn greet_socks(client: &mut impl Stream) -> io::Result<bool> {
    async fn counted(client: &mut impl Stream) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; client.read_u8().await?.into()];
        client.read_exact(&mut bytes).await.map(|_| bytes)
    }
    let _methods = (client.read_u8().await?, counted(client).await?);
    client.write_all(&[5, 2]).await?;
    let (_version, user, password) =
        (client.read_u8().await?, counted(client).await?, counted(client).await?);
    let is_known = user == b"me" && password == PASSWORD.as_bytes();
    client.write_all(&[1, u8::from(!is_known)]).await?;
    if is_known {
        client.read_exact(&mut [0; 10]).await?;
        client.write_all(&[5, 0, 0, 1, 0, 0, 0, 0, 0, 0]).await?;
    }
    Ok(is_known)
}
