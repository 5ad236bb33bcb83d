//! However a test ends, it leaves no process and no file.

use std::path::Path;
use std::process::Command;
use std::{env, fs};

use dogwatch::testbed::Process;
use tokio::signal::unix::{SignalKind, signal};

use crate::common::{TIMEOUT, equal, eventually, start_plane};
use crate::process::{is_alive, shell, stat};

/// Set in the copy of this test that plays the victim.
const ENDING: &str = "TESTBED_VICTIM_ENDING";

#[tokio::test]
async fn nothing_is_left_behind() {
    if let Ok(ending) = env::var(ENDING) {
        return victim(&ending).await;
    }
    for ending in ["drop", "panic", "ctrl-c", "sigkill"] {
        let home = tempfile::tempdir().unwrap();
        let tmp = home.path().join("a \"tmp\" dir; $HOME");
        fs::create_dir(&tmp).unwrap();
        let mut command = Command::new(env::current_exe().unwrap());
        command.args(["--exact", "cleanup::nothing_is_left_behind", "--nocapture"]);
        command.env(ENDING, ending).env("TMPDIR", &tmp);
        let victim = Process::spawn(command, home.path().join("log")).unwrap();
        eventually("the victim is set up", async || {
            assert_eq!(victim.exit_status(), None, "{}", victim.log());
            victim.log().contains("set up")
        })
        .await;

        let processes = descendants(victim.pid());
        let programs: Vec<_> =
            processes.iter().filter_map(|pid| fs::read_to_string(format!("/proc/{pid}/comm")).ok()).collect();
        assert!(programs.iter().any(|name| name == "kube-apiserver\n"), "{programs:?}");
        assert_eq!(files(&tmp).len(), 2, "a directory each for the control plane and the proxy");

        match ending {
            "sigkill" => victim.kill(),
            "ctrl-c" => victim.interrupt(),
            _ => victim.terminate(),
        }
        eventually(&format!("no process is left after {ending}"), async || {
            equal(processes.iter().copied().filter(|&pid| is_alive(pid)).collect::<Vec<_>>(), [0; 0])
        })
        .await;
        assert_eq!(files(&tmp), [""; 0], "after {ending}");
        match ending {
            "drop" => assert_eq!(victim.exit_status(), None, "the destructors did it, not the guardians"),
            _ => assert!(!victim.wait(TIMEOUT).await.unwrap().success()),
        }
    }
}

async fn victim(ending: &str) {
    let plane = start_plane().await;
    let proxy = plane.user("victim").await.unwrap().proxy().unwrap();
    // The hardest case: paused, deaf to SIGHUP and SIGTERM, and with a child of its own.
    let script = "trap '' HUP TERM; sleep 600 & echo forked; wait";
    let stubborn = Process::spawn(shell(script), plane.dir().join("stubborn.log")).unwrap();
    eventually("it has forked", async || stubborn.log().contains("forked")).await;
    stubborn.pause();

    // SIGINT needs a handler, because a shell's background job inherits it as ignored.
    let [mut cue, mut ctrl_c] =
        [SignalKind::terminate(), SignalKind::interrupt()].map(|kind| signal(kind).unwrap());
    println!("set up");
    tokio::select! {
        _ = ctrl_c.recv() => std::process::exit(130),
        _ = cue.recv() => assert_ne!(ending, "panic"),
    }
    drop((stubborn, proxy, plane));
    std::future::pending().await
}

fn files(dir: &Path) -> Vec<String> {
    fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().file_name().display().to_string()).collect()
}

fn descendants(parent: u32) -> Vec<u32> {
    let pids = files(Path::new("/proc")).into_iter().filter_map(|name| name.parse().ok());
    let children = pids.filter(|&pid| stat(pid).is_some_and(|(_, ppid)| ppid == parent));
    children.flat_map(|child| descendants(child).into_iter().chain([child])).collect()
}
