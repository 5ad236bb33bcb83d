//! A fail-open admission webhook that never answers.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use k8s_openapi::api::admissionregistration::v1::ValidatingWebhookConfiguration;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::api::{DeleteParams, ObjectMeta, PostParams};
use kube::{Api, Client};
use serde_json::json;
use tokio_util::sync::CancellationToken;

use super::Address;
use crate::testbed::ControlPlane;
use crate::testbed::audit::PROBE_NAME;
use crate::testbed::error::{Error, Result};
use crate::testbed::listener::Listener;
use crate::testbed::wait::{call_unless, until};

/// An API server reads webhook configurations from a cache. So each has a second webhook, which refuses
/// ConfigMaps with this label at once, and a dry run of one tells whether the configuration is in effect.
const PROBE_LABEL: &str = "testbed.invalid/probe";
/// A namespace that exists from the start, since creating one would have to wait for the hanging webhook.
const PROBE_NAMESPACE: &str = "default";

/// A validating webhook that hangs. Dropping it ends the hangs too, as its calls are then refused.
pub struct HangingWebhook {
    name: String,
    hits: Arc<AtomicU64>,
    lifted: CancellationToken,
    admin: Client,
    api_servers: Vec<Client>,
    _server: Listener,
    _address: Address,
}

impl ControlPlane {
    /// Registers a webhook that makes every write to `resources` wait for `timeout`, and then succeed.
    /// Returns once it is in effect.
    ///
    /// `resources` are plural names in any group, as in a webhook's rules: `statefulsets`, `pods/status`,
    /// `*` for every kind, Leases included, or `*/*` for their subresources as well. `timeout` is whole
    /// seconds, from 1 to 30. The administrator's writes wait like any other.
    pub async fn hanging_webhook(&self, resources: &[&str], timeout: Duration) -> Result<HangingWebhook> {
        if timeout.subsec_nanos() > 0 || !(1..=30).contains(&timeout.as_secs()) {
            return Err(Error::new(format!(
                "a webhook's time-out is 1 to 30 whole seconds, not {timeout:?}"
            )));
        }
        let address = Address::new()?;
        let name = format!("hanging-{}.testbed.invalid", address.port.number());
        let (hits, lifted) = (Arc::new(AtomicU64::new(0)), CancellationToken::new());
        let (counter, released) = (hits.clone(), lifted.clone());
        let server = address.serve(move |request| {
            let is_probe = request["object"]["metadata"]["labels"][PROBE_LABEL].is_string();
            counter.fetch_add(u64::from(!is_probe), Relaxed);
            let released = released.clone();
            async move {
                if !is_probe {
                    released.cancelled().await;
                }
                json!({"allowed": !is_probe})
            }
        })?;

        let webhook = |name: &str, resources: &[&str], selector| {
            json!({
                "name": name,
                "clientConfig": address.client_config(),
                "rules": [{"operations": ["*"], "apiGroups": ["*"], "apiVersions": ["*"], "resources": resources}],
                "objectSelector": {"matchExpressions": [selector]},
                "failurePolicy": "Ignore",
                "timeoutSeconds": timeout.as_secs(),
                "sideEffects": "None",
                "admissionReviewVersions": ["v1"],
            })
        };
        let hanging = webhook(&name, resources, json!({"key": PROBE_LABEL, "operator": "DoesNotExist"}));
        let selector = json!({"key": PROBE_LABEL, "operator": "In", "values": [name]});
        let mut probe = webhook(&format!("probe.{name}"), &["configmaps"], selector);
        probe["failurePolicy"] = "Fail".into();
        self.apply_object(&json!({
            "apiVersion": "admissionregistration.k8s.io/v1",
            "kind": "ValidatingWebhookConfiguration",
            "metadata": {"name": name},
            "webhooks": [hanging, probe],
        }))
        .await?;

        let (admin, api_servers) = (self.client(), self.admin().in_service().to_vec());
        let webhook =
            HangingWebhook { name, hits, lifted, admin, api_servers, _server: server, _address: address };
        webhook.wait_until(true).await?;
        Ok(webhook)
    }
}

impl HangingWebhook {
    /// How many writes it has held up.
    pub fn hits(&self) -> u64 {
        self.hits.load(Relaxed)
    }

    /// Admits the writes that are waiting, and returns once the API server no longer calls the webhook.
    pub async fn lift(&self) -> Result<()> {
        self.lifted.cancel();
        let configurations = Api::<ValidatingWebhookConfiguration>::all(self.admin.clone());
        let params = DeleteParams::default();
        call_unless("NotFound", "remove the webhook", configurations.delete(&self.name, &params)).await?;
        self.wait_until(false).await
    }

    async fn wait_until(&self, in_effect: bool) -> Result<()> {
        let labels = Some([(PROBE_LABEL.to_owned(), self.name.clone())].into());
        let metadata = ObjectMeta { name: Some(PROBE_NAME.to_owned()), labels, ..ObjectMeta::default() };
        let probe = ConfigMap { metadata, ..ConfigMap::default() };
        let dry_run = PostParams { dry_run: true, ..PostParams::default() };
        for client in &self.api_servers {
            let api = Api::namespaced(client.clone(), PROBE_NAMESPACE);
            until("the API server to read its webhooks", || async {
                match api.create(&dry_run, &probe).await {
                    Err(kube::Error::Api(status)) if status.message.contains(&self.name) => Ok(in_effect),
                    other => other.map(|_| !in_effect),
                }
            })
            .await?;
        }
        Ok(())
    }
}

debug_fields!(HangingWebhook: name);
