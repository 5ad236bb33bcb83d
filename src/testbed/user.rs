//! The users that replicas run as.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use k8s_openapi::api::core::v1::{Secret, ServiceAccount};
use kube::api::{DeleteParams, ObjectMeta, PostParams};
use kube::{Api, Client, ResourceExt};
use parking_lot::Mutex;
use serde_json::{Value, json};

use super::admin::Admin;
use super::error::{Context, Error, Result};
use super::guard::Scratch;
use super::kubeconfig::{Credential, Endpoint};
use super::wait::{call, until};
use super::{Grant, Proxy, ProxyBuilder, Rights};

pub(super) const NAMESPACE: &str = "testbed";
const TOKEN_SECONDS: i64 = 365 * 24 * 3600;

/// The identity of one replica: a ServiceAccount whose token is in a file, as it is in a Pod.
pub struct User {
    account: String,
    name: String,
    admin: Admin,
    token: Mutex<Token>,
    config: kube::Config,
    kubeconfig: PathBuf,
    dir: Arc<Scratch>,
}

struct Token {
    value: String,
    /// The token is good for as long as this Secret exists.
    secret: String,
}

impl User {
    pub(super) async fn create(
        account: &str,
        admin: Admin,
        api: &Endpoint,
        dir: Arc<Scratch>,
    ) -> Result<Self> {
        let metadata = ObjectMeta { name: Some(account.to_owned()), ..ObjectMeta::default() };
        let object = ServiceAccount { metadata, ..ServiceAccount::default() };
        let accounts = Api::namespaced(admin.client.clone(), NAMESPACE);
        call(format!("create user {account}"), accounts.create(&PostParams::default(), &object)).await?;

        let token = issue_token(&admin.client, account).await?;
        let credential = Credential::TokenFile(dir.write(&token_file(account), &token.value)?);
        Ok(Self {
            account: account.to_owned(),
            name: format!("system:serviceaccount:{NAMESPACE}:{account}"),
            admin,
            token: Mutex::new(token),
            config: api.config(&credential, "default"),
            kubeconfig: dir
                .write(&format!("user-{account}.kubeconfig"), api.kubeconfig(&credential, "default"))?,
            dir,
        })
    }

    /// The name in RBAC and in the audit log: `system:serviceaccount:testbed:` and the name given.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// A configuration that reaches the API server directly.
    pub fn config(&self) -> kube::Config {
        self.config.clone()
    }

    /// A kubeconfig file that reaches the API server directly.
    pub fn kubeconfig(&self) -> &Path {
        &self.kubeconfig
    }

    /// Starts a fault proxy whose clients act as this user.
    pub fn proxy(&self) -> Result<Proxy> {
        self.proxy_builder().start()
    }

    /// Begins such a proxy, to set its options.
    pub fn proxy_builder(&self) -> ProxyBuilder {
        Proxy::builder(self.config()).user_name(&self.name)
    }

    /// Grants rights through RBAC, and waits until the API server honours them.
    pub async fn grant(&self, rights: Rights) -> Result<Grant> {
        Grant::create(self.admin.clone(), &self.name, rights).await
    }

    /// Puts a new token in the token file, revokes the old one, and waits until that gets 401.
    ///
    /// The wait can take ten seconds: the API server remembers a good token for that long.
    pub async fn rotate_token(&self) -> Result<()> {
        let new = issue_token(&self.admin.client, &self.account).await?;
        self.dir.write(&token_file(&self.account), &new.value)?;
        let old = std::mem::replace(&mut *self.token.lock(), new);
        let secrets = Api::<Secret>::namespaced(self.admin.client.clone(), NAMESPACE);
        call("revoke the old token", secrets.delete(&old.secret, &DeleteParams::default())).await?;

        let mut config = self.config();
        config.auth_info.token_file = None;
        config.auth_info.token = Some(old.value.into());
        let stale = Client::try_from(config).cannot("make a client")?;
        until("the old token to be refused", || async {
            match stale.apiserver_version().await {
                Err(kube::Error::Api(status)) if status.code == 401 => Ok(true),
                other => other.map(|_| false),
            }
        })
        .await
    }
}

debug_fields!(User: name);

fn token_file(account: &str) -> String {
    format!("user-{account}.token")
}

async fn issue_token(admin: &Client, account: &str) -> Result<Token> {
    let action = format!("issue a token for {account}");
    let params = PostParams::default();
    let metadata = ObjectMeta { generate_name: Some("token-".to_owned()), ..ObjectMeta::default() };
    let secrets = Api::namespaced(admin.clone(), NAMESPACE);
    let secret = call(&action, secrets.create(&params, &Secret { metadata, ..Secret::default() })).await?;

    let binding =
        json!({"apiVersion": "v1", "kind": "Secret", "name": secret.name_any(), "uid": secret.uid()});
    let spec = json!({"boundObjectRef": binding, "expirationSeconds": TOKEN_SECONDS});
    // Untyped, because which fields of a TokenRequest are optional depends on the Kubernetes version.
    let request = json!({"apiVersion": "authentication.k8s.io/v1", "kind": "TokenRequest", "spec": spec});
    let accounts = Api::<ServiceAccount>::namespaced(admin.clone(), NAMESPACE);
    let reply: Value =
        call(&action, accounts.create_subresource("token", account, &params, &request)).await?;
    match reply["status"]["token"].as_str() {
        Some(value) => Ok(Token { value: value.to_owned(), secret: secret.name_any() }),
        None => Err(Error::new(format!("cannot {action}: the reply holds none"))),
    }
}
