//! `dogwatch inject`, on manifests as people write them.

use std::io::Write;
use std::process::Command;

use serde_json::{Value, json};

use crate::common::{dogwatch, start_plane};
use crate::support::{Ran, finish};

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

/// Points at the pods of [`DEPLOYMENT`].
const WEBHOOK: &str = "---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata: {name: checks}
webhooks: [{name: a.example.com, clientConfig: {service: {namespace: ops, name: hooks}}}]
---
apiVersion: v1
kind: Service
metadata: {name: hooks}
spec: {selector: {app: widgets}, ports: [{port: 443, targetPort: 9443}]}
";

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

/// The output of `inject`, once it has passed through unchanged both with and without the arguments.
async fn stable(input: &str, arguments: &[&str]) -> Ran {
    let once = inject(input, arguments).await.exits(0);
    for arguments in [arguments, &[]] {
        let again = inject(&once.stdout, arguments).await.exits(0);
        assert_eq!(again.stdout, once.stdout);
        assert!(!again.stderr.contains("changed:"), "{}", again.stderr);
    }
    once
}

fn of_kind(ran: &Ran, kind: &str) -> Vec<Value> {
    let all = documents(&ran.stdout).into_iter();
    all.filter(|it| it["kind"] == kind).collect()
}

#[tokio::test]
async fn an_operator_that_never_ran_beside_another_is_not_started_ahead() {
    for (spec, is_cold) in [("replicas: 1", true), ("replicas: 2", false)] {
        let spec = format!("  {spec}\n  strategy: {{rollingUpdate: {{maxSurge: 0}}}}\n  selector:");
        let ran = stable(&DEPLOYMENT.replace("  selector:", &spec), &[]).await;
        assert_eq!(ran.stdout.contains("DOGWATCH_COLD_STANDBYS"), is_cold, "{spec}");
    }
    assert!(!inject(DEPLOYMENT, &[]).await.exits(0).stdout.contains("DOGWATCH_COLD_STANDBYS"));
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
    assert_eq!(kinds, ["ConfigMap", "Deployment", "ConfigMap", "Role", "RoleBinding", "PodDisruptionBudget"]);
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
        (DEPLOYMENT.replace("containers:\n", &format!("containers:\n{}", "# A remark.\n".repeat(40))), &[]),
        (DEPLOYMENT.replace("image: widgets:1", "<<: {image: widgets:1}"), &[]),
        (format!("---\n---\n{DEPLOYMENT}...\n"), &["-"]),
        (serde_json::to_string_pretty(object).unwrap().replace("  ", "\t"), &[]),
        (json!({"apiVersion": "v1", "kind": "List", "items": [{"kind": "Secret"}, object]}).to_string(), &[]),
        (format!("{web}{DEPLOYMENT}"), &["--deployment", "widgets.example"]),
        (unnamed.clone(), &["--command", "kopf run"]),
        (unnamed, &["--command", r#"["kopf","run"]"#]),
    ] {
        assert_eq!(container(inject(&input, arguments).await), expected, "{input}");
    }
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
        (DEPLOYMENT.into(), &["--", "--lease-duration=4s"], "invalid lease duration"),
        (DEPLOYMENT.into(), &["--", "--webhook"], "would refuse its flags"),
        (DEPLOYMENT.into(), &["no-such.yaml"], "cannot read no-such.yaml"),
        (
            [DEPLOYMENT, &DEPLOYMENT.replace("widgets.example", "web")]
                .concat()
                .replace("command: [kopf, run]", "")
                .into(),
            &["--deployment=web,widgets.example", "--command=/manager"],
            "--command would reach both widgets.example and web",
        ),
        (changed("  selector:", "  replicas: '1'\n  selector:"), &[], "`replicas` is not a whole number"),
        (changed("{port: 8080}", "{port: health}"), &[], "livenessProbe: its port must be a number"),
        (changed("1Gi", "1GB"), &[], "memory is not a quantity"),
        (OTHER.into(), &[], "the input has no Deployment"),
        (utf16, &[], "it is not UTF-8"),
        (vec![b'#'; 33 << 20], &[], "larger than 32 MiB"),
    ] {
        let ran = inject(input, arguments).await.exits(1).says(&[words]);
        assert!(ran.stdout.is_empty() && !ran.stderr.contains("hunter2"), "{ran:?}");
    }
}

