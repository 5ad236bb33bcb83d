//! A conversion webhook that can be taken down.

use std::future::ready;

use futures::StreamExt;
use futures::future::try_join_all;
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::Api;
use kube::api::{ApiResource, DynamicObject, GroupVersionKind, Patch, PatchParams, WatchParams};
use parking_lot::Mutex;
use serde_json::{Value, json};

use super::Address;
use crate::testbed::ControlPlane;
use crate::testbed::error::{Context, Error, Result};
use crate::testbed::listener::Listener;
use crate::testbed::wait::call;

/// Converts between versions that have one schema. Dropping it takes it down.
pub struct ConversionWebhook {
    server: Mutex<Option<Listener>>,
    address: Address,
}

impl ControlPlane {
    /// Has the CustomResourceDefinition `crd` store its objects at the version `stored_at` and convert
    /// them through a webhook, which changes nothing but `apiVersion`. Returns once that is in effect.
    ///
    /// Open watches of the kind end. An object that exists keeps its version until it is next written.
    pub async fn conversion_webhook(&self, crd: &str, stored_at: &str) -> Result<ConversionWebhook> {
        let action = format!("give {crd} a conversion webhook");
        let definitions = Api::<CustomResourceDefinition>::all(self.client());
        let mut spec = call(&action, definitions.get(crd)).await?.spec;
        if !spec.versions.iter().any(|version| version.name == stored_at) {
            return Err(Error::new(format!("cannot {action}: it has no version {stored_at}")));
        }
        spec.versions.iter_mut().for_each(|version| version.storage = version.name == stored_at);
        let webhook = ConversionWebhook { server: Mutex::new(None), address: Address::new()? };
        webhook.bring_up()?;

        // An API server ends a kind's watches when it has replaced the kind's storage.
        let mut watches = Vec::new();
        if let Some(served) = spec.versions.iter().find(|version| version.served) {
            let kind = GroupVersionKind::gvk(&spec.group, &served.name, &spec.names.kind);
            let resource = ApiResource::from_gvk_with_plural(&kind, &spec.names.plural);
            for client in self.admin().in_service() {
                let api = Api::<DynamicObject>::all_with(client.clone(), &resource);
                watches.push(call(&action, api.watch(&WatchParams::default(), "0")).await?.boxed());
            }
        }
        let config =
            json!({"clientConfig": webhook.address.client_config(), "conversionReviewVersions": ["v1"]});
        let conversion = json!({"strategy": "Webhook", "webhook": config});
        let patch = Patch::Merge(json!({"spec": {"versions": spec.versions, "conversion": conversion}}));
        let stored = call(&action, definitions.patch(crd, &PatchParams::default(), &patch)).await?;
        let ends = watches.into_iter().map(|watch| call(&action, async { Ok(watch.count().await) }));
        try_join_all(ends).await?;
        self.wait_until_served(crd, &serde_json::to_value(stored.spec).cannot(&action)?).await?;
        Ok(webhook)
    }
}

impl ConversionWebhook {
    /// Closes its connections and refuses new ones.
    pub fn take_down(&self) {
        self.server.lock().take();
    }

    /// Has it listen again.
    pub fn bring_up(&self) -> Result<()> {
        let mut server = self.server.lock();
        if server.is_none() {
            *server = Some(self.address.serve(|request| ready(convert(&request)))?);
        }
        Ok(())
    }
}

fn convert(request: &Value) -> Value {
    let mut objects = request["objects"].as_array().cloned().unwrap_or_default();
    for object in objects.iter_mut().filter_map(Value::as_object_mut) {
        object.insert("apiVersion".to_owned(), request["desiredAPIVersion"].clone());
    }
    json!({"result": {"status": "Success"}, "convertedObjects": objects})
}

debug_fields!(ConversionWebhook: server);
