//! The way to a pod, as a check. A replica can reach the API server and still be cut off from other nodes' pods.
//!
//! The check opens a TCP connection and sends nothing. So a server that hangs or is not listening yet fails no check.

use std::io::ErrorKind;

use tokio::net::TcpStream;

use crate::protocol::{Check, Moment};

/// `address` is a host and a port. `node` is that of the pod behind it, and is empty if there is none.
pub(super) fn check(namespace: &str, address: &str, node: &str) -> Check {
    let [verb, resource, name, selector] = [Check::REACH, "pods", address, node].map(str::to_owned);
    Check { verb, resource, namespace: Some(namespace.to_owned()), selector, name }
}

/// A node that is cut off still reaches its own pods. If that counted as doing better, a shard with pods on both
/// sides of the cut would go back and forth. So a check says nothing on the pod's own node.
pub(super) fn is_telling(check: &Check, own_node: Option<&str>) -> bool {
    own_node != Some(&check.selector)
}

/// The admin port shows the cause, so it names the node and not the pod.
pub(super) async fn connects(check: &Check, deadline: Moment) -> Result<(), String> {
    let cause = tokio::select! {
        outcome = TcpStream::connect(&check.name) => match outcome {
            Err(error) if error.kind() != ErrorKind::ConnectionRefused => error.to_string(),
            _ => return Ok(()),
        },
        () = deadline.reached() => "timed out".to_owned(),
    };
    let node = Some(&check.selector).filter(|it| !it.is_empty()).map(|it| format!(" to node {it}"));
    Err(format!("no connection{}: {cause}", node.unwrap_or_default()))
}