#[tokio::test]
async fn the_pod_gets_memory_spreading_and_annotations_once_and_each_change_is_told() {
    let evict = "cluster-autoscaler.kubernetes.io/safe-to-evict-local-volumes";
    let input = DEPLOYMENT
        .replace("{labels: *labels}", &format!("{{labels: *labels, annotations: {{{evict}: cache}}}}"))
        .replace("resources: {", "resources: {requests: {memory: 100M}, ");
    let ran = stable(&input, &[]).await.says(&["changed:", "memory limit", "1Gi", "1054Mi"]);
    let ran = ran.says(&["changed:", "livenessProbe"]).says(&["changed:", "startupProbe"]);
    let template = &of_kind(&ran, "Deployment")[0]["spec"]["template"];
    assert_eq!(template["spec"]["containers"][0]["resources"]["requests"]["memory"], "131457280");
    let annotations = &template["metadata"]["annotations"];
    assert_eq!(annotations[evict], "cache,dogwatch-bin,dogwatch-operator-account,dogwatch-state");
    assert_eq!(
        annotations["vault.hashicorp.com/agent-service-account-token-volume-name"],
        "dogwatch-account"
    );
    let spread = &template["spec"]["topologySpreadConstraints"];
    assert_eq!((&spread[0]["whenUnsatisfiable"], &spread[1]), (&json!("ScheduleAnyway"), &Value::Null));

    let by_zone =
        "      topologySpreadConstraints: [{topologyKey: zone, whenUnsatisfiable: ScheduleAnyway}]\n";
    let ran = stable(&format!("{DEPLOYMENT}{by_zone}").replace(", memory: 1Gi", ""), &[]).await;
    assert!(ran.says(&["warning:", "no memory limit"]).stdout.contains("podAntiAffinity"));
}

#[tokio::test]
async fn a_lost_node_is_left_after_30_s_and_the_flag_that_a_drain_needs_is_told() {
    let waits = |ran: &Ran| {
        let pod = &of_kind(ran, "Deployment")[0]["spec"]["template"]["spec"];
        Vec::from_iter(
            pod["tolerations"].as_array().unwrap().iter().map(|it| it["tolerationSeconds"].as_u64()),
        )
    };
    let ran = stable(DEPLOYMENT, &[]).await.says(&["warning:", "kubectl drain", "--delete-emptydir-data"]);
    assert_eq!(waits(&ran), [Some(30); 2]);

    let own = "        - {name: cache, emptyDir: {}}
      tolerations: [{key: node.kubernetes.io/unreachable, operator: Exists}]\n";
    let ran = stable(&format!("{DEPLOYMENT}{own}"), &[]).await;
    assert_eq!((waits(&ran), ran.stderr.contains("kubectl drain")), (vec![None, Some(30)], false));
}

#[tokio::test]
async fn wrap_is_told_the_grace_period_that_a_pre_stop_hook_leaves() {
    let sleeps = "lifecycle: {preStop: {sleep: {seconds: 5}}}";
    for (period, hook, expected) in
        [("null", "", "30s"), ("10", "", "10s"), ("10", sleeps, "5s"), ("0", sleeps, "0s")]
    {
        let input = format!("{DEPLOYMENT}      terminationGracePeriodSeconds: {period}\n");
        let env = container(stable(&input.replace("image: widgets:1", hook), &[]).await)["env"].take();
        assert_eq!(env[0], json!({"name": "DOGWATCH_GRACE_PERIOD", "value": expected}));
    }
}

fn variable(container: &Value, name: &str) -> String {
    let found = container["env"].as_array().unwrap().iter().find(|it| it["name"] == name);
    found.map(|it| it["value"].as_str().unwrap().to_owned()).unwrap_or_default()
}

