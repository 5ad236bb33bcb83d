//! Namespaced objects that refer to a cluster-scoped one.

use dogwatch::testbed::{ControlPlane, Job};
use k8s_openapi::api::core::v1::Secret;
use kube::Api;
use serde_json::{Value, json};

use super::Example;
use crate::common::eventually;

pub struct Certificates;

async fn put_issuer(plane: &ControlPlane, common_name: &str) {
    let spec = json!({"commonName": common_name, "secretNamespace": "default", "secretName": "authority"});
    let issuer = json!({"apiVersion": "example.com/v1", "kind": "ClusterIssuer", "metadata": {"name": "main"}, "spec": spec});
    plane.apply_object(&issuer).await.unwrap();
}

/// The certificate in DER, where its names stand as text.
async fn issued(plane: &ControlPlane, job: &Job) -> Option<String> {
    use rustls::pki_types::CertificateDer;
    use rustls::pki_types::pem::PemObject;
    let secret = Api::<Secret>::namespaced(plane.client(), &job.namespace).get(&job.name).await.ok()?;
    Some(String::from_utf8_lossy(&CertificateDer::from_pem_slice(&secret.data?["tls.crt"].0).unwrap()).into())
}

impl Example for Certificates {
    const NAME: &str = "certificates";

    async fn prepare(plane: &ControlPlane) -> Self {
        plane.apply(include_str!("../../../examples/certificates/crds.yaml")).await.unwrap();
        let key = json!({"tls.key": rcgen::KeyPair::generate().unwrap().serialize_pem()});
        let secret = json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "authority"}, "stringData": key});
        plane.apply_in("default", &secret.to_string()).await.unwrap();
        put_issuer(plane, "first authority").await;
        Self
    }

    fn work(Job { name, namespace, .. }: &Job) -> Value {
        let (metadata, host) = (json!({"name": name, "namespace": namespace}), format!("{name}.example.com"));
        let spec = json!({"issuer": "main", "dnsName": host});
        json!({"apiVersion": "example.com/v1", "kind": "Certificate", "metadata": metadata, "spec": spec})
    }

    async fn is_served(&self, plane: &ControlPlane, job: &Job) -> bool {
        issued(plane, job).await.is_some_and(|it| it.contains(&format!("{}.example.com", job.name)))
    }

    async fn follows_its_relations(&self, plane: &ControlPlane, job: &Job) {
        let renamed = format!("authority of {}", job.name);
        put_issuer(plane, &renamed).await;
        eventually("it is signed anew", async || issued(plane, job).await.unwrap().contains(&renamed)).await;
        let secrets = Api::<Secret>::namespaced(plane.client(), &job.namespace);
        secrets.delete(&job.name, &Default::default()).await.unwrap();
        eventually("its Secret is made again", async || self.is_served(plane, job).await).await;
    }
}
