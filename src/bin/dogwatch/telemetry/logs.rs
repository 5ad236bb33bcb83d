//! One flat line per event, as text or JSON, with the fields of its spans and its trace id.
//!
//! `tracing_subscriber`'s own formats know nothing of trace ids, and nest span fields where log
//! queries cannot reach them by name.

use std::fmt;

use anstyle::{AnsiColor, Style};
use jiff::Timestamp;
use opentelemetry::trace::TraceContextExt;
use serde::Serializer;
use serde_json::Value;
use tracing::field::{Field, Visit};
use tracing::{Event, Level, Subscriber, span};
use tracing_subscriber::Layer;
use tracing_subscriber::layer::Context;
use tracing_subscriber::registry::LookupSpan;

use super::queue::LogQueue;

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
pub enum Format {
    Text,
    Json,
}

pub struct LogLayer {
    format: Format,
    colour: bool,
    queue: LogQueue,
}

impl LogLayer {
    pub fn new(format: Format, queue: LogQueue) -> Self {
        let colour = anstream::AutoStream::choice(&std::io::stderr()) != anstream::ColorChoice::Never;
        Self { format, colour, queue }
    }
}

impl<S: Subscriber + for<'a> LookupSpan<'a>> Layer<S> for LogLayer {
    fn on_new_span(&self, attributes: &span::Attributes<'_>, id: &span::Id, context: Context<'_, S>) {
        let mut fields = Fields::default();
        attributes.record(&mut fields);
        if let Some(span) = context.span(id) {
            span.extensions_mut().insert(fields);
        }
    }

    fn on_record(&self, id: &span::Id, values: &span::Record<'_>, context: Context<'_, S>) {
        if let Some(span) = context.span(id)
            && let Some(fields) = span.extensions_mut().get_mut::<Fields>()
        {
            values.record(fields);
        }
    }

    fn on_event(&self, event: &Event<'_>, context: Context<'_, S>) {
        let mut fields = Fields::default();
        event.record(&mut fields);
        for span in context.event_scope(event).into_iter().flatten() {
            if let Some(outer) = span.extensions().get::<Fields>() {
                fields.inherit(outer);
            }
        }
        let metadata = event.metadata();
        // OpenTelemetry may log while it holds the lock that guards a span's ids.
        if let Some(span) = context.event_span(event).filter(|_| !metadata.target().contains("opentelemetry"))
        {
            fields.add_trace_ids(&span.id());
        }
        let line = Line {
            time: Timestamp::now(),
            level: *metadata.level(),
            target: metadata.target(),
            message: fields.take_message(),
            fields,
        };
        let text = match self.format {
            Format::Text => line.text(self.colour),
            Format::Json => line.json(),
        };
        self.queue.push(text + "\n");
    }
}

/// Named values in the order they were recorded.
#[derive(Default)]
struct Fields(Vec<(&'static str, Value)>);

impl Fields {
    fn set(&mut self, name: &'static str, value: impl Into<Value>) {
        // `otel.*` fields are instructions to the trace exporter.
        if !name.starts_with("otel.") {
            self.0.retain(|(known, _)| *known != name);
            self.0.push((name, value.into()));
        }
    }

    /// Adds an enclosing span's fields; the innermost value of a name wins.
    fn inherit(&mut self, outer: &Self) {
        for (name, value) in &outer.0 {
            if self.0.iter().all(|(known, _)| known != name) {
                self.0.push((name, value.clone()));
            }
        }
    }

    fn add_trace_ids(&mut self, span: &span::Id) {
        let context =
            tracing::dispatcher::get_default(|it| tracing_opentelemetry::get_otel_context(span, it));
        let ids = context.map(|context| context.span().span_context().clone());
        // The id of a trace that was not sampled would lead nowhere.
        if let Some(ids) = ids.filter(|ids| ids.is_sampled()) {
            self.set("trace_id", ids.trace_id().to_string());
            self.set("span_id", ids.span_id().to_string());
        }
    }

    fn take_message(&mut self) -> String {
        let messages = self.0.extract_if(.., |(name, _)| *name == "message");
        messages.filter_map(|(_, value)| value.as_str().map(str::to_owned)).collect()
    }
}

impl Visit for Fields {
    fn record_bool(&mut self, field: &Field, value: bool) {
        self.set(field.name(), value);
    }

    fn record_i64(&mut self, field: &Field, value: i64) {
        self.set(field.name(), value);
    }

    fn record_u64(&mut self, field: &Field, value: u64) {
        self.set(field.name(), value);
    }

    fn record_f64(&mut self, field: &Field, value: f64) {
        self.set(field.name(), value);
    }

    fn record_str(&mut self, field: &Field, value: &str) {
        self.set(field.name(), value);
    }

    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        self.set(field.name(), format!("{value:?}"));
    }
}

struct Line<'a> {
    time: Timestamp,
    level: Level,
    target: &'a str,
    message: String,
    fields: Fields,
}