#[tokio::test]
async fn its_probes_go_to_wrap_with_ports_and_variables_filled_in() {
    let own = r#"ports: [{name: health, containerPort: 8081}]
          env: [{name: FILE, value: 'a"b'}]
          readinessProbe: {exec: {command: [sh, -c, "test -e $(FILE) $$(FILE) $(date) $1"]}, periodSeconds: 3}"#;
    let input = DEPLOYMENT.replace("image: widgets:1", own).replacen("{port: 8080}", "{port: health}", 1);
    let container = container(stable(&input, &[]).await);
    let probes =
        ["LIVENESS", "READINESS", "STARTUP"].map(|it| variable(&container, &format!("DOGWATCH_{it}_PROBE")));
    assert!(!probes.concat().contains('$'));
    assert_eq!(
        probes.map(|it| it.parse::<Value>().unwrap()),
        [
            json!({"httpGet": {"port": 8081}}),
            json!({"exec": {"command": ["sh", "-c", "test -e a\"b $(FILE) $(date) $1"]}, "periodSeconds": 3}),
            json!({"httpGet": {"port": 8080}}),
        ]
    );
    assert_eq!(container["readinessProbe"]["httpGet"], json!({"path": "/readyz", "port": "dogwatch"}));
}

#[tokio::test]
async fn calls_are_passed_on_and_a_network_policy_is_added_only_beside_one_that_would_forbid_that() {
    let policy = |spec| {
        format!(
            "---\napiVersion: networking.k8s.io/v1\nkind: NetworkPolicy\nmetadata: {{name: own}}\nspec: {spec}\n"
        )
    };
    for (policy, directions) in [
        (String::new(), Value::Null),
        (policy("{podSelector: {matchLabels: {app: other}}}"), Value::Null),
        (policy("{podSelector: {}}"), json!(["Ingress"])),
        (policy("{podSelector: {}, policyTypes: [Egress]}"), json!(["Egress"])),
    ] {
        let ran = stable(&format!("{DEPLOYMENT}{WEBHOOK}{policy}"), &[]).await;
        let added = of_kind(&ran, "NetworkPolicy").into_iter().nth(1).unwrap_or_default();
        assert_eq!(added["spec"]["policyTypes"], directions, "{policy}");
        assert_eq!(added.to_string().contains(r#""ports":[{"port":9443}]"#), !directions.is_null());
        assert_eq!(variable(&container(ran), "DOGWATCH_SERVICE_PORTS"), "9443");
    }
}

#[tokio::test]
async fn wrap_gets_the_api_server_s_name_unless_the_pod_has_a_use_for_port_443() {
    let has_name = |ran: &Ran| {
        let pod = &of_kind(ran, "Deployment")[0]["spec"]["template"]["spec"];
        let mounts = pod["containers"][0]["volumeMounts"].as_array().unwrap();
        let has_mount = mounts.iter().any(|it| it["mountPath"] == "/etc/hosts" && it["subPath"] == "hosts");
        assert_eq!(pod["initContainers"][0]["args"].to_string().contains("--hosts="), has_mount);
        assert!(pod["hostAliases"].is_null() && pod["securityContext"]["sysctls"].is_null() != has_mount);
        has_mount
    };
    let with = |field: &str| DEPLOYMENT.replace("image: widgets:1", field);
    for input in [
        DEPLOYMENT.into(),
        format!("{DEPLOYMENT}{WEBHOOK}"),
        with("env: [{name: URL, value: 'https://vault:443'}]"),
    ] {
        assert!(
            has_name(&stable(&input, &[]).await.says(&["changed:", "kubernetes.default.svc"])),
            "{input}"
        );
    }
    let sidecar = "      initContainers: [{name: dogwatch-install}, {name: tls, args: ['--listen=:443']}]\n";
    for (input, reason) in [
        (format!("{DEPLOYMENT}      hostNetwork: true\n"), "on the node's network"),
        (with("ports: [{containerPort: 443}]"), "uses port 443"),
        (with("env: [{name: PORT, value: '443'}]"), "uses port 443"),
        (format!("{DEPLOYMENT}{sidecar}"), "uses port 443"),
        (format!("{DEPLOYMENT}{}", WEBHOOK.replace(", targetPort: 9443", "")), "uses port 443"),
        (with("volumeMounts: [{name: keys, mountPath: /etc/hosts}]"), "a hosts file of its own"),
    ] {
        assert!(!has_name(&stable(&input, &[]).await.says(&["warning:", reason])), "{input}");
    }
    let two_clusters = with("env: [{name: KUBECONFIG, value: /keys/config}]");
    inject(&two_clusters, &[]).await.says(&["warning:", "it sets KUBECONFIG"]);
    assert!(!inject(&two_clusters, &["--", "--second-cluster"]).await.exits(0).stderr.contains("KUBECONFIG"));
}

#[tokio::test]
async fn a_budget_is_added_unless_one_selects_the_pods() {
    let deployment = DEPLOYMENT.replace("{name: widgets.example,", "{name: widgets, namespace: ops,");
    for (namespace, selector, budgets) in [
        ("ops", "{matchLabels: {app: widgets}}", 1),
        ("null", "{matchExpressions: [{key: app, operator: In, values: [widgets]}]}", 1),
        ("ops", "{}", 1),
        ("ops", "null", 2),
        ("ops", "{matchExpressions: [{key: app, operator: DoesNotExist}]}", 2),
        ("other", "{}", 2),
    ] {
        let own = format!(
            "apiVersion: policy/v1\nkind: PodDisruptionBudget\nmetadata: {{name: own, namespace: {namespace}}}\nspec: {{selector: {selector}}}\n"
        );
        let ran = stable(&(own + &deployment), &[]).await;
        assert_eq!(of_kind(&ran, "PodDisruptionBudget").len(), budgets, "{namespace} {selector}");
    }
}

#[tokio::test]
async fn a_webhook_is_served_by_every_replica_that_elects_and_by_one_if_it_is_sharded() {
    let elected = DEPLOYMENT.replace("[kopf, run]", "[/manager, --leader-elect]");
    let sidecar = "        - {name: proxy, ports: [{containerPort: 9443}]}\n      volumes:";
    let conversion = "---\napiVersion: apiextensions.k8s.io/v1\nkind: CustomResourceDefinition\nmetadata: {name: crd}\nspec: {conversion: {webhook: {clientConfig: {service: {name: hooks}}}}}\n";
    let metrics = WEBHOOK.replace("ops, name: hooks", "ops, name: other");
    for (input, flag, has_flag, replicas, words) in [
        (elected.clone() + WEBHOOK, "--shards=1", true, 3, "ValidatingWebhookConfiguration checks"),
        (elected.clone() + &metrics + conversion, "--shards=1", true, 3, "CustomResourceDefinition crd"),
        (elected.clone() + &metrics, "--shards=1", false, 3, "port 9443 on to the holder"),
        (elected.replace("      volumes:", sidecar) + WEBHOOK, "--shards=1", false, 3, "container proxy"),
        (elected.clone() + WEBHOOK, "--shards=2", false, 1, "sees only some namespaces"),
        (
            elected.replace("-elect", "-elect=false") + WEBHOOK,
            "--shards=1",
            false,
            3,
            "port 9443 on to the holder",
        ),
        (DEPLOYMENT.to_owned() + WEBHOOK, "--shards=1", false, 3, "port 9443 on to the holder"),
    ] {
        let ran = stable(&input, &["--container=operator", "--", flag]).await.says(&[words]);
        let spec = &of_kind(&ran, "Deployment")[0]["spec"];
        let command = spec["template"]["spec"]["containers"][0]["command"].as_array().unwrap();
        let found = (command.contains(&json!("--webhooks")), spec["replicas"].as_u64().unwrap_or(1));
        assert_eq!(found, (has_flag, replicas), "{words}");
    }
}

#[tokio::test]
async fn the_monitor_selects_the_pods_and_the_rules_select_its_job() {
    let input = DEPLOYMENT.replace("{name: widgets.example,", "{name: widgets, namespace: ops,");
    let ran = stable(&input, &["--pod-monitor", "--monitor-label=release=main"]).await;
    let [deployment, monitor, rules] =
        ["Deployment", "PodMonitor", "PrometheusRule"].map(|kind| of_kind(&ran, kind).remove(0));
    assert_eq!(monitor["spec"]["selector"]["matchLabels"], json!({"dogwatch.dev/ring": "widgets"}));
    assert_eq!(deployment["spec"]["template"]["metadata"]["labels"]["dogwatch.dev/ring"], "widgets");
    assert_eq!(
        monitor["spec"]["podMetricsEndpoints"][0]["relabelings"][0]["replacement"],
        "widgets-dogwatch"
    );
    assert_eq!(rules["metadata"]["labels"]["release"], "main");
    let rules = rules["spec"]["groups"][0]["rules"].as_array().unwrap();
    assert_eq!(rules.len(), 12);
    for expr in rules.iter().map(|rule| rule["expr"].as_str().unwrap()) {
        assert_eq!(
            expr.matches('{').count(),
            expr.matches(r#"{job="widgets-dogwatch", namespace="ops""#).count()
        );
    }
}

#[tokio::test]
async fn a_kustomize_function_takes_its_flags_from_the_resource_list_and_adds_to_its_items() {
    let object = &documents(&DEPLOYMENT.replace("imagePullPolicy: Always", ""))[0];
    // `namePrefix: x-` has renamed these two, and has not yet mended the references to them.
    let renamed = |from| format!("annotations: {{internal.config.kubernetes.io/previousNames: {from}}}");
    let hooks =
        documents(&WEBHOOK.replace("{name: hooks}", &format!("{{name: x-hooks, {}}}", renamed("hooks"))));
    let mut object = object.clone();
    object["spec"]["template"]["spec"]["containers"][0]["command"] = json!(["/manager", "--leader-elect"]);
    let input = format!(
        "kind: ResourceList\nfunctionConfig: {{args: [--replicas=2]}}\nitems:\n- {{kind: ConfigMap, data: {{a: yes}}}}\n- {object}\n- {}\n- {}\n- {{kind: ServiceAccount, metadata: {{name: x-operator, {}}}}}\n",
        hooks[0],
        hooks[1],
        renamed("operator")
    );
    let ran = stable(&input, &[]).await.says(&["checks calls the operator"]);
    let [list] = &documents(&ran.stdout)[..] else { panic!("not one document") };
    assert_eq!(list["items"][0]["data"]["a"], "yes");
    assert_eq!(list["items"][1]["spec"]["replicas"], 2);
    assert_eq!(list["items"][6]["subjects"][0]["name"], "x-operator");
}

#[tokio::test]
#[cfg(target_os = "linux")]
async fn no_input_takes_much_memory() {
    let list = |items: String| format!("---\nkind: List\nitems: [{items}]\n");
    for (filler, code) in [
        ("---\nkind: a\n".repeat(2_200_000), 0),
        (list("{a: {a: {a: {a: {a: 1}}}}},".repeat(150_000)), 1),
        (list(format!("{}{{a: [{}]}}{}", "{<<: ".repeat(50), "1,".repeat(100_000), "}".repeat(50))), 1),
        (list(format!("&a {},{}", "a".repeat(8 << 20), "*a,".repeat(90))), 1),
    ] {
        let mut command = Command::new("sh");
        command.args(["-c", r#"ulimit -d 524288 && exec "$0" inject"#]).arg(crate::common::program());
        // The allocator would reserve a gibibyte at once, which counts although it is not used.
        command.env("MIMALLOC_ARENA_RESERVE", "32MiB");
        let ran = pipe(command, filler + DEPLOYMENT).await;
        assert_eq!((ran.code, ran.stderr.contains("too large")), (code, code == 1), "{}", ran.stderr);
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
        assert_eq!(after["containers"][0]["resources"]["limits"]["memory"], "1054Mi");
        assert_eq!(after["topologySpreadConstraints"][0]["matchLabelKeys"], json!(["pod-template-hash"]));
        for pointer in [
            "/containers/0/args",
            "/containers/0/resources/limits/cpu",
            "/containers/0/imagePullPolicy",
            "/volumes/0",
            "/securityContext/runAsNonRoot",
            "/securityContext/seccompProfile",
        ] {
            assert_eq!(after.pointer(pointer).unwrap(), before.pointer(pointer).unwrap());
        }
    }
}

#[tokio::test]
async fn it_says_when_the_first_rollout_must_keep_one_replica() {
    let warns = async |input: &str, flags| inject(input, flags).await.stderr.contains("`--replicas 1` first");
    let recreated = DEPLOYMENT.replacen("\nspec:\n", "\nspec:\n  strategy: {type: Recreate}\n", 1);
    assert!(warns(DEPLOYMENT, &[]).await && !warns(&recreated, &[]).await);
    assert!(
        !warns(DEPLOYMENT, &["--replicas=1"]).await
            && !warns(DEPLOYMENT, &["--", "--election-lease=x"]).await
    );
}
