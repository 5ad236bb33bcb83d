//! The README's first command. Its processes are found through /proc.

#![cfg(target_os = "linux")]

use std::fs;
use std::path::Path;
use std::time::Duration;

use dogwatch::testbed::Process;
use rustix::process::{Pid, Signal, kill_process};

use crate::common::{TIMEOUT, dogwatch, equal, eventually, within};
use crate::support::{command, finish, has_line};

/// A first run also installs the control plane.
const FIRST_RUN: Duration = Duration::from_secs(600);

struct Demo {
    process: Process,
    /// The demo's `TMPDIR`: every file it makes is here, and every process it starts names it.
    scratch: tempfile::TempDir,
    _log: tempfile::NamedTempFile,
}

impl Demo {
    fn start(flags: &[&str]) -> Self {
        let (scratch, log) = (tempfile::tempdir().unwrap(), tempfile::NamedTempFile::new().unwrap());
        let mut command = dogwatch();
        command.arg("demo").args(flags).env("TMPDIR", scratch.path());
        command.envs(std::env::var_os("KUBEBUILDER_ASSETS").map(|path| ("KUBEBUILDER_ASSETS", path)));
        // Settings meant for a real cluster must not reach the demo's replicas.
        command.env("DOGWATCH_NAMESPACE", "production");
        Self { process: Process::spawn(command, log.path()).unwrap(), scratch, _log: log }
    }

    async fn wait_for(&self, text: &str) {
        within(FIRST_RUN, text, async || {
            let (ended, log) = (self.process.exit_status(), self.process.log());
            assert!(log.contains(text) || ended.is_none(), "the demo ended early:\n{log}");
            log.contains(text).then_some(()).ok_or(log)
        })
        .await;
    }

    /// The ids and command lines of what the demo has started.
    fn children(&self) -> Vec<(Pid, String)> {
        let child = |entry: fs::DirEntry| {
            let pid = Pid::from_raw(entry.file_name().to_str()?.parse().ok()?)?;
            let line = fs::read_to_string(entry.path().join("cmdline")).ok()?.replace('\0', " ");
            let variables = fs::read_to_string(entry.path().join("environ")).ok()?;
            let scratch = self.scratch.path().to_str()?;
            (line.contains(scratch) || variables.contains(&format!("KUBECONFIG={scratch}")))
                .then_some((pid, line))
        };
        fs::read_dir("/proc").unwrap().flatten().filter_map(child).collect()
    }

    async fn ends_tidily(&self, code: i32) {
        let status = self.process.wait(TIMEOUT).await.unwrap();
        assert_eq!(status.code(), Some(code), "{}", self.process.log());
        eventually("no process is left", async || equal(self.children(), [])).await;
        assert_eq!(fs::read_dir(&self.scratch).unwrap().count(), 0, "files are left");
    }
}

#[tokio::test]
async fn the_demo_shows_four_acts_and_stays_up_until_ctrl_c() {
    let demo = Demo::start(&["--keep"]);
    demo.wait_for("Ctrl-C").await;
    let output = demo.process.log();
    let (forbidden, frozen) = output.split_once("2. bravo's watches freeze").unwrap();
    for name in ["alpha", "bravo", "charlie"] {
        assert!(has_line(forbidden, &[name, "serving"]), "{output}");
    }
    for (act, victim) in [(forbidden, "alpha"), (frozen, "bravo")] {
        assert!(has_line(act, &[" s ", victim, "reports"]), "{output}");
        assert!(has_line(act, &[" s ", "charlie takes shard"]), "{output}");
        assert!(has_line(act, &[" s ", "have their StatefulSets"]), "{output}");
    }
    assert!(has_line(frozen, &["charlie", "24"]) && frozen.contains("Takeovers took"), "{output}");
    let (_, killed) = frozen.split_once("3. alpha is killed").unwrap();
    let (killed, hanging) = killed.split_once("4. A policy webhook hangs").unwrap();
    assert!(
        has_line(killed, &[" s ", "takes shard"]) && has_line(killed, &["have their StatefulSets"]),
        "{output}"
    );
    for line in
        ["the API server is slow", "all 24 new Notebooks have their StatefulSets", "no shard has moved"]
    {
        assert!(has_line(hanging, &[" s ", line]), "{output}");
    }

    let kubeconfig = output.lines().find_map(|line| line.trim().strip_prefix("export KUBECONFIG=")).unwrap();
    let explained = finish(command(Path::new(kubeconfig), "explain team-01")).await;
    explained.says(&["Served by"]).says(&["Notebook/notebook"]);
    assert!(demo.children().len() >= 5, "{:?}", demo.children());
    demo.process.interrupt();
    demo.ends_tidily(0).await;
}

#[tokio::test]
async fn ctrl_c_in_the_middle_of_the_demo_leaves_nothing_behind() {
    let demo = Demo::start(&[]);
    demo.wait_for("Starting 3 replicas").await;
    eventually("a replica runs", async || {
        demo.children().iter().any(|(_, line)| line.contains("--identity"))
    })
    .await;
    demo.process.interrupt();
    demo.ends_tidily(1).await;
    assert!(demo.process.log().ends_with("error: interrupted\n"), "{}", demo.process.log());
}

#[tokio::test]
#[ignore = "slow"]
async fn full_the_demo_fails_when_a_takeover_outlasts_the_lease_period() {
    let demo = Demo::start(&[]);
    demo.wait_for("2. bravo").await;
    for (pid, _) in demo.children().iter().filter(|(_, line)| line.contains("--identity")) {
        kill_process(*pid, Signal::STOP).unwrap();
    }
    demo.ends_tidily(1).await;
    assert!(has_line(&demo.process.log(), &["error:", "bravo took over 15s"]), "{}", demo.process.log());
}
