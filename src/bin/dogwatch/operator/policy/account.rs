//! Keeps dogwatch's own ServiceAccount from sessions.
//!
//! Where dogwatch runs in a namespace that also has sessions, a session's pod could run as its account, or
//! a patch could add a Secret that Kubernetes fills with a token for it. Whoever may create a session
//! would then have all of dogwatch's rights, so such a child is refused.

use k8s_openapi::api::authentication::v1::SelfSubjectReview;
use kube::{Api, Client};
use serde_json::Value;
use tokio::sync::OnceCell;

use crate::operator::read::pods;

/// The reason of the Event that tells of a refusal.
pub const NOT_ALLOWED: &str = "NotAllowed";

pub struct OwnAccount {
    reviews: Api<SelfSubjectReview>,
    /// Whom the API server takes this replica for.
    user: OnceCell<String>,
}

impl OwnAccount {
    pub fn new(client: Client) -> Self {
        Self { reviews: Api::all(client), user: OnceCell::new() }
    }

    /// Why `child` may not be written in `namespace`, if it may not.
    pub async fn refusal(&self, namespace: &str, child: &Value) -> kube::Result<Option<String>> {
        let Some(account) = account_of(child) else { return Ok(None) };
        let user = self.user().await?;
        Ok((*user == format!("system:serviceaccount:{namespace}:{account}"))
            .then(|| format!("{account} is dogwatch's own ServiceAccount, which no session may use")))
    }

    /// Asks the API server, unless it has answered before.
    pub async fn user(&self) -> kube::Result<&String> {
        self.user.get_or_try_init(async || self.ask().await).await
    }

    async fn ask(&self) -> kube::Result<String> {
        let review = self.reviews.create(&Default::default(), &SelfSubjectReview::default()).await?;
        Ok(review.status.and_then(|status| status.user_info?.username).unwrap_or_default())
    }
}

/// The ServiceAccount whose token `child` could get.
fn account_of(child: &Value) -> Option<&str> {
    // The manifest's `type` is not asked. An edit keeps the type of the Secret that exists, and changes its annotations.
    if child["kind"] == "Secret" {
        return child["metadata"]["annotations"]["kubernetes.io/service-account.name"].as_str();
    }
    let pod = &child.pointer(pods::template_pointer(child)?)?["spec"];
    let named = ["serviceAccountName", "serviceAccount"].map(|field| pod[field].as_str().unwrap_or_default());
    // dogwatch may itself run as `default`. A pod that names no account and mounts no token gains nothing by that.
    let mounts_token = || {
        pod["automountServiceAccountToken"] != false
            || pod["volumes"].to_string().contains("serviceAccountToken")
    };
    named.into_iter().find(|name| !name.is_empty()).or_else(|| mounts_token().then_some("default"))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_pod_that_names_no_account_has_the_default_one_if_it_mounts_a_token() {
        let projected = json!([{"projected": {"sources": [{"serviceAccountToken": {}}]}}]);
        for (mut pod, expected) in [
            (json!({}), Some("default")),
            (json!({"automountServiceAccountToken": false}), None),
            (json!({"automountServiceAccountToken": false, "volumes": projected}), Some("default")),
            (json!({"serviceAccountName": "", "serviceAccount": "old"}), Some("old")),
        ] {
            pod["containers"] = json!([]);
            let cron_job =
                json!({"kind": "CronJob", "spec": {"jobTemplate": {"spec": {"template": {"spec": pod}}}}});
            let pod = json!({"kind": "Pod", "spec": pod});
            assert_eq!([account_of(&pod), account_of(&cron_job)], [expected; 2], "{pod}");
        }
    }
}
