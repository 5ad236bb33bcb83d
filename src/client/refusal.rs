//! What an answer that is no success has to say.

use std::time::Duration;

use http::{HeaderMap, StatusCode, header};
use kube::core::Status;

/// Enough to name a webhook and its error, and little enough for a Lease.
const LONGEST_MESSAGE: usize = 300;

pub(crate) fn retry_after(headers: &HeaderMap) -> Option<Duration> {
    Some(Duration::from_secs(headers.get(header::RETRY_AFTER)?.to_str().ok()?.parse().ok()?))
}

/// The status, and the server's message if the fault is its own. A message about the request may
/// quote what was sent, a Secret's values included.
pub(crate) fn explain(status: StatusCode, body: &[u8]) -> String {
    let is_the_servers = status.is_server_error() || status == StatusCode::TOO_MANY_REQUESTS;
    match serde_json::from_slice::<Status>(body) {
        Ok(Status { message, .. }) if is_the_servers && !message.is_empty() => {
            // A webhook that denies a request can choose a 5xx status and quote the request, so its own
            // words are cut off.
            let message = message.split(" denied ").next().unwrap_or_default();
            format!("{status}: {}", &message[..message.floor_char_boundary(LONGEST_MESSAGE)])
        }
        _ => status.to_string(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_servers_own_faults_are_quoted_and_not_at_any_length() {
        let body = |message: &str| serde_json::json!({"message": message}).to_string().into_bytes();
        assert_eq!(explain(StatusCode::UNPROCESSABLE_ENTITY, &body("hunter2")), "422 Unprocessable Entity");
        assert_eq!(explain(StatusCode::GATEWAY_TIMEOUT, &body("webhook")), "504 Gateway Timeout: webhook");
        let denial = body("webhook x denied the request: hunter2");
        assert_eq!(explain(StatusCode::BAD_GATEWAY, &denial), "502 Bad Gateway: webhook x");
        assert_eq!(explain(StatusCode::BAD_GATEWAY, b"<html>"), "502 Bad Gateway");
        assert!(explain(StatusCode::BAD_GATEWAY, &body(&format!("x{}", "é".repeat(9000)))).len() < 400);
    }
}
