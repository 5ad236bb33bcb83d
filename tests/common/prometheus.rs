//! A real Prometheus that scrapes replicas every second.

use std::net::SocketAddr;
use std::path::Path;
use std::process::Command;

use dogwatch::testbed::{Port, Process};
use serde_json::{Value, json};

use super::{eventually, http_get};

pub const ALERTS: &str = include_str!("../../charts/dogwatch/files/alerts.yaml");

pub struct Prometheus {
    _process: Process,
    port: Port,
}

impl Prometheus {
    /// `rules` is the text of a rule file.
    pub fn start(dir: &Path, targets: &[SocketAddr], rules: &str) -> Self {
        let config = json!({
            "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
            "rule_files": ["rules.yml"],
            "scrape_configs": [{"job_name": "dogwatch", "static_configs": [{"targets": targets}]}],
        });
        std::fs::write(dir.join("prometheus.yml"), config.to_string()).unwrap();
        std::fs::write(dir.join("rules.yml"), rules).unwrap();
        let port = Port::reserve().unwrap();
        let mut command = Command::new("prometheus");
        command.current_dir(dir).args(["--config.file=prometheus.yml", "--storage.tsdb.path=tsdb"]);
        command.arg(format!("--web.listen-address={}", port.addr()));
        Self { _process: Process::spawn(command, dir.join("prometheus.log")).unwrap(), port }
    }

    pub async fn series(&self, query: &str) -> Result<Vec<Value>, String> {
        let encoded = form_urlencoded::Serializer::new(String::new()).append_pair("query", query).finish();
        let reply = http_get(&format!("http://{}/api/v1/query?{encoded}", self.port.addr())).await;
        let body = reply.map_err(|error| error.to_string())?.1;
        let reply: Value = serde_json::from_str(&body).unwrap_or_default();
        reply["data"]["result"].as_array().cloned().ok_or(body)
    }

    /// Waits until the query returns a number, and returns the sum of its series.
    pub async fn answer(&self, query: &str) -> f64 {
        eventually(query, async || {
            let series = self.series(query).await?;
            let values = series.iter().filter_map(|series| series["value"][1].as_str()?.parse::<f64>().ok());
            let sum = values.filter(|value| value.is_finite()).reduce(|sum, value| sum + value);
            sum.ok_or_else(|| format!("{series:?}"))
        })
        .await
    }
}
