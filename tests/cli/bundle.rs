//! `bundle` without a node. The end-to-end suite has one, and so checks logs and metrics too.

use std::collections::BTreeMap;
use std::io::Read;
use std::path::Path;

use serde_json::{Value, json};

use crate::common::{LEASE_NAMESPACE, Replica};
use crate::support::{plane_with_notebooks, shares, tool};

fn unpack(archive: &Path) -> BTreeMap<String, String> {
    let mut archive = tar::Archive::new(flate2::read::GzDecoder::new(std::fs::File::open(archive).unwrap()));
    let files = archive.entries().unwrap().map(Result::unwrap).map(|mut file| {
        let mut text = String::new();
        file.read_to_string(&mut text).unwrap();
        (file.path().unwrap().strip_prefix("dogwatch-bundle").unwrap().display().to_string(), text)
    });
    files.collect()
}

#[tokio::test]
async fn a_bundle_has_what_could_be_read_names_the_rest_and_replaces_no_file() {
    let plane = plane_with_notebooks().await;
    let _replica = Replica::start(&plane, "a").await;
    shares(&plane, &[("a", 12)]).await;
    let env = json!([
        {"name": "OTEL_EXPORTER_OTLP_HEADERS", "value": "authorization=planted"},
        {"name": "DOGWATCH_PROBE_VIA", "value": "http://user:planted@[broken"},
    ]);
    let container = json!({"name": "dogwatch", "image": "dogwatch:1", "args": ["run"], "env": env});
    let metadata = json!({"namespace": LEASE_NAMESPACE, "name": "a", "annotations": {"note": "planted"}});
    let pod =
        json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": {"containers": [container]}});
    plane.apply_object(&pod).await.unwrap();

    let path = plane.dir().join("report.tar.gz");
    let arguments = format!("bundle --file {}", path.display());
    tool(&plane, &arguments).await.exits(1).says(&["Wrote"]).says(&["replicas/a/metrics.txt"]);
    let files = unpack(&path);
    let read = |name: &str| serde_json::from_str::<Value>(&files[name]).unwrap();
    assert_eq!(read("status.json")["members"][0]["identity"], "a");
    assert_eq!(read("leases.json")["items"].as_array().unwrap().len(), 2);
    assert_eq!(read("versions.json")["replicas"]["a"], env!("CARGO_PKG_VERSION"));
    assert_eq!(read("doctor.json")["findings"][0]["topic"], "cluster");
    assert_eq!(read("replicas/a/pod.json")["image"], "dogwatch:1");
    assert!(files["missing.txt"].contains("replicas/a/shards.json"));
    for (name, text) in &files {
        assert!(!text.contains("planted"), "{name}: {text}");
    }

    tool(&plane, &arguments).await.exits(1).says(&["cannot create", "exists"]);
    assert_eq!(unpack(&path), files);
}
