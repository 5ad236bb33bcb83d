//! How `dogwatch run` starts, or says why it will not.

use std::net::TcpListener;
use std::path::PathBuf;

use dogwatch::testbed::{Port, Process};

use crate::common::{LEASE_NAMESPACE, TIMEOUT, eventually, http_get};
use crate::support::{Ran, command, finish, has_line, plane_with_notebooks, serve};

/// A well-formed kubeconfig for a port of ours on which nothing listens.
struct Nowhere {
    dir: tempfile::TempDir,
    kubeconfig: PathBuf,
    _port: Port,
}

impl Nowhere {
    fn new() -> Self {
        let (dir, port) = (tempfile::tempdir().unwrap(), Port::reserve().unwrap());
        let kubeconfig = dir.path().join("kubeconfig");
        let text = format!(
            "current-context: c\ncontexts: [{{name: c, context: {{cluster: c}}}}]\n\
             clusters: [{{name: c, cluster: {{server: 'http://{}'}}}}]\n",
            port.addr()
        );
        std::fs::write(&kubeconfig, text).unwrap();
        Self { dir, kubeconfig, _port: port }
    }

    async fn run(&self, flags: &str, variables: &[(&str, &str)]) -> Ran {
        let mut command = command(&self.kubeconfig, &format!("run {flags}"));
        command.env("DOGWATCH_ADMIN_ADDR", "127.0.0.1:0").envs(variables.iter().copied());
        finish(command).await
    }
}

#[track_caller]
fn assert_one_message(ran: Ran, words: &[&str]) {
    assert!(ran.stdout.is_empty() && ran.stderr.lines().count() == 1, "{ran:?}");
    ran.exits(1).says(&["error:"]).says(words);
}

#[tokio::test]
async fn a_bad_flag_or_variable_is_refused_by_name() {
    let nowhere = Nowhere::new();
    for (flags, named) in [
        ("--shard 3", "--shard"),
        ("--shards many", "--shards"),
        ("--lease-duration 15", "--lease-duration"),
        ("--namespace Team/A", "Team/A"),
        ("--namespace a --namespace-selector b=c", "--namespace-selector"),
        ("--predecessor-lease only-a-name", "NAMESPACE/NAME"),
        ("--admin-addr 8080", "--admin-addr"),
        ("--log-level loud", "--log-level"),
        ("--kinds pod", "--kinds"),
    ] {
        nowhere.run(flags, &[]).await.exits(2).says(&["error:", named]);
    }
    nowhere.run("", &[("DOGWATCH_SHARDS", "many")]).await.exits(2).says(&["comes from DOGWATCH_SHARDS"]);

    assert_one_message(nowhere.run("--lease-duration 4s", &[]).await, &["lease", "5s"]);
    assert_one_message(nowhere.run("--shards 0", &[]).await, &["shard"]);
    assert_one_message(nowhere.run("--identity a/b", &[]).await, &["identity", "a/b"]);
    assert_one_message(nowhere.run("", &[("CULL_IDLE_TIME", "6h")]).await, &["CULL_IDLE_TIME"]);
}

#[tokio::test]
async fn an_unusable_kubeconfig_is_named_and_never_quoted() {
    let nowhere = Nowhere::new();
    assert_one_message(nowhere.run("--context other", &[]).await, &["kubeconfig", "no context `other`"]);

    let path = nowhere.dir.path().join("broken");
    let variable = [("KUBECONFIG", path.to_str().unwrap())];
    assert_one_message(nowhere.run("", &variable).await, &[variable[0].1, "No such file"]);

    std::fs::write(&path, "users:\n- name: a\n  user: {token: hunter2, oops\n- ]").unwrap();
    let ran = nowhere.run("", &variable).await;
    assert!(!ran.stderr.contains("hunter2"), "{ran:?}");
    assert_one_message(ran, &[variable[0].1, "malformed at line"]);
}

#[tokio::test]
async fn a_busy_admin_port_is_named() {
    let busy = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = busy.local_addr().unwrap().to_string();
    let ran = Nowhere::new().run(&format!("--admin-addr {address}"), &[]).await;
    assert_one_message(ran, &["--admin-addr", &address, "in use"]);
}

#[tokio::test]
async fn the_tools_say_so_when_the_cluster_does_not_answer() {
    let nowhere = Nowhere::new();
    for tool in ["status", "drain a", "doctor", "plan"] {
        assert_one_message(finish(command(&nowhere.kubeconfig, tool)).await, &["refused"]);
    }
}

#[tokio::test]
async fn a_replica_started_before_the_api_server_reports_it_and_then_serves() {
    let plane = plane_with_notebooks().await;
    plane.create_namespaces([LEASE_NAMESPACE]).await.unwrap();
    plane.kill_api_server();

    let admin = Port::reserve().unwrap();
    let flags = format!("run --lease-namespace {LEASE_NAMESPACE} --admin-addr {}", admin.addr());
    let mut run = command(plane.kubeconfig(), &flags);
    // An empty variable is an unset one.
    run.env("DOGWATCH_SHARDS", "").env("DOGWATCH_NAMESPACE", " ").env("DOGWATCH_IDENTITY", "a");
    let replica = Process::spawn(run, plane.dir().join("a.log")).unwrap();
    let logged = async |words: &[&str]| {
        eventually("a log line", async || has_line(&replica.log(), words).then_some(()).ok_or(replica.log()))
            .await;
    };
    logged(&[&format!("INFO admin server listening addr={}", admin.addr())]).await;
    logged(&["WARN", "refused"]).await;
    let probe = async |path| http_get(&format!("http://{}{path}", admin.addr())).await.unwrap().0;
    assert_eq!((probe("/livez").await, probe("/readyz").await == 200), (200, false));

    plane.restart_api_server().await.unwrap();
    serve(&plane, "team-a", "late").await;
    replica.interrupt();
    assert!(replica.wait(TIMEOUT).await.unwrap().success());
    let log = replica.log();
    assert!(!log.contains('\x1b'), "colour in a file:\n{log}");
    assert!(log.lines().filter(|line| line.contains("refused")).count() < 15, "a flood:\n{log}");
}
