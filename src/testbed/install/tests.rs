use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use parking_lot::Mutex;
use sha2::{Digest, Sha512};
use tempfile::{TempDir, tempdir};

use super::*;

const BOTH: [&str; 2] = ["etcd", "kube-apiserver"];

/// Written by another process: a file that this one held open while forking could not be run.
fn script(dir: &Path, name: &str, body: &str) {
    let write = r#"mkdir -p "$1" && printf '#!/bin/sh\n%s\n' "$3" > "$1/$2" && chmod +x "$1/$2""#;
    assert!(
        Command::new("sh").args(["-c", write, "sh"]).arg(dir).args([name, body]).status().unwrap().success()
    );
}

fn only_cache(home: &TempDir) -> Sources {
    Sources { assets: None, path: Vec::new(), cache: Some(home.path().join("cache")), archive: None }
}

/// Serves an archive laid out like envtest's on loopback, and counts its downloads.
async fn serve_archive(programs: &[&str]) -> (envtest::Archive, Arc<AtomicUsize>) {
    let mut tar = tar::Builder::new(flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast()));
    for program in programs {
        let mut header = tar::Header::new_gnu();
        header.set_size(program.len() as u64);
        tar.append_data(&mut header, format!("controller-tools/envtest/{program}"), program.as_bytes())
            .unwrap();
    }
    let bytes = tar.into_inner().unwrap().finish().unwrap();
    let sha512 = crate::objects::names::hex(Sha512::digest(&bytes));

    let downloads = Arc::new(AtomicUsize::new(0));
    let counter = downloads.clone();
    let download = axum::routing::get(move || {
        counter.fetch_add(1, SeqCst);
        std::future::ready(bytes.clone())
    });
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}/envtest.tar.gz", listener.local_addr().unwrap());
    tokio::spawn(axum::serve(listener, axum::Router::new().route("/envtest.tar.gz", download)).into_future());
    (envtest::Archive { url, sha512 }, downloads)
}

#[tokio::test]
async fn assets_come_before_path_and_are_never_passed_over() {
    let home = tempdir().unwrap();
    let [assets, usr, opt] = ["assets", "usr", "opt"].map(|dir| home.path().join(dir));
    script(&usr, "etcd", "");
    script(&opt, "kube-apiserver", "");
    fs::write(usr.join("kube-apiserver"), "not executable").unwrap();
    let mut sources = Sources { path: vec![usr.clone(), opt.clone()], ..only_cache(&home) };
    let found = sources.find_or_install(&drop).await.unwrap();
    assert_eq!(found, Binaries { etcd: usr.join("etcd"), api_server: opt.join("kube-apiserver") });

    sources.assets = Some(assets.clone());
    let error = sources.find_or_install(&drop).await.unwrap_err().to_string();
    assert!(error.starts_with(&format!("KUBEBUILDER_ASSETS is {}", assets.display())), "{error}");
    BOTH.iter().for_each(|program| script(&assets, program, ""));
    assert_eq!(sources.find_or_install(&drop).await.unwrap().etcd, assets.join("etcd"));
}

#[tokio::test]
async fn concurrent_installers_download_the_archive_once() {
    let home = tempdir().unwrap();
    let (archive, downloads) = serve_archive(&["etcd", "kube-apiserver", "stray"]).await;
    let sources = Sources { archive: Some(archive), ..only_cache(&home) };
    let steps = Mutex::new(Vec::new());
    let report = |step| steps.lock().push(step);

    let (first, second) = tokio::join!(sources.find_or_install(&report), sources.find_or_install(&report));
    let first = first.unwrap();
    assert_eq!(first, second.unwrap());
    assert_eq!(first, sources.find_or_install(&report).await.unwrap());
    assert_eq!(downloads.load(SeqCst), 1);
    assert_eq!(fs::read_to_string(&first.api_server).unwrap(), "kube-apiserver");
    assert!(!first.etcd.with_file_name("stray").exists());

    let steps = steps.into_inner();
    assert!(steps.contains(&Progress::WaitingForInstaller), "{steps:?}");
    let finished = |step: &Progress| matches!(step, Progress::Downloading { received, total } if Some(*received) == *total);
    assert!(steps.iter().any(finished), "{steps:?}");
}

#[tokio::test]
async fn a_bad_download_is_named_and_leaves_nothing() {
    let tampered = envtest::Archive { sha512: "00".repeat(64), ..serve_archive(&BOTH).await.0 };
    let mut missing = serve_archive(&BOTH).await.0;
    missing.url.push_str(".moved");
    let incomplete = serve_archive(&["etcd"]).await.0;
    for (archive, cause) in
        [(tampered, "has the SHA-512"), (missing, "404"), (incomplete, "lacks etcd or kube-")]
    {
        let home = tempdir().unwrap();
        let sources = Sources { archive: Some(archive), ..only_cache(&home) };
        let error = sources.find_or_install(&drop).await.unwrap_err().to_string();
        assert!(error.contains(cause) && error.contains("KUBEBUILDER_ASSETS"), "{error}");
        assert!(!home.path().join("cache").join(envtest::DIRECTORY).exists());
    }
}

