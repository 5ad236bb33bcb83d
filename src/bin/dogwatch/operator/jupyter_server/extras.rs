//! Which kinds a child may be. Patches create objects with the operator's rights, so beyond the six
//! that every session has, only those that the administrator lists are allowed.
//!
//! Listed kinds are polled and not watched. Few sessions use them, and a watch that failed, as when a CRD is
//! removed, would pause every session.

use std::collections::HashMap;
use std::sync::Arc;

use kube::api::{ApiResource, DynamicObject};
use kube::core::GroupVersion;
use kube::discovery::{self, Scope};
use kube::{Api, Client};
use parking_lot::Mutex;
use serde_json::Value;

use super::dependents::{Dependents, watched_kind};
use super::problem::{Error, Problem};
use super::render::{Manifest, is_path_segment};
use super::resource::JupyterServer;
use super::settings::{ExtraResource, Settings};

pub struct Extras {
    client: Client,
    listed: Vec<ExtraResource>,
    /// By apiVersion and kind. It holds only listed kinds, so users cannot make it grow.
    discovered: Mutex<HashMap<(String, String), ApiResource>>,
}

impl Extras {
    pub fn new(client: Client, settings: &Settings) -> Self {
        Self { client, listed: settings.extra_resources.clone(), discovered: Mutex::default() }
    }

    pub async fn allowed(&self, manifest: &Manifest) -> Result<ApiResource, Error> {
        let (api_version, kind) = (manifest.api_version(), manifest.kind());
        let message = || {
            let key = &manifest.key;
            format!(
                "after spec.patches, /{key} is a {api_version} {kind}, which is not allowed: \
                 it must be namespaced, installed and listed in --jupyter-extra-child-resources"
            )
        };
        let found = match watched_kind(api_version, kind) {
            None => self.listed(api_version, kind).await?,
            watched => watched,
        };
        found.ok_or_else(|| Problem::invalid(message()).into())
    }

    /// Reads the children of listed kinds that the status names, and says whether there are any.
    /// One that cannot be read keeps its entry, or it would count as missing and be created again.
    pub async fn read(&self, server: &JupyterServer, dependents: &mut Dependents) -> bool {
        let mut any = false;
        for (key, entry) in server.status["children"].as_object().into_iter().flatten() {
            let is_extra = watched_kind(text(entry, "apiVersion"), text(entry, "kind")).is_none();
            if !is_extra
                || dependents.children.contains_key(key)
                || !server.created().is_some_and(|keys| keys.contains_key(key))
            {
                continue;
            }
            any = true;
            match self.get(server, entry).await {
                Ok(Some((kind, child))) => dependents.admit(server, &kind, &Arc::new(child)),
                Ok(None) => {}
                Err(error) => {
                    tracing::warn!(namespace = server.namespace(), name = server.name(), key, %error, "cannot read a child");
                    dependents.children.insert(key.clone(), entry.clone());
                }
            }
        }
        any
    }

    async fn get(
        &self,
        server: &JupyterServer,
        entry: &Value,
    ) -> Result<Option<(ApiResource, DynamicObject)>, Error> {
        // Whoever may edit the session may edit its status, and could have dogwatch read any object that way.
        // So the entry's kind and name are checked as a patch's are.
        let name = text(entry, "name");
        let kind = self.listed(text(entry, "apiVersion"), text(entry, "kind")).await?;
        let Some(kind) = kind.filter(|_| is_path_segment(name)) else { return Ok(None) };
        let child =
            Api::namespaced_with(self.client.clone(), server.namespace(), &kind).get_opt(name).await?;
        Ok(child.map(|child| (kind, child)))
    }

    async fn listed(&self, api_version: &str, kind: &str) -> Result<Option<ApiResource>, Error> {
        let key = (api_version.to_owned(), kind.to_owned());
        if let Some(known) = self.discovered.lock().get(&key) {
            return Ok(Some(known.clone()));
        }
        let (group, version) = api_version.split_once('/').unwrap_or(("", api_version));
        if !is_path_segment(version) || !self.listed.iter().any(|extra| extra.group == group) {
            return Ok(None);
        }
        let served = match discovery::pinned_group(&self.client, &GroupVersion::gv(group, version)).await {
            Err(kube::Error::Api(status)) if status.code == 404 => return Ok(None),
            served => served?.versioned_resources(version),
        };
        let found = served.into_iter().find(|(resource, capabilities)| {
            resource.kind == kind
                && capabilities.scope == Scope::Namespaced
                && self.listed.iter().any(|extra| extra.group == group && extra.name == resource.plural)
        });
        Ok(found.map(|(resource, _)| self.discovered.lock().entry(key).or_insert(resource).clone()))
    }
}

fn text<'a>(entry: &'a Value, field: &str) -> &'a str {
    entry[field].as_str().unwrap_or_default()
}
