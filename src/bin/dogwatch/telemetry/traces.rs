//! The OTLP exporter, set up from the standard `OTEL_*` variables.
//!
//! The OpenTelemetry crates read most of them. The ones read here are those they ignore or get wrong.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use opentelemetry::{Key, KeyValue};
use opentelemetry_otlp::tonic_types::transport::ClientTlsConfig;
use opentelemetry_otlp::{ExporterBuildError, Protocol, WithExportConfig, WithTonicConfig};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::error::OTelSdkResult;
use opentelemetry_sdk::propagation::TraceContextPropagator;
use opentelemetry_sdk::trace::{SdkTracerProvider, SpanData, SpanExporter};
use tracing::{info, warn};

/// The tracer provider, or `None` when traces are off. A bad setting costs the traces, never the replica.
pub fn provider(identity: &str) -> Option<SdkTracerProvider> {
    let export = Export::from_variables(variable)?;
    let exporter = export.exporter().inspect_err(|error| warn!(%error, "traces are off")).ok()?;
    if export.propagate {
        opentelemetry::global::set_text_map_propagator(TraceContextPropagator::new());
    }
    info!(protocol = if export.grpc { "grpc" } else { "http/protobuf" }, "exporting traces");
    // The batch processor has its own thread and a bounded queue that drops spans when it is full.
    let provider = SdkTracerProvider::builder()
        .with_resource(resource(identity))
        .with_batch_exporter(Reporting { exporter, failing: AtomicBool::new(false) });
    Some(provider.build())
}

/// The specification treats an empty variable as unset.
fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}

#[derive(Debug, PartialEq)]
struct Export {
    grpc: bool,
    tls: bool,
    propagate: bool,
}

impl Export {
    fn from_variables(variable: impl Fn(&str) -> Option<String>) -> Option<Self> {
        let lower = |name: &str| variable(name).map(|value| value.to_lowercase());
        let otlp = |name: &str| {
            lower(&format!("OTEL_EXPORTER_OTLP_TRACES_{name}"))
                .or_else(|| lower(&format!("OTEL_EXPORTER_OTLP_{name}")))
        };
        // Whether a list of choices turns on the one we have. Unknown choices are reported and ignored.
        let chosen = |name: &str, ours: &str| {
            let value = lower(name).unwrap_or_default();
            let choices: Vec<_> = value.split(',').map(str::trim).filter(|it| !it.is_empty()).collect();
            for value in choices.iter().filter(|it| ![ours, "none", "baggage"].contains(it)) {
                warn!(variable = name, value, supported = ours, "ignoring an unsupported value");
            }
            !choices.contains(&"none")
        };

        let endpoint = otlp("ENDPOINT")?;
        if lower("OTEL_SDK_DISABLED").as_deref() == Some("true") || !chosen("OTEL_TRACES_EXPORTER", "otlp") {
            return None;
        }
        let protocol = otlp("PROTOCOL");
        if let Some(value) = protocol.as_deref().filter(|it| !["grpc", "http/protobuf"].contains(it)) {
            warn!(value, supported = "grpc, http/protobuf", "ignoring an unsupported OTLP protocol");
        }
        let tls = match endpoint.split_once("://") {
            Some((scheme, _)) => scheme == "https",
            None => otlp("INSECURE").as_deref() != Some("true"),
        };
        let propagate = chosen("OTEL_PROPAGATORS", "tracecontext");
        Some(Self { grpc: protocol.as_deref() == Some("grpc"), tls, propagate })
    }

    fn exporter(&self) -> Result<opentelemetry_otlp::SpanExporter, ExporterBuildError> {
        let builder = opentelemetry_otlp::SpanExporter::builder();
        match (self.grpc, self.tls) {
            // Left to itself, the gRPC exporter trusts no certificate authority at all.
            (true, true) => {
                builder.with_tonic().with_tls_config(ClientTlsConfig::new().with_native_roots()).build()
            }
            (true, false) => builder.with_tonic().build(),
            (false, _) => builder.with_http().with_protocol(Protocol::HttpBinary).build(),
        }
    }
}

/// Our defaults, under `OTEL_RESOURCE_ATTRIBUTES`, under `OTEL_SERVICE_NAME`.
fn resource(identity: &str) -> Resource {
    let detected = Resource::builder().build();
    let named = detected.get(&Key::new("service.name")).map(|name| name.to_string());
    let name = variable("OTEL_SERVICE_NAME").or(named.filter(|name| !name.starts_with("unknown_service")));
    Resource::builder_empty()
        .with_attribute(KeyValue::new("service.version", env!("CARGO_PKG_VERSION")))
        .with_attribute(KeyValue::new("service.instance.id", identity.to_owned()))
        .with_attributes(detected.iter().map(|(key, value)| KeyValue::new(key.clone(), value.clone())))
        .with_service_name(name.unwrap_or_else(|| "dogwatch".into()))
        .build()
}

/// Logs one line when exports start to fail and one when they work again.
#[derive(Debug)]
struct Reporting {
    exporter: opentelemetry_otlp::SpanExporter,
    failing: AtomicBool,
}

impl SpanExporter for Reporting {
    async fn export(&self, batch: Vec<SpanData>) -> OTelSdkResult {
        let result = self.exporter.export(batch).await;
        match (&result, self.failing.swap(result.is_err(), Ordering::Relaxed)) {
            (Err(error), false) => warn!(%error, "cannot export traces; dropping spans until that changes"),
            (Ok(()), true) => info!("exporting traces again"),
            _ => {}
        }
        result
    }

    fn shutdown_with_timeout(&self, timeout: Duration) -> OTelSdkResult {
        self.exporter.shutdown_with_timeout(timeout)
    }

    fn set_resource(&mut self, resource: &Resource) {
        self.exporter.set_resource(resource);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ENDPOINT: (&str, &str) = ("OTEL_EXPORTER_OTLP_ENDPOINT", "http://collector:4318");

    fn export(variables: &[(&str, &str)]) -> Option<Export> {
        Export::from_variables(|name| variables.iter().find(|it| it.0 == name).map(|it| it.1.to_owned()))
    }

    #[test]
    fn traces_are_off_without_an_endpoint_or_when_disabled() {
        assert_eq!(export(&[("OTEL_TRACES_EXPORTER", "otlp")]), None);
        assert_eq!(export(&[ENDPOINT, ("OTEL_SDK_DISABLED", "TRUE")]), None);
        assert_eq!(export(&[ENDPOINT, ("OTEL_TRACES_EXPORTER", "none")]), None);
    }

    #[test]
    fn unknown_values_leave_the_defaults() {
        let odd = [
            ENDPOINT,
            ("OTEL_SDK_DISABLED", "1"),
            ("OTEL_TRACES_EXPORTER", "zipkin"),
            ("OTEL_PROPAGATORS", "b3"),
            ("OTEL_EXPORTER_OTLP_PROTOCOL", "http/json"),
        ];
        assert_eq!(export(&odd), Some(Export { grpc: false, tls: false, propagate: true }));
    }

    #[test]
    fn the_trace_specific_variables_win() {
        let both = [
            ENDPOINT,
            ("OTEL_EXPORTER_OTLP_PROTOCOL", "http/protobuf"),
            ("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "collector:4317"),
            ("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "grpc"),
            ("OTEL_PROPAGATORS", "none"),
        ];
        assert_eq!(export(&both), Some(Export { grpc: true, tls: true, propagate: false }));
    }
}
