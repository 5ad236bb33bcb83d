//! The client of the command-line tools.

use std::sync::Arc;

use futures::{FutureExt, TryFutureExt};
use http::{Request, StatusCode};
use http_body_util::Limited;
use hyper_timeout::TimeoutConnector;
use hyper_util::client::legacy::Client;
use hyper_util::rt::TokioExecutor;
use kube::client::{AuthError, Body, ConfigExt};
use tower::{BoxError, ServiceBuilder, ServiceExt, service_fn};

use super::LIST_LIMIT;
use super::connector::connector;
use super::credentials::{Credentials, without_output};
use crate::Error;

/// A client that takes a replica's way to the API server, with the time-outs of `config` and no retries.
pub fn tool_client(config: &kube::Config) -> Result<kube::Client, Error> {
    let credentials = Credentials::load(config)?;
    let mut connector = TimeoutConnector::new(connector(config, &credentials, &[])?);
    connector.set_connect_timeout(config.connect_timeout);
    connector.set_read_timeout(config.read_timeout);
    connector.set_write_timeout(config.write_timeout);
    let client = Client::builder(TokioExecutor::new()).build(connector);
    let (base_uri, headers) = (config.base_uri_layer(), config.extra_headers_layer()?);
    let service = service_fn(move |request: Request<Body>| {
        let service = ServiceBuilder::new()
            .layer(&base_uri)
            .option_layer(credentials.layer().as_deref())
            .layer(&headers)
            .map_err(BoxError::from)
            .service(client.clone());
        let credentials = Arc::clone(&credentials);
        let answer = service.oneshot(request).map_err(discreet).map_ok(move |answer| {
            if answer.status() == StatusCode::UNAUTHORIZED {
                credentials.note_refusal();
            }
            answer.map(|body| Limited::new(body, LIST_LIMIT))
        });
        answer.boxed()
    });
    Ok(kube::Client::new(service, &config.default_namespace))
}

fn discreet(error: BoxError) -> BoxError {
    error.downcast::<AuthError>().map_or_else(|other| other, |error| without_output(*error).into())
}
