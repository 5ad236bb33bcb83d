//! Guarded processes and reserved ports.

use std::fs;
use std::net::TcpListener;
use std::os::unix::process::ExitStatusExt;
use std::process::Command;
use std::time::Duration;

use dogwatch::testbed::{Port, Process};
use tokio::net::TcpSocket;

use crate::common::{TIMEOUT, equal, eventually};

pub fn shell(script: &str) -> Command {
    let mut command = Command::new("sh");
    command.args(["-c", script]);
    command
}

/// The state letter and the parent of a process.
pub fn stat(pid: u32) -> Option<(char, u32)> {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    let mut fields = stat.rsplit_once(") ")?.1.split(' ');
    Some((fields.next()?.parse().ok()?, fields.next()?.parse().ok()?))
}

/// A zombie is dead: in a container there may be no one to reap it.
pub fn is_alive(pid: u32) -> bool {
    stat(pid).is_some_and(|(state, _)| state != 'Z')
}

#[tokio::test]
async fn signals_reach_the_process_and_its_output_is_kept() {
    let dir = tempfile::tempdir().unwrap();
    let script = "trap 'echo bye >&2; exit 3' TERM; sleep 600 & echo $!; wait";
    let process = Process::spawn(shell(script), dir.path().join("log")).unwrap();
    let grandchild: u32 = eventually("the script starts", async || process.log().trim().parse()).await;

    process.pause();
    eventually("it is paused", async || equal(stat(process.pid()).unwrap().0, 'T')).await;
    process.terminate();
    let error = process.wait(Duration::from_millis(200)).await.unwrap_err().to_string();
    assert!(error.contains("still running") && error.ends_with(&grandchild.to_string()), "{error}");
    process.resume();
    assert_eq!(process.wait(TIMEOUT).await.unwrap().code(), Some(3));
    assert_eq!(process.log(), format!("{grandchild}\nbye\n"));

    assert!(is_alive(grandchild));
    drop(process);
    eventually("its child is killed with it", async || !is_alive(grandchild)).await;

    let process = Process::spawn(shell("exec sleep 600"), dir.path().join("log")).unwrap();
    process.kill();
    assert_eq!(process.exit_status().unwrap().signal(), Some(9));
    let error = Process::spawn(Command::new("/no/such/program"), dir.path().join("log")).unwrap_err();
    assert!(error.to_string().starts_with("cannot start /no/such/program: "), "{error}");
}

#[tokio::test]
async fn a_port_stays_reserved_while_its_server_comes_and_goes() {
    let port = Port::reserve().unwrap();
    for _ in 0..2 {
        let error = TcpSocket::new_v4().unwrap().bind(port.addr()).unwrap_err();
        assert_eq!(error.kind(), std::io::ErrorKind::AddrInUse);
        TcpListener::bind(port.addr()).unwrap();
    }
}
