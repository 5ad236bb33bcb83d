//! Gives each Certificate a Secret with a key and a certificate, signed by the ClusterIssuer that it names.
//! Nothing here knows about dogwatch.

use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::core::v1::Secret;
use kube::api::{Patch, PatchParams};
use kube::runtime::controller::Action;
use kube::runtime::reflector::ObjectRef;
use kube::{Api, Client, Resource, ResourceExt};
use kube_derive::CustomResource;
use rcgen::{CertificateParams, DnType, Issuer, KeyPair};
use serde::{Deserialize, Serialize};
use serde_json::json;

/// Its value tells for which versions of the Certificate and its issuer the Secret was made.
pub const ISSUED: &str = "example.com/issued-for";

#[derive(Clone, Debug, CustomResource, Deserialize, Serialize)]
#[kube(group = "example.com", version = "v1", kind = "Certificate", schema = "disabled", namespaced)]
#[serde(rename_all = "camelCase")]
pub struct CertificateSpec {
    issuer: String,
    dns_name: String,
}

#[derive(Clone, Debug, CustomResource, Deserialize, Serialize)]
#[kube(group = "example.com", version = "v1", kind = "ClusterIssuer", schema = "disabled")]
#[serde(rename_all = "camelCase")]
pub struct ClusterIssuerSpec {
    common_name: String,
    /// The Secret with the issuer's `tls.key`.
    secret_namespace: String,
    secret_name: String,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Kube(#[from] kube::Error),
    #[error("cannot sign: {0}")]
    Signing(#[from] rcgen::Error),
}

pub async fn reconcile(certificate: Arc<Certificate>, client: Arc<Client>) -> Result<Action, Error> {
    let issuers = Api::<ClusterIssuer>::all(Client::clone(&client));
    // Its creation will bring the Certificate back.
    let Some(issuer) = issuers.get_opt(&certificate.spec.issuer).await? else {
        return Ok(Action::await_change());
    };
    let within = |namespace: &str| Api::<Secret>::namespaced(Client::clone(&client), namespace);
    let (name, secrets) = (certificate.name_any(), within(&certificate.namespace().unwrap_or_default()));
    let versions =
        [certificate.meta(), issuer.meta()].map(|it| it.generation.unwrap_or(0).to_string()).join(".");
    if secrets.get_metadata_opt(&name).await?.is_some_and(|it| it.labels().get(ISSUED) == Some(&versions)) {
        return Ok(Action::await_change());
    }

    let signer = within(&issuer.spec.secret_namespace).get(&issuer.spec.secret_name).await?;
    let signing_key = signer.data.unwrap_or_default().remove("tls.key").unwrap_or_default();
    let mut authority = CertificateParams::default();
    authority.distinguished_name.push(DnType::CommonName, &issuer.spec.common_name);
    let authority = Issuer::new(authority, KeyPair::from_pem(&String::from_utf8_lossy(&signing_key.0))?);
    let key = KeyPair::generate()?;
    let signed = CertificateParams::new([certificate.spec.dns_name.clone()])?.signed_by(&key, &authority)?;
    let secret = json!({
        "apiVersion": "v1",
        "kind": "Secret",
        "metadata": {"name": name, "labels": {ISSUED: versions}, "ownerReferences": [certificate.controller_owner_ref(&())]},
        "type": "kubernetes.io/tls",
        "stringData": {"tls.crt": signed.pem(), "tls.key": key.serialize_pem()},
    });
    secrets.patch(&name, &PatchParams::apply("certificates").force(), &Patch::Apply(secret)).await?;
    Ok(Action::await_change())
}

pub fn signed_by(issuer: &ClusterIssuer, all: Vec<Arc<Certificate>>) -> Vec<ObjectRef<Certificate>> {
    all.iter().filter(|it| it.spec.issuer == issuer.name_any()).map(|it| ObjectRef::from_obj(&**it)).collect()
}

pub fn error_policy(_: Arc<Certificate>, _: &Error, _: Arc<Client>) -> Action {
    Action::requeue(Duration::from_secs(5))
}