impl Line<'_> {
    /// Control characters are escaped, so that no object's text can forge a line or drive the terminal.
    fn text(&self, colour: bool) -> String {
        let paint = |style| if colour { style } else { Style::new() };
        let dim = paint(Style::new().dimmed());
        let loud = paint(match self.level {
            Level::ERROR => AnsiColor::Red.on_default(),
            Level::WARN => AnsiColor::Yellow.on_default(),
            Level::INFO => AnsiColor::Green.on_default(),
            _ => AnsiColor::Blue.on_default(),
        });
        let message = match self.message.contains(char::is_control) {
            true => format!("{:?}", self.message),
            false => self.message.clone(),
        };
        let mut line = format!("{dim}{:.3}{dim:#} {loud}{:>5}{loud:#} {message}", self.time, self.level);
        for (name, value) in &self.fields.0 {
            let is_bare = |c: char| c.is_ascii_graphic() && !matches!(c, '"' | '=' | '\\');
            let value = match value {
                Value::String(text) if !text.is_empty() && text.chars().all(is_bare) => text.clone(),
                Value::String(text) => format!("{text:?}"),
                other => other.to_string(),
            };
            line += &format!(" {dim}{name}={dim:#}{value}");
        }
        line
    }

    fn json(&self) -> String {
        let head = [
            ("timestamp", Value::from(format!("{:.3}", self.time))),
            ("level", self.level.as_str().into()),
            ("message", self.message.as_str().into()),
            ("target", self.target.into()),
        ];
        // A field named like one of those is kept under another key: parsers disagree on duplicates.
        let fields = self.fields.0.iter().map(|(name, value)| {
            let suffix = if head.iter().any(|(taken, _)| taken == name) { "_" } else { "" };
            (format!("{name}{suffix}"), value)
        });
        let entries = head.iter().map(|(name, value)| (name.to_string(), value)).chain(fields);
        let mut bytes = Vec::new();
        // Writing JSON values to memory cannot fail.
        let _ = serde_json::Serializer::new(&mut bytes).collect_map(entries);
        String::from_utf8_lossy(&bytes).into_owned()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn line(message: &str, fields: Vec<(&'static str, Value)>) -> Line<'static> {
        let (time, level) = (Timestamp::UNIX_EPOCH, Level::WARN);
        Line { time, level, target: "dogwatch", message: message.into(), fields: Fields(fields) }
    }

    #[test]
    fn text_quotes_only_what_needs_it() {
        let line = line("lost", vec![("shard", 7.into()), ("to", "b".into()), ("cause", "403 No".into())]);
        assert_eq!(line.text(false), r#"1970-01-01T00:00:00.000Z  WARN lost shard=7 to=b cause="403 No""#);
    }

    #[test]
    fn outside_text_cannot_forge_a_line() {
        let line = line("one\nERROR two", vec![("name", "\x1b[2J\r\n".into())]);
        assert!(!line.text(false).contains(char::is_control));
        assert!(!line.json().contains(char::is_control));
    }

    #[test]
    fn json_is_flat_and_has_no_duplicate_key() {
        assert_eq!(
            line("lost", vec![("shard", 7.into()), ("target", "b".into())]).json(),
            r#"{"timestamp":"1970-01-01T00:00:00.000Z","level":"WARN","message":"lost","target":"dogwatch","shard":7,"target_":"b"}"#
        );
    }
}
