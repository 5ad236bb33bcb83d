//! `dogwatch inject`, on manifests as people write them.

use std::{io::Write, process::Command};

use serde_json::{Value, json};

use crate::{
    common::{dogwatch, start_plane},
    support::{Ran, finish},
};

const OTHER: &str = "# Hands off.\nkind: ConfigMap\napiVersion: v1\nmetadata: {name: notes}   # this too\nbinaryData: {a: !!binary /w==}\ndata:\n  text: |\n    kind: Deployment\n    ---\n";

const DEPLOYMENT: &str = r#"---
# Source: operator.yaml
apiVersion: apps/v1
kind: Deployment
metadata: {name: widgets.example, labels: &labels {app: widgets}}
spec:
  selector: {matchLabels: *labels}
  template:
    metadata: {labels: *labels}
    spec:
      serviceAccountName: operator
      securityContext: {runAsNonRoot: yes, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: operator
          image: widgets:1
          imagePullPolicy: Always
          imagePullPolicy: Never
          command: [kopf, run]
          args: ["-A", "--", "yes", "n", "0644", "1e3", "1_000", "0x1F", "12:30", "2026-01-01", "~", "", " a\n\tb: \e[0m ", "=", "<<"]
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          resources: {limits: {cpu: 0.5, memory: 1Gi}}
          livenessProbe: {httpGet: {port: 8080}}
          startupProbe: {httpGet: {port: 8080}}
      volumes:
        - {name: keys, secret: {secretName: keys, defaultMode: 0440}}
"#;

async fn pipe(mut command: Command, input: impl AsRef<[u8]>) -> Ran {
    let mut file = tempfile::NamedTempFile::new().unwrap();
    file.write_all(input.as_ref()).unwrap();
    command.stdin(file.reopen().unwrap());
    finish(command).await
}

async fn inject(input: impl AsRef<[u8]>, arguments: &[&str]) -> Ran {
    let mut command = dogwatch();
    command.arg("inject").args(arguments);
    pipe(command, input).await
}

fn documents(text: &str) -> Vec<Value> {
    serde_saphyr::from_multiple(&text.replace("!!binary", "")).unwrap()
}

fn container(ran: Ran) -> Value {
    let documents = documents(&ran.exits(0).stdout.replace("imagePullPolicy: Always", ""));
    let objects = documents
        .iter()
        .flat_map(|it| it["items"].as_array().map_or(std::slice::from_ref(it), Vec::as_slice));
    objects
        .filter(|it| it["kind"] == "Deployment")
        .map(|it| it["spec"]["template"]["spec"]["containers"][0].clone())
        .next_back()
        .unwrap()
}

#[tokio::test]
async fn other_documents_stay_as_they_are_and_a_second_pass_changes_nothing() {
    let input = format!("{OTHER}{DEPLOYMENT}--- # the end\n{OTHER}");
    let once =
        inject(&input, &["--image=mirror/dogwatch:1", "--", "--lease-duration", "30s"]).await.exits(0).stdout;
    assert!(once.starts_with(&format!("{OTHER}---\n# Source: operator.yaml\n")), "{once}");
    assert!(once.contains(&format!("\n--- # the end\n{OTHER}---\n")), "{once}");
    assert_eq!(inject(&once, &[]).await.exits(0).stdout, once);
    assert_eq!(
        inject(&once, &["--image=mirror/dogwatch:1", "--", "--lease-duration", "30s"]).await.exits(0).stdout,
        once
    );

    let documents = documents(&once);
    let kinds: Vec<_> = documents.iter().map(|it| it["kind"].as_str().unwrap()).collect();
    assert_eq!(kinds, ["ConfigMap", "Deployment", "ConfigMap", "Role", "RoleBinding"]);
    let (spec, binding) = (&documents[1]["spec"], &documents[4]);
    assert_eq!(
        (&spec["replicas"], &binding["subjects"]),
        (&json!(3), &json!([{"kind": "ServiceAccount", "name": "operator"}]))
    );
    let operator = &spec["template"]["spec"]["containers"][0];
    let command = [
        "/var/run/dogwatch/bin/dogwatch",
        "wrap",
        "--ring=widgets-example-5c3e44ef",
        "--state-dir=/var/run/dogwatch/state",
        "--service-account-dir=/var/run/dogwatch/account",
        "--lease-duration",
        "30s",
        "--",
        "kopf",
        "run",
    ];
    assert_eq!(operator["command"], json!(command));
    assert_eq!(
        (&operator["livenessProbe"]["httpGet"]["path"], &operator["startupProbe"]),
        (&json!("/livez"), &Value::Null)
    );

    // Other flags replace those from before, and the ring keeps its name.
    let again =
        container(inject(&once, &["--", "--shards=4"]).await.says(&["warning", "had --lease-duration"]));
    assert_eq!(again["command"], json!([&command[..5], &["--shards=4"], &command[7..]].concat()));
}

#[tokio::test]
async fn every_spelling_of_the_input_gives_the_same_container() {
    let expected = container(inject(DEPLOYMENT, &[]).await);
    let object = &documents(&DEPLOYMENT.replace("imagePullPolicy: Always", ""))[0];
    let unnamed = DEPLOYMENT.replace("command: [kopf, run]", "");
    let web = DEPLOYMENT.replace("widgets.example", "web");
    for (input, arguments) in [
        (format!("\u{feff}{}", DEPLOYMENT.replace('\n', "\r\n").trim_end()), &[][..]),
        (format!("---\n---\n{DEPLOYMENT}...\n"), &["-"]),
        (serde_json::to_string_pretty(object).unwrap().replace("  ", "\t"), &[]),
        (json!({"apiVersion": "v1", "kind": "List", "items": [{"kind": "Secret"}, object]}).to_string(), &[]),
        (format!("{web}{DEPLOYMENT}"), &["--deployment", "widgets.example"]),
        (unnamed.clone(), &["--command", "kopf run"]),
        (unnamed, &["--command", r#"["kopf","run"]"#]),
    ] {
        assert_eq!(container(inject(&input, arguments).await), expected, "{input}");
    }
    let with_own = DEPLOYMENT.replace("livenessProbe", "readinessProbe").replace("[kopf, run]", "[/manager]");
    assert_eq!(
        container(inject(&with_own, &["--", "--webhooks"]).await)["readinessProbe"],
        json!({"httpGet": {"port": 8080}})
    );
    assert_eq!(container(inject(&with_own, &[]).await)["readinessProbe"], expected["readinessProbe"]);
}

#[tokio::test]
async fn what_cannot_be_wrapped_is_named_and_nothing_is_printed() {
    let changed = |from, to| DEPLOYMENT.replace(from, to).into_bytes();
    let utf16 = "\u{feff}kind: x".encode_utf16().flat_map(u16::to_le_bytes).collect();
    for (input, arguments, words) in [
        (changed("command: [kopf, run]", ""), &[][..], "container operator has no `command`"),
        (changed("[kopf, run]", "kopf run"), &[], "`command` is not a list"),
        (changed("[kopf, run]", "[/bin/dogwatch, run]"), &[], "it runs dogwatch already"),
        (
            changed("      volumes:", "        - {name: proxy}\n      volumes:"),
            &[],
            "(operator, proxy); name the operator's with --container",
        ),
        (changed("image: widgets:1", "ports: [{containerPort: 8790}]"), &[], "uses port 8790 already"),
        (changed("image: widgets:1", "env: hunter2"), &[], "its `env` is not a list"),
        (changed("widgets:1", "1234e567"), &[], "a value needs quotes"),
        (DEPLOYMENT.into(), &["--", "--webhooks"], "kopf would run its handlers on every replica"),
        (changed("containers:", "container:"), &[], "it has no list of containers"),
        (
            [OTHER.as_bytes(), &changed("kind: Deployment", "kind: Deployment: hunter2")].concat(),
            &[],
            "not valid YAML at line 13",
        ),
        (DEPLOYMENT.repeat(2).into(), &[], "several Deployments"),
        (DEPLOYMENT.into(), &["--deployment=web"], "no Deployment web, only widgets.example"),
        (DEPLOYMENT.into(), &["--", "--lease-duration=5s"], "invalid lease duration"),
        (DEPLOYMENT.into(), &["--", "--webhook"], "would refuse its flags"),
        (DEPLOYMENT.into(), &["no-such.yaml"], "cannot read no-such.yaml"),
        (OTHER.into(), &[], "the input has no Deployment"),
        (utf16, &[], "it is not UTF-8"),
        (vec![b'#'; 33 << 20], &[], "larger than 32 MiB"),
    ] {
        let ran = inject(input, arguments).await.exits(1).says(&[words]);
        assert!(ran.stdout.is_empty() && !ran.stderr.contains("hunter2"), "{ran:?}");
    }
}

#[tokio::test]
#[ignore = "needs kubectl and Helm"]
async fn the_api_server_takes_it_from_helm_with_every_value_as_it_was() {
    let (plane, manifest) = (start_plane().await, DEPLOYMENT.replace("widgets.example", "widgets"));
    let labels = json!({"pod-security.kubernetes.io/warn": "restricted"});
    plane.apply_object(&json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "strict", "labels": labels}})).await.unwrap();
    let as_stored = async |manifest: &str| {
        let mut kubectl = Command::new("kubectl");
        kubectl.args(
            "create -n strict --dry-run=server --validate=false --warnings-as-errors -ojson -f-".split(' '),
        );
        kubectl.arg("--kubeconfig").arg(plane.kubeconfig()).arg("--cache-dir").arg(plane.dir());
        let stored = pipe(kubectl, manifest).await.exits(0).stdout;
        let mut objects =
            serde_json::Deserializer::from_str(&stored).into_iter::<Value>().map(Result::unwrap);
        objects.find(|it| it["kind"] == "Deployment").unwrap()["spec"]["template"]["spec"].take()
    };

    let chart = plane.dir().join("chart");
    std::fs::create_dir_all(chart.join("templates")).unwrap();
    std::fs::write(chart.join("Chart.yaml"), "{apiVersion: v2, name: widgets, version: 1.0.0}").unwrap();
    std::fs::write(chart.join("templates/all.yaml"), manifest.replace("imagePullPolicy: Always", ""))
        .unwrap();
    let path = format!(
        "{}:{}",
        crate::common::program().parent().unwrap().display(),
        std::env::var("PATH").unwrap()
    );
    let mut helm = Command::new("helm");
    helm.env("PATH", path)
        .env("HELM_PLUGINS", concat!(env!("CARGO_MANIFEST_DIR"), "/helm-plugins"))
        .arg("template")
        .arg(&chart);
    helm.args(["--post-renderer=dogwatch-inject", "--post-renderer-args=--image=mirror/dogwatch:1"]);

    let before = as_stored(&manifest).await;
    for wrapped in [finish(helm).await, inject(&manifest, &["--image=mirror/dogwatch:1"]).await] {
        let after = as_stored(&wrapped.exits(0).stdout).await;
        assert_eq!(after["initContainers"][0]["image"], "mirror/dogwatch:1");
        for pointer in [
            "/containers/0/args",
            "/containers/0/resources",
            "/containers/0/imagePullPolicy",
            "/volumes/0",
            "/securityContext",
        ] {
            assert_eq!(after.pointer(pointer).unwrap(), before.pointer(pointer).unwrap());
        }
    }
}
