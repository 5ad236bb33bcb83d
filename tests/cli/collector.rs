//! An OTLP receiver that we did not write: Datadog's test agent.

use std::collections::BTreeMap;
use std::process::Command;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use dogwatch::testbed::{Port, Process};
use serde_json::Value;

use crate::common::{eventually, http_get};

pub struct Collector {
    _process: Process,
    pub http: Port,
    pub grpc: Port,
    _own_protocol: Port,
    _log: tempfile::NamedTempFile,
}

/// Ids are in hexadecimal, as in the logs. The attributes include the resource's.
#[derive(Clone, Debug)]
pub struct Span {
    pub name: String,
    pub trace: String,
    pub id: String,
    pub parent: String,
    attributes: BTreeMap<String, String>,
}

impl Span {
    pub fn get(&self, attribute: &str) -> &str {
        self.attributes.get(attribute).map_or("", String::as_str)
    }

    pub fn replica(&self) -> &str {
        self.get("service.instance.id")
    }
}

impl Collector {
    pub async fn start() -> Self {
        let [http, grpc, own] = [(); 3].map(|()| Port::reserve().unwrap());
        let mut command = Command::new("ddapm-test-agent");
        command.args(["--host", "127.0.0.1", "--log-level", "WARNING"]);
        for (flag, port) in [("--otlp-http-port", &http), ("--otlp-grpc-port", &grpc), ("--port", &own)] {
            command.arg(flag).arg(port.number().to_string());
        }
        let log = tempfile::NamedTempFile::new().unwrap();
        let process = Process::spawn(command, log.path()).unwrap();
        let url = format!("http://{}/test/session/traces", http.addr());
        eventually("the collector listens", async || http_get(&url).await.map_err(|_| process.log())).await;
        Self { _process: process, http, grpc, _own_protocol: own, _log: log }
    }

    pub async fn spans(&self) -> Vec<Span> {
        let (_, body) = http_get(&format!("http://{}/test/session/traces", self.http.addr())).await.unwrap();
        let exports: Value = serde_json::from_str(&body).unwrap();
        let mut spans = Vec::new();
        for batch in items(&exports).flat_map(|export| items(&export["resource_spans"])) {
            for span in items(&batch["scope_spans"]).flat_map(|scope| items(&scope["spans"])) {
                let attributes = items(&batch["resource"]["attributes"]).chain(items(&span["attributes"]));
                spans.push(Span {
                    name: text(&span["name"]),
                    trace: hex(&span["trace_id"]),
                    id: hex(&span["span_id"]),
                    parent: hex(&span["parent_span_id"]),
                    attributes: attributes.map(attribute).collect(),
                });
            }
        }
        spans
    }
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn text(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), str::to_owned)
}

fn hex(id: &Value) -> String {
    let bytes = BASE64_STANDARD.decode(id.as_str().unwrap_or_default()).unwrap();
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

/// The value is an object with one key, which names its type.
fn attribute(pair: &Value) -> (String, String) {
    let value = pair["value"].as_object().and_then(|typed| typed.values().next());
    (text(&pair["key"]), value.map(text).unwrap_or_default())
}