#[tokio::test]
async fn an_interrupted_installation_is_done_again() {
    let home = tempdir().unwrap();
    let bin = home.path().join("cache").join(envtest::DIRECTORY).join("bin");
    BOTH.iter().for_each(|program| script(&bin, program, "half a program"));
    let sources = Sources { archive: Some(serve_archive(&BOTH).await.0), ..only_cache(&home) };
    assert_eq!(fs::read_to_string(sources.find_or_install(&drop).await.unwrap().etcd).unwrap(), "etcd");
}

#[tokio::test]
async fn a_conda_client_comes_before_the_archive() {
    let home = tempdir().unwrap();
    let tools = home.path().join("tools");
    let create =
        r#"mkdir -p "$8/bin" && cd "$8/bin" && echo "$@" > etcd && cp etcd kube-apiserver && chmod +x ./*"#;
    script(&tools, "mamba", create);
    let (archive, downloads) = serve_archive(&BOTH).await;
    let sources = Sources { path: vec![tools], archive: Some(archive), ..only_cache(&home) };

    let arguments = fs::read_to_string(sources.find_or_install(&drop).await.unwrap().etcd).unwrap();
    assert!(arguments.contains("--override-channels --channel conda-forge"), "{arguments}");
    assert!(arguments.contains("kubernetes-server=1.34.3"), "{arguments}");
    assert_eq!(downloads.load(SeqCst), 0);
}

#[tokio::test]
async fn condas_old_etcd_is_kept_only_if_no_later_one_can_be_had() {
    let create = r#"mkdir -p "$8/bin" && cd "$8/bin" && printf '#!/bin/sh\necho etcd Version: 3.4.16' > etcd &&
        cp etcd kube-apiserver && chmod +x ./*"#;
    for archive in [Some(serve_archive(&BOTH).await.0), None] {
        let (home, has_later) = (tempdir().unwrap(), archive.is_some());
        script(home.path(), "mamba", create);
        let sources = Sources { path: vec![home.path().to_owned()], archive, ..only_cache(&home) };
        let Binaries { etcd, api_server } = sources.find_or_install(&drop).await.unwrap();
        let is_condas = |program| fs::read_to_string(program).unwrap().contains("3.4.16");
        assert_eq!((is_condas(etcd), is_condas(api_server)), (!has_later, true));
    }
}

#[tokio::test]
async fn a_failing_conda_client_is_quoted_or_made_up_for() {
    let home = tempdir().unwrap();
    let tools = home.path().join("tools");
    script(&tools, "conda", "echo 'nothing provides etcd' >&2; exit 1");
    let mut sources = Sources { path: vec![tools], ..only_cache(&home) };
    let error = sources.find_or_install(&drop).await.unwrap_err().to_string();
    assert!(error.contains("nothing provides etcd"), "{error}");

    sources.archive = Some(serve_archive(&BOTH).await.0);
    let etcd = sources.find_or_install(&drop).await.unwrap().etcd;
    assert!(etcd.starts_with(home.path().join("cache").join(envtest::DIRECTORY)));
}

#[tokio::test]
#[ignore = "slow, and needs Debian, micromamba and conda-forge"]
async fn full_micromamba_installs_the_pinned_version() {
    let home = tempdir().unwrap();
    for tool in ["micromamba", "apt-get"] {
        let program = which(&Sources::from_env().path, tool).expect(tool);
        std::os::unix::fs::symlink(program, home.path().join(tool)).unwrap();
    }
    let sources = Sources { path: vec![home.path().to_owned()], ..only_cache(&home) };

    let binaries = sources.find_or_install(&drop).await.unwrap();
    let version =
        |program| String::from_utf8(Command::new(program).arg("--version").output().unwrap().stdout).unwrap();
    assert!(version(binaries.api_server).contains("v1.34.3"));
    assert!(version(binaries.etcd).starts_with("etcd Version: 3.5."));
}

#[tokio::test]
async fn a_chosen_version_is_found_anywhere_on_path_or_installed() {
    let home = tempdir().unwrap();
    let [usual, other] = ["usual", "other"].map(|dir| home.path().join(dir));
    script(&usual, "etcd", "echo etcd Version: 3.50.1");
    script(&usual, "kube-apiserver", "echo Kubernetes v1.34.3");
    script(&other, "etcd", "echo etcd Version: 3.5.16");
    let create = r#"[ "$9" = kubernetes-server=1.29 ] || { echo nothing provides "$9"; exit 1; }
        mkdir -p "$8/bin" && cd "$8/bin" && printf '#!/bin/sh\necho Kubernetes v1.29.4' > kube-apiserver && chmod +x ./*"#;
    script(&other, "mamba", create);
    let sources = Sources { path: vec![usual.clone(), other.clone()], ..only_cache(&home) };
    let find = async |kubernetes: Option<&str>, etcd: Option<&str>| {
        let versions = Versions { kubernetes: kubernetes.map(Into::into), etcd: etcd.map(Into::into) };
        sources.find_versions(&versions, &drop).await
    };

    let expected = Binaries { etcd: other.join("etcd"), api_server: usual.join("kube-apiserver") };
    assert_eq!(find(None, Some("3.5")).await.unwrap(), expected);
    let old = find(Some("v1.29"), None).await.unwrap();
    assert!(
        old.api_server.starts_with(home.path().join("cache")) && old.etcd == usual.join("etcd"),
        "{old:?}"
    );
    for (version, cause) in [("1.2", "nothing provides kubernetes-server=1.2"), ("../1", "is no version")] {
        let error = find(Some(version), None).await.unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}
