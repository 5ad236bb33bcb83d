//! A replica with few files and little memory, and clients that would take them all.

use std::time::Duration;

use futures::future::join_all;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::timeout;

use crate::common::{MEMORY_CAP, Replica, eventually};
use crate::support::{plane_with_notebooks, serve};

const WARNING: &str = "limit on open files";

#[tokio::test]
async fn the_admin_port_and_open_files_have_limits() {
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }).unwrap();
    let plane = plane_with_notebooks().await;
    let replica = Replica::builder(&plane, "a").limits(&["--nofile=1024", MEMORY_CAP]).start().await;
    let before = replica.footprint();
    idle_connections(&replica, async || serve(&plane, "team-a", "crowded").await).await;
    huge_heads(&replica).await;
    let after = replica.footprint();
    assert!(after.peak_kib < before.peak_kib + (48 << 10), "{before:?} to {after:?}");
    assert!(replica.logged(WARNING).is_empty());

    let many: Vec<_> = (0..200).map(|number| format!("--namespace=team-{number}")).collect();
    for (identity, hard, warnings) in [("b", "1024", 1), ("c", "4096", 0)] {
        // The warning needs no cluster, and so this replica is given no rights.
        let replica =
            Replica::builder(&plane, identity).args(&many).env("DOGWATCH_KINDS", "notebook").rights([]);
        let replica = replica.limits(&[&format!("--nofile=256:{hard}")]).spawn().await;
        replica.admin_addr().await;
        assert_eq!(replica.logged(WARNING).len(), warnings);
        let limits = std::fs::read_to_string(format!("/proc/{}/limits", replica.process.pid())).unwrap();
        let line = limits.lines().find_map(|line| line.strip_prefix("Max open files")).unwrap();
        assert_eq!(line.split_whitespace().collect::<Vec<_>>(), [hard, hard, "files"]);
    }
}

async fn idle_connections(replica: &Replica, work: impl AsyncFnOnce()) {
    let (address, before) = (replica.admin_addr().await, replica.footprint());
    let mut held = Vec::new();
    for _ in 0..1100 {
        held.push(TcpStream::connect(address).await.unwrap());
    }
    assert!(replica.footprint().files < before.files + 160, "{:?}", replica.footprint());
    for route in ["/livez", "/readyz", "/metrics"] {
        // Sooner than idle connections are closed.
        assert_eq!(timeout(Duration::from_secs(4), replica.get(route)).await.expect(route).0, 200);
    }
    work().await;
    let last = held.last().unwrap();
    eventually("the last of them is closed", async || matches!(last.try_read(&mut [0]), Ok(0))).await;
}

async fn huge_heads(replica: &Replica) {
    let address = replica.admin_addr().await;
    let send = async |size: usize, end: &str| {
        let mut stream = TcpStream::connect(address).await.unwrap();
        let head = format!("GET /livez HTTP/1.1\r\nconnection: close\r\nx: {}{end}", "x".repeat(size));
        // A refusal may reset the connection at any point.
        let _ = stream.write_all(head.as_bytes()).await;
        let mut answer = Vec::new();
        let _ = stream.read_to_end(&mut answer).await;
        String::from_utf8(answer).unwrap()
    };
    assert!(send(16 << 10, "\r\n\r\n").await.starts_with("HTTP/1.1 200"));
    assert!(send(100 << 10, "\r\n\r\n").await.starts_with("HTTP/1.1 431"));
    let unfinished = join_all((0..500).map(|_| send(400_000, "")));
    timeout(crate::common::TIMEOUT, unfinished).await.expect("they are all refused");
    assert_eq!(replica.get("/livez").await.0, 200);
}
