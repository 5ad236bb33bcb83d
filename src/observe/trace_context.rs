//! W3C trace context, to and from `tracing` spans. Without an OpenTelemetry layer there is none.

use tracing::Span;

/// `None` also if the application's propagator does not write a `traceparent`.
#[cfg(feature = "opentelemetry")]
pub(crate) fn traceparent(span: &Span) -> Option<String> {
    use tracing_opentelemetry::OpenTelemetrySpanExt;

    let mut headers = std::collections::HashMap::new();
    opentelemetry::global::get_text_map_propagator(|it| it.inject_context(&span.context(), &mut headers));
    headers.remove("traceparent")
}

/// Makes a span that has not been entered a child of `traceparent`, unless that is garbage.
#[cfg(feature = "opentelemetry")]
pub(crate) fn adopt(span: &Span, traceparent: &str) {
    use opentelemetry::trace::{SpanContext, SpanId, TraceContextExt, TraceFlags, TraceId, TraceState};
    use tracing_opentelemetry::OpenTelemetrySpanExt;

    let mut fields = traceparent.split('-').skip(1);
    let mut parse = || {
        let trace = TraceId::from_hex(fields.next()?).ok()?;
        let parent = SpanId::from_hex(fields.next()?).ok()?;
        let flags = TraceFlags::new(u8::from_str_radix(fields.next()?, 16).ok()?);
        Some(SpanContext::new(trace, parent, flags, true, TraceState::default()))
    };
    if let Some(parent) = parse().filter(SpanContext::is_valid) {
        // It fails only if nothing records the span.
        let _ = span.set_parent(opentelemetry::Context::new().with_remote_span_context(parent));
    }
}

#[cfg(not(feature = "opentelemetry"))]
pub(crate) fn traceparent(_: &Span) -> Option<String> {
    None
}

#[cfg(not(feature = "opentelemetry"))]
pub(crate) fn adopt(_: &Span, _: &str) {}
