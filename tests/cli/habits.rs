//! The tools do as kubectl does.

use std::ffi::OsStr;
use std::process::Command;

use crate::common::{Replica, program};
use crate::support::{command, finish, notebook, plane_with_notebooks, serve, shares, tool};

#[tokio::test]
async fn namespaces_kubeconfigs_and_terminals_are_taken_as_kubectl_takes_them() {
    let plane = plane_with_notebooks().await;
    let _replica = Replica::start(&plane, "a").await;
    shares(&plane, &[("a", 12)]).await;
    // Its name is a namespace's too.
    serve(&plane, "team", "default").await;
    serve(&plane, "default", "lab").await;

    for (arguments, namespace, name) in [
        ("explain default -n team", "team", "default"),
        ("explain default --namespace=team", "team", "default"),
        ("-n team explain notebook/default", "team", "default"),
        ("explain lab", "default", "lab"),
        ("explain default", "default", "lab"),
        ("explain default -n dogwatch-system", "default", "lab"),
        ("explain team/default -n dogwatch-system", "team", "default"),
    ] {
        let report = tool(&plane, &format!("{arguments} -o json")).await.exits(0).json();
        let found = [&report["namespace"], &report["sessions"][0]["name"], &report["shard"]["holder"]];
        assert_eq!(found, [namespace, name, "a"], "{arguments}");
    }

    let (real, absent) = (plane.kubeconfig().display(), plane.dir().join("absent").display().to_string());
    let with_files = async |paths: String| finish(command(paths.as_ref(), "status")).await;
    with_files(format!("{absent}:{real}")).await.exits(0);
    with_files(format!("{real}::{absent}:")).await.exits(0);
    with_files(format!("{absent}:{absent}-too")).await.exits(1).says(&[&absent]);
    std::fs::write(&absent, "clusters: {").unwrap();
    with_files(format!("{absent}:{real}")).await.exits(1).says(&["kubeconfig"]);

    plane.apply_object(&notebook("team", "2nd-try")).await.unwrap();
    for arguments in ["sessions -A", "explain team", "plan", "status", "doctor"] {
        let mut terminal = Command::new("script");
        let line = format!("stty rows 24 columns 72; exec \"$PROGRAM\" {arguments}");
        terminal.args(["--quiet", "--command", &line, "/dev/null"]).env("PROGRAM", program());
        terminal.env("KUBECONFIG", plane.kubeconfig()).env("NO_COLOR", "1").env("SHELL", "/bin/sh");
        let shown = finish(terminal).await.stdout;
        let rows: Vec<_> = shown.lines().filter(|line| line.trim().contains("  ")).collect();
        assert!(rows.len() > 1 && rows.iter().all(|row| row.trim_end().chars().count() <= 72), "{shown}");
    }
    // In a pipe a row stays one line.
    tool(&plane, "sessions -A").await.says(&["Notebook/2nd-try", "The name cannot work", "another name"]);
}

#[tokio::test]
#[ignore = "needs kubectl"]
async fn it_is_a_kubectl_plugin() {
    let plane = plane_with_notebooks().await;
    plane.apply_object(&notebook("default", "lab")).await.unwrap();
    std::os::unix::fs::symlink(program(), plane.dir().join("kubectl-dogwatch")).unwrap();
    let path = [plane.dir().as_os_str(), &std::env::var_os("PATH").unwrap()].join(OsStr::new(":"));
    let kubectl = async |arguments: &str| {
        let mut kubectl = Command::new("kubectl");
        kubectl.args(arguments.split(' ')).env("PATH", &path).env("KUBECONFIG", plane.kubeconfig());
        finish(kubectl).await
    };
    kubectl("dogwatch sessions -A").await.exits(0).says(&["default", "Notebook/lab"]);
    kubectl("dogwatch -n no-such sessions").await.exits(1).says(&["no-such does not exist"]);
    kubectl("dogwatch sessions --help").await.exits(0).says(&["Usage: kubectl dogwatch sessions"]);
}
