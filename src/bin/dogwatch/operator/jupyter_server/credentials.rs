//! A session's generated secrets: read back from its Secret, and made anew only when access is taken away.

use base64::Engine;
use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE};
use dogwatch::objects::names::hex;
use serde_json::{Value, json};

use super::spec::Auth;

pub const TOKEN_KEY: &str = "jupyterServerAppToken";
pub const COOKIE_KEY: &str = "jupyterServerCookieSecret";
pub const PROXY_COOKIE_KEY: &str = "oauth2ProxyCookieSecret";
pub const CLIENT_SECRET_KEY: &str = "oidcClientSecret";

/// Deliberately not `Debug`.
pub struct Credentials {
    pub token: String,
    cookie: String,
    proxy_cookie: String,
}

impl Credentials {
    /// New ones, with the spec's token if it has one.
    pub fn generate(auth: &Auth) -> Result<Self, getrandom::Error> {
        Self::recover(auth, &Value::Null, &Value::Null)
    }

    pub fn with_token(self, token: String) -> Self {
        Self { token, ..self }
    }

    /// `secret` and `statefulset` are the live children, or null. They outrank the spec, whose token
    /// may have been edited since the pod got its own. Only an outdated template has the token.
    pub fn recover(auth: &Auth, secret: &Value, statefulset: &Value) -> Result<Self, getrandom::Error> {
        let token =
            stored(secret, TOKEN_KEY).or_else(|| token_in_probes(statefulset)).or_else(|| auth.token.clone());
        Ok(Self {
            token: token.unwrap_or(hex(random()?)),
            cookie: stored(secret, COOKIE_KEY).unwrap_or(hex(random()?)),
            proxy_cookie: stored(secret, PROXY_COOKIE_KEY).unwrap_or(BASE64_URL_SAFE.encode(random()?)),
        })
    }

    pub fn secret_data(&self, auth: &Auth) -> Value {
        let encoded = |text: &str| json!(BASE64_STANDARD.encode(text));
        let mut data = json!({TOKEN_KEY: encoded(&self.token), COOKIE_KEY: encoded(&self.cookie)});
        if auth.oidc.enabled {
            data[PROXY_COOKIE_KEY] = encoded(&self.proxy_cookie);
            if let Some(value) = &auth.oidc.client_secret.value {
                data[CLIENT_SECRET_KEY] = encoded(value);
            }
        }
        data
    }
}

pub fn stored(secret: &Value, key: &str) -> Option<String> {
    decode(secret["data"][key].as_str()?)
}

fn decode(base64: &str) -> Option<String> {
    String::from_utf8(BASE64_STANDARD.decode(base64).ok()?).ok()
}

fn token_in_probes(statefulset: &Value) -> Option<String> {
    let containers = statefulset["spec"]["template"]["spec"]["containers"].as_array()?;
    let headers = containers.first()?["readinessProbe"]["httpGet"]["httpHeaders"].as_array()?;
    let header = headers.iter().find(|header| header["name"] == "Authorization")?;
    Some(header["value"].as_str()?.strip_prefix("token")?.trim_start().to_owned())
}

fn random() -> Result<[u8; 32], getrandom::Error> {
    let mut bytes = [0; 32];
    getrandom::fill(&mut bytes).map(|()| bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_token_comes_from_the_secret_then_the_probes_then_the_spec() {
        let auth = Auth { token: Some("spec".into()), ..Auth::default() };
        let secret = json!({"data": {TOKEN_KEY: BASE64_STANDARD.encode("secret")}});
        let probing = |value| {
            let probe = json!({"httpGet": {"httpHeaders": [{"name": "Authorization", "value": value}]}});
            json!({"spec": {"template": {"spec": {"containers": [{"readinessProbe": probe}]}}}})
        };
        let token = |secret: &Value, set: &Value| Credentials::recover(&auth, secret, set).unwrap().token;
        assert_eq!(token(&secret, &probing("token probe")), "secret");
        assert_eq!(token(&Value::Null, &probing("token probe")), "probe");
        assert_eq!(token(&Value::Null, &probing("token")), "");
        assert_eq!(token(&Value::Null, &Value::Null), "spec");
    }

    #[test]
    fn generated_values_are_32_random_bytes() {
        let fresh = || Credentials::generate(&Auth::default()).unwrap();
        let (one, other) = (fresh(), fresh());
        assert_eq!((one.token.len(), one.cookie.len()), (64, 64));
        assert_eq!(BASE64_URL_SAFE.decode(&one.proxy_cookie).unwrap().len(), 32);
        assert!(one.token != other.token && one.token != one.cookie);
    }
}
