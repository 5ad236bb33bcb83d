//! Asks the API server what somebody may do.

use kube::Client;
use kube::api::{PostParams, Request};
use serde_json::{Value, json};

/// `account` is a ServiceAccount, by its namespace and name. Without one, the caller is meant.
pub async fn is_allowed(
    client: &Client,
    account: Option<&(String, String)>,
    attributes: Value,
) -> anyhow::Result<bool> {
    let mut spec = json!({"resourceAttributes": attributes});
    if let Some((namespace, name)) = account {
        let of_namespace = format!("system:serviceaccounts:{namespace}");
        spec["user"] = format!("system:serviceaccount:{namespace}:{name}").into();
        spec["groups"] = json!(["system:authenticated", "system:serviceaccounts", of_namespace]);
    }
    let reviews = if account.is_some() { "subjectaccessreviews" } else { "selfsubjectaccessreviews" };
    let request = Request::new(format!("/apis/authorization.k8s.io/v1/{reviews}"))
        .create(&PostParams::default(), serde_json::to_vec(&json!({"spec": spec}))?)?;
    Ok(client.request::<Value>(request).await?["status"]["allowed"] == true)
}
