//! The client of the command-line tools.

use std::sync::Arc;

use futures::{FutureExt, TryFutureExt};
use http::Request;
use http_body_util::Limited;
use hyper_timeout::TimeoutConnector;
use kube::client::{AuthError, Body, ConfigExt};
use tower::{BoxError, ServiceBuilder, ServiceExt, service_fn};

use super::connector::connector;
use super::credentials::{Credentials, without_output};
use super::{LIST_LIMIT, head};
use crate::Error;

/// A client for a command-line tool. It reaches the API server as a replica does, by the same rules for
/// proxies and credentials, but passes no gate. It has the time-outs of `config`, and repeats no request.
///
/// # Errors
/// If the certificates, the credentials or the proxy of `config` cannot be used.
pub fn tool_client(config: &kube::Config) -> Result<kube::Client, Error> {
    let credentials = Credentials::load(config)?;
    let mut connector = TimeoutConnector::new(connector(config, &credentials, &[])?);
    connector.set_connect_timeout(config.connect_timeout);
    connector.set_read_timeout(config.read_timeout);
    connector.set_write_timeout(config.write_timeout);
    let client = head::pooled().build(connector);
    let (base_uri, headers) = (config.base_uri_layer(), config.extra_headers_layer()?);
    let service = service_fn(move |request: Request<Body>| {
        let service = ServiceBuilder::new()
            .layer(&base_uri)
            .option_layer(credentials.layer().as_deref())
            .layer(&headers)
            .map_err(BoxError::from)
            .service(client.clone());
        let credentials = Arc::clone(&credentials);
        let answer = service.oneshot(request).map_err(without_token).map_ok(move |answer| {
            credentials.note_answer(answer.status());
            answer.map(|body| Limited::new(body, LIST_LIMIT))
        });
        answer.boxed()
    });
    Ok(kube::Client::new(service, &config.default_namespace))
}

/// An error of a credential plugin quotes what the plugin printed, which may be a token.
fn without_token(error: BoxError) -> BoxError {
    error.downcast::<AuthError>().map_or_else(|other| other, |error| without_output(*error).into())
}
