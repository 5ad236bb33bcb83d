//! The cluster's certificate authority is replaced while replicas run.

use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use dogwatch::testbed::{ControlPlane, Rights};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use serde_json::{Value, json};

use crate::common::{LEASE_NAMESPACE, Replica, eventually, program, start_when_calm};
use crate::support::{install_notebook_crd, serve};

/// Makes an authority, adds it to `ca.crt`, and has it issue the server's and the client's certificates.
/// From then on the server accepts clients of this authority alone.
fn rotate(dir: &Path, name: &str) {
    let mut authority = CertificateParams::default();
    authority.distinguished_name.push(DnType::CommonName, name);
    authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    let authority = CertifiedIssuer::self_signed(authority, KeyPair::generate().unwrap()).unwrap();
    let earlier = std::fs::read_to_string(dir.join("ca.crt")).unwrap_or_default();
    std::fs::write(dir.join("ca.crt"), earlier + &authority.pem()).unwrap();
    std::fs::write(dir.join("client-ca.crt"), authority.pem()).unwrap();
    for holder in ["server", "client"] {
        let (mut params, key) =
            (CertificateParams::new(["localhost".into()]).unwrap(), KeyPair::generate().unwrap());
        params.distinguished_name.push(DnType::OrganizationName, "system:masters");
        let certificate = params.signed_by(&key, &authority).unwrap();
        std::fs::write(dir.join(format!("{holder}.crt")), certificate.pem()).unwrap();
        std::fs::write(dir.join(format!("{holder}.key")), key.serialize_pem()).unwrap();
    }
}

/// Returns its port too.
async fn plane_with_certificates_in(dir: &Path) -> (ControlPlane, u16) {
    let at = dir.display();
    rotate(dir, "old");
    // The testbed's own clients connect by address, and so keep their certificate.
    let plane = ControlPlane::builder()
        .api_server_arg(format!("--tls-sni-cert-key={at}/server.crt,{at}/server.key:localhost"))
        .api_server_arg(format!("--client-ca-file={at}/client-ca.crt"));
    let plane = start_when_calm(plane).await;
    let port = plane.config().cluster_url.port_u16().unwrap();
    (plane, port)
}

fn kubeconfig(cluster: Value, user: Value) -> String {
    let kubeconfig = json!({
        "clusters": [{"name": "c", "cluster": cluster}],
        "users": [{"name": "u", "user": user}],
        "contexts": [{"name": "x", "context": {"cluster": "c", "user": "u"}}],
        "current-context": "x",
    });
    kubeconfig.to_string()
}

#[tokio::test]
async fn files_are_read_again_and_what_only_a_restart_would_cure_fails_livez() {
    let scratch = tempfile::tempdir().unwrap();
    let (dir, (plane, port)) = (scratch.path(), plane_with_certificates_in(scratch.path()).await);
    install_notebook_crd(&plane).await;

    let start = async |ring: &str, mut cluster: Value, user: Value| {
        cluster["server"] = json!(format!("https://localhost:{port}"));
        std::fs::write(dir.join(ring), kubeconfig(cluster, user)).unwrap();
        let replica = Replica::builder(&plane, ring).env("KUBECONFIG", dir.join(ring));
        replica
            .args(["--ring", ring, "--namespace", ring, "--kinds=notebook", "--lease-duration=12s"])
            .start()
            .await
    };
    let inline = |file| BASE64_STANDARD.encode(std::fs::read(dir.join(file)).unwrap());
    let (ca_file, client_files) = (
        json!({"certificate-authority": "ca.crt"}),
        json!({"client-certificate": "client.crt", "client-key": "client.key"}),
    );
    plane.create_namespaces(["files", "inline-ca", "inline-client"]).await.unwrap();
    let files = start("files", ca_file.clone(), client_files.clone()).await;
    let inline_ca =
        start("inline-ca", json!({"certificate-authority-data": inline("ca.crt")}), client_files).await;
    let client =
        json!({"client-certificate-data": inline("client.crt"), "client-key-data": inline("client.key")});
    let inline_client = start("inline-client", ca_file, client).await;

    rotate(dir, "new");
    plane.restart_api_server().await.unwrap();
    serve(&plane, "files", "after").await;
    for (replica, cause) in [(&inline_ca, "certificate"), (&inline_client, "401")] {
        eventually("/livez names the cause", async || match replica.get("/livez").await {
            (503, text) if text.contains(cause) => Ok(()),
            other => Err(other),
        })
        .await;
    }
    assert_eq!(files.get("/livez").await.0, 200);
}

