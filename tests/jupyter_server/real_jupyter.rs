//! A real `jupyter-server`, started from the files and the token that dogwatch generated.

use std::fs;
use std::process::Command;

use dogwatch::testbed::{Port, Process};
use serde_json::{Value, json};

use crate::common::*;
use crate::world::*;

const AWKWARD: &str = "it's \"a\" \\n {b} $(c) %s\n# é😀";
const TOKEN: &str = r#"to"k\en '$(x)&y=%20"#;

#[tokio::test]
#[ignore = "needs jupyter-server"]
async fn jupyter_starts_from_awkward_values_takes_the_token_and_is_hibernated_when_idle() {
    let (world, port) = (World::start().await, Port::reserve().unwrap());
    let (home, base) = (world.plane.dir().join("home"), format!("http://{}", port.addr()));
    let root = home.join(AWKWARD);
    fs::create_dir_all(&root).unwrap();
    fs::write(root.join(".hidden"), "found").unwrap();
    let flags =
        [&format!("--probe-via={base}"), "--jupyter-idle-check-period=1s", "--jupyter-cpu-threshold=off"];
    let _replica = world.replica("a").args(flags).start().await;
    let spec = json!({
        "jupyterServer": {"rootDir": root, "defaultUrl": "/tree/\"a\"\\b"},
        "routing": {"path": "users/j.doe@lab/"},
        "auth": {"token": TOKEN},
    });
    world.create_server("lab", json!({"spec": spec})).await;
    for (file, content) in world.until_exists("configmaps", "lab").await["data"].as_object().unwrap() {
        fs::write(home.join(file), text(content)).unwrap();
    }

    // Only what cannot be the same outside a pod is overridden.
    let mut command = Command::new("jupyter-server");
    command
        .args([
            "--allow-root",
            "--ip=127.0.0.1",
            &format!("--port={}", port.number()),
            "--ServerApp.port_retries=0",
        ])
        .arg(format!("--ServerApp.cookie_secret_file={}", home.join("cookie").display()))
        .envs([("HOME", &home), ("JUPYTER_CONFIG_PATH", &home)])
        .env("SERVER_APP_TOKEN", world.token("lab").await);
    let jupyter = Process::spawn(command, home.join("log")).unwrap();
    let url = |path: &str| format!("{base}/users/j.doe@lab{path}");
    eventually("Jupyter refuses a request without the token", async || {
        assert_eq!(jupyter.exit_status(), None, "{}", jupyter.log());
        equal(http_get(&url("/api/status")).await.ok().map(|(code, _)| code), Some(403))
    })
    .await;

    // As the kubelet would probe it.
    let set = world.until_exists(SETS, "lab").await;
    let probe = set.pointer(&format!("{POD_SPEC}/containers/0/readinessProbe/httpGet")).unwrap();
    let client =
        reqwest::Client::builder().tls_certs_only([]).no_proxy().redirect(reqwest::redirect::Policy::none());
    let client = client.timeout(TIMEOUT).build().unwrap();
    let probed = client.get(format!("{base}{}", text(&probe["path"]))).send().await.unwrap();
    assert_eq!((probed.status().as_u16(), &probe["httpHeaders"]), (200, &Value::Null));

    let get =
        async |url| client.get(url).header("Authorization", format!("token {TOKEN}")).send().await.unwrap();
    let status = get(url("/api/status")).await;
    assert_eq!(status.status(), 200);
    assert_eq!(status.headers()["access-control-allow-origin"], "http://example.com");
    let file: Value =
        serde_json::from_str(&get(url("/api/contents/.hidden")).await.text().await.unwrap()).unwrap();
    assert_eq!(file["content"], "found");
    let redirect = get(url("/")).await;
    assert_eq!(
        redirect.headers()["location"].to_str().unwrap().trim_end_matches('?'),
        "/users/j.doe@lab/tree/\"a\"\\b"
    );

    // Probes come every second, so this passes only if they count as no activity.
    world.run_pod("lab", pod_status(true, &now())).await;
    world.patch(SERVERS, "lab", json!({"spec": {"culling": {"idleSecondsThreshold": 3}}})).await;
    world.until_state("lab", "hibernated").await;
}