#[tokio::test]
#[ignore = "needs user namespaces"]
async fn wrap_reads_the_authority_of_its_pod_again() {
    let scratch = tempfile::tempdir().unwrap();
    let (dir, (plane, port)) = (scratch.path(), plane_with_certificates_in(scratch.path()).await);
    // As in a pod, it gets a folder of its own in which to put the operator's account.
    let mount = "mount -t tmpfs pod /var/run && mkdir -p /var/run/secrets/kubernetes.io/serviceaccount";
    let script =
        format!("#!/bin/sh\nexec unshare -Urm sh -c '{mount} && exec \"$@\"' - {:?} \"$@\"", program());
    std::fs::write(dir.join("pod"), script).unwrap();
    std::fs::set_permissions(dir.join("pod"), PermissionsExt::from_mode(0o755)).unwrap();
    let account = plane.user("account").await.unwrap();
    let _grant = account.grant(Rights::all()).await.unwrap();
    std::fs::copy(account.config().auth_info.token_file.unwrap(), dir.join("token")).unwrap();
    std::fs::write(dir.join("namespace"), LEASE_NAMESPACE).unwrap();
    let in_a_pod = Replica::builder(&plane, "wrapped")
        .program(dir.join("pod"))
        .command("wrap")
        .env("KUBECONFIG", "")
        .env("HOME", dir)
        .env("TMPDIR", dir)
        .env("KUBERNETES_SERVICE_HOST", "localhost")
        .env("KUBERNETES_SERVICE_PORT", port.to_string())
        .env("DOGWATCH_SERVICE_ACCOUNT_DIR", dir);
    let in_a_pod = in_a_pod.args(["--", "sleep", "600"]).start().await;

    rotate(dir, "new");
    plane.restart_api_server().await.unwrap();
    let restarted = jiff::Timestamp::now();
    eventually("it renews its Lease again", async || {
        let ring = dogwatch::inspect::status(&plane.client(), LEASE_NAMESPACE, "wrap").await.unwrap();
        ring.members.iter().any(|member| member.renewed > Some(restarted))
    })
    .await;
    in_a_pod.wait_ready().await;
}

/// The API server would take the certificate first, and give `wrap`'s rights to anyone who can reach its port.
#[tokio::test]
#[ignore = "needs kubectl"]
async fn wrap_with_a_client_certificate_passes_on_no_other_token() {
    let scratch = tempfile::tempdir().unwrap();
    let (dir, (plane, port)) = (scratch.path(), plane_with_certificates_in(scratch.path()).await);
    let cluster = json!({"server": format!("https://localhost:{port}"), "certificate-authority": "ca.crt"});
    let user = json!({"client-certificate": "client.crt", "client-key": "client.key", "token": "unused"});
    std::fs::write(dir.join("kubeconfig"), kubeconfig(cluster, user)).unwrap();
    let script = "for flag in --v=0 --token=made-up; do kubectl $flag get --raw /api/v1/secrets; done; echo over; sleep 600";
    let replica =
        Replica::builder(&plane, "wrapped").command("wrap").env("KUBECONFIG", dir.join("kubeconfig"));
    let replica = replica.env("TMPDIR", dir).args(["--", "sh", "-c", script]).spawn().await;
    let log = eventually("both are answered", async || {
        Some(replica.process.log()).filter(|it| it.contains("over\n"))
    })
    .await;
    assert!(log.matches("SecretList").count() == 1 && log.contains("no client certificate"), "{log}");
}
