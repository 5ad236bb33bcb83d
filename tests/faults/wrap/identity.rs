//! The operator's account, its other credentials, and the address that it is given.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use dogwatch::testbed::{Grant, Requests, Rights, User};
use kube::{Client, Config};
use rustix::process::Signal;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use serde_json::{Value, json};

use super::crew::{Crew, Operator, STARTED, TEAM, operator_pid, printed, signal, times};
use super::proxy::{UNREACHABLE, Watch, client_of, protobuf, send, send_as};
use crate::common::{LEASE_NAMESPACE, Namespace, Replica, ReplicaBuilder, TIMEOUT, eventually, program};

const SHOWS_ITS_ADDRESS: Operator = Operator::Script(
    r#"echo "address: $KUBERNETES_SERVICE_HOST:$KUBERNETES_SERVICE_PORT"; echo "kubeconfig: $KUBECONFIG"; exec sleep 600"#,
);
const MAPS: &str = "/api/v1/namespaces/team/configmaps";

/// A service account's folder, and a mount namespace in which `wrap` can fill the usual one.
struct Pod {
    dir: PathBuf,
    account: User,
    _grant: Grant,
}

fn token_of(user: &User) -> String {
    fs::read_to_string(user.config().auth_info.token_file.unwrap()).unwrap()
}

impl Pod {
    async fn new(crew: &Crew) -> Self {
        let (dir, account) = (crew.plane.dir().join("account"), crew.plane.user("account").await.unwrap());
        let authority = BASE64_STANDARD.encode(&crew.plane.config().root_cert.unwrap()[0]);
        let authority = format!("-----BEGIN CERTIFICATE-----\n{authority}\n-----END CERTIFICATE-----\n");
        let mount = "mount -t tmpfs pod /var/run && mkdir -p /var/run/secrets/kubernetes.io/serviceaccount";
        let script =
            format!("#!/bin/sh\nexec unshare -Urm sh -c '{mount} && exec \"$@\"' - {:?} \"$@\"", program());
        fs::create_dir(&dir).unwrap();
        for (name, text) in [
            ("token", &*token_of(&account)),
            ("ca.crt", &authority),
            ("namespace", LEASE_NAMESPACE),
            ("service-ca.crt", "of OpenShift"),
            ("../pod", &script),
        ] {
            fs::write(dir.join(name), text).unwrap();
        }
        fs::set_permissions(dir.join("../pod"), PermissionsExt::from_mode(0o755)).unwrap();
        Self { dir, _grant: account.grant(Rights::all()).await.unwrap(), account }
    }

    fn builder<'a>(&self, crew: &'a Crew, flags: &[&str]) -> ReplicaBuilder<'a> {
        let server = crew.plane.config().cluster_url;
        (crew.builder(flags).program(self.dir.join("../pod")))
            .env("KUBECONFIG", "")
            .env("HOME", &self.dir)
            .env("KUBERNETES_SERVICE_HOST", server.host().unwrap())
            .env("KUBERNETES_SERVICE_PORT", server.port().unwrap().as_str())
            .env("DOGWATCH_SERVICE_ACCOUNT_DIR", &self.dir)
    }
}

/// A file of the usual folder, as the operator finds it.
async fn account_file(replica: &Replica, name: &str) -> String {
    let dir = format!("/proc/{}/root/run/secrets/kubernetes.io/serviceaccount", operator_pid(replica).await);
    fs::read_to_string(Path::new(&dir).join(name)).unwrap_or_else(|error| panic!("{name}: {error}"))
}

/// As an in-cluster client makes it, with `token` in place of the folder's.
async fn client_at(address: &str, replica: &Replica, token: Option<&str>) -> Client {
    let mut config = Config::new(format!("https://{address}").parse().unwrap());
    let authority = CertificateDer::from_pem_slice(account_file(replica, "ca.crt").await.as_bytes());
    config.root_cert = Some(vec![authority.unwrap().to_vec()]);
    config.auth_info.token = token.map(Into::into);
    dogwatch::tool_client(&config).unwrap()
}

async fn create(client: &Client) -> Result<(), u16> {
    send(client, "POST", MAPS, json!({"metadata": {"generateName": "step-"}})).await.map(drop)
}

#[tokio::test]
#[ignore = "needs user namespaces"]
async fn the_operator_has_its_pod_s_token_and_still_only_the_way_through_the_gate() {
    let crew = Crew::new(SHOWS_ITS_ADDRESS).await;
    let pod = Pod::new(&crew).await;
    let replica = pod.builder(&crew, &[]).spawn().await;
    let (address, token) = (printed(&replica, "address:").await, account_file(&replica, "token").await);
    let reviews = "/apis/authentication.k8s.io/v1/tokenreviews";
    let review =
        send(&crew.plane.client(), "POST", reviews, json!({"spec": {"token": token}})).await.unwrap();
    assert_eq!(review["status"]["user"]["username"], pod.account.name());
    assert_eq!(account_file(&replica, "service-ca.crt").await, "of OpenShift");
    let first = client_at(&address, &replica, Some(&token)).await;
    assert_eq!(create(&first).await, Ok(()));
    let real = crew.plane.config().cluster_url.authority().unwrap().to_string();
    assert_eq!(create(&client_at(&real, &replica, Some(&token)).await).await, Err(UNREACHABLE));
    let copy = json!({"metadata": {"name": "copy"}, "data": {"ca": account_file(&replica, "ca.crt").await}});
    assert_eq!(send(&first, "POST", MAPS, copy).await.map(drop), Err(400));

    // As the kubelet replaces it.
    let tokens = "/api/v1/namespaces/testbed/serviceaccounts/account/token";
    let issued =
        send(&crew.plane.client(), "POST", tokens, json!({"spec": {"expirationSeconds": 900}})).await;
    let new = issued.unwrap()["status"]["token"].as_str().unwrap().to_owned();
    fs::write(pod.dir.join("..new"), &new).unwrap();
    fs::rename(pod.dir.join("..new"), pod.dir.join("token")).unwrap();
    assert!(account_file(&replica, "token").await == new && new != token);
    let second = client_at(&address, &replica, Some(&new)).await;
    assert_eq!((create(&first).await, create(&second).await), (Ok(()), Ok(())));

    // The next run has the same token. What is left of this one gets in neither on its connection nor on a new one.
    signal(operator_pid(&replica).await, Signal::KILL);
    eventually("it runs again", async || printed(&replica, "address:").await != address).await;
    assert_eq!(create(&second).await, Err(401));
    assert_eq!(create(&client_at(&address, &replica, Some(&new)).await).await, Err(UNREACHABLE));
    let next = client_at(&printed(&replica, "address:").await, &replica, Some(&new)).await;
    assert_eq!((create(&next).await, times(&replica, STARTED).len()), (Ok(()), 2));
}

#[tokio::test]
#[ignore = "needs user namespaces"]
async fn another_account_s_token_has_that_account_s_rights_and_its_writes_are_gated() {
    let mut crew = Crew::new(SHOWS_ITS_ADDRESS).await;
    let (pod, tenant) = (Pod::new(&crew).await, crew.plane.user("tenant").await.unwrap());
    let _grant =
        tenant.grant(Rights::none().allow(&["create", "list", "watch"], &["configmaps"])).await.unwrap();
    for _ in 0..2 {
        crew.replicas.push(pod.builder(&crew, &["--webhooks"]).spawn().await);
    }
    // The audit log's check takes a write's user for its replica.
    crew.plane.allow_foreign_writes();
    let (holder, token) = (crew.holder().await, token_of(&tenant));
    let client = async |index: usize, token| {
        client_at(&printed(&crew.replicas[index], "address:").await, &crew.replicas[index], token).await
    };
    eventually("the holder's write is stored", async || create(&client(holder, Some(&token)).await).await)
        .await;
    assert_eq!(create(&client(1 - holder, Some(&token)).await).await, Err(503));
    let write = eventually("the write is in the audit log", async || {
        crew.plane
            .audit(Requests::verb("create").resource("configmaps"))
            .unwrap()
            .into_iter()
            .find(|it| it.namespace == TEAM)
    })
    .await;
    assert!(write.user == tenant.name() && write.user_agent.ends_with(" shard/0"), "{write:?}");

    let as_tenant = client(holder, Some(&token)).await;
    assert!(Watch::open(&as_tenant, &format!("{MAPS}?watch=1")).await.next_name().await.starts_with("step-"));
    for (token, code) in [(Some(&*token), 403), (Some("made-up"), 401), (None, 403)] {
        let client = client(holder, token).await;
        for path in ["/api/v1/secrets", "/api/v1/secrets?watch=1", "/api/v1/namespaces/team/secrets/a"] {
            assert_eq!(send(&client, "GET", path, Value::Null).await, Err(code), "{path}");
        }
    }
    crew.replicas[holder].wait_ready().await;
}

#[tokio::test]
#[ignore = "needs user namespaces"]
async fn a_kubeconfig_beside_the_account_is_refused_until_a_flag_says_what_it_is_for() {
    let mut crew = Crew::new(SHOWS_ITS_ADDRESS).await;
    let pod = Pod::new(&crew).await;
    // No server is behind it, so a ring that went there would never start its operator.
    let other = crew.plane.dir().join("other-cluster");
    let server = crew.plane.config().cluster_url.to_string();
    let kubeconfig = fs::read_to_string(pod.account.kubeconfig()).unwrap();
    fs::write(&other, kubeconfig.replace(server.trim_end_matches('/'), "https://127.0.0.1:0")).unwrap();

    crew.replicas.push(pod.builder(&crew, &[]).env("KUBECONFIG", &other).spawn().await);
    assert_eq!(crew.replicas[0].process.wait(TIMEOUT).await.unwrap().code(), Some(1));
    assert!(crew.replicas[0].process.log().contains("beside the pod's service account"));

    let replica = pod.builder(&crew, &["--second-cluster"]).env("KUBECONFIG", &other).spawn().await;
    assert_eq!(Path::new(&printed(&replica, "kubeconfig:").await), other);
    let client =
        client_at(&printed(&replica, "address:").await, &replica, Some(&token_of(&pod.account))).await;
    assert_eq!(create(&client).await, Ok(()));
}

#[tokio::test]
async fn a_write_that_passes_on_wrap_s_address_is_refused_with_the_reason() {
    let crew = Crew::start(SHOWS_ITS_ADDRESS, 1, &[]).await;
    let (client, address) =
        (client_of(&crew.replicas[0]).await, printed(&crew.replicas[0], "address:").await);
    let (host, port) = address.split_once(':').unwrap();
    let write = async |index: usize, value: &str| {
        let name = format!("n{index}");
        let object =
            |data: &str| json!({"metadata": {"name": name}, "data": {"KUBERNETES_SERVICE_HOST": data}});
        let yaml = format!(
            "apiVersion: v1\nkind: ConfigMap\nmetadata: {{name: y{index}}}\ndata:\n  host: >-\n    {value}\n"
        );
        let entry = [protobuf::field(1, "host"), protobuf::field(2, value)].concat();
        let map =
            [protobuf::field(1, protobuf::field(1, format!("p{index}"))), protobuf::field(2, entry)].concat();
        let (apply, secrets) =
            (format!("{MAPS}/y{index}?fieldManager=test"), MAPS.replace("configmaps", "secrets"));
        let mut answers = Vec::new();
        for (method, path, form, body) in [
            ("POST", MAPS, "application/json", object(value).to_string().into_bytes()),
            (
                "POST",
                &secrets,
                "application/json",
                object(&BASE64_STANDARD.encode(value)).to_string().into_bytes(),
            ),
            ("PATCH", &apply, "application/apply-patch+yaml", yaml.into_bytes()),
            ("POST", MAPS, protobuf::TYPE, protobuf::config_map(map)),
        ] {
            let answer = send_as(&client, method, path, ("content-type", form), body).await;
            answers.push(
                answer.map(drop).map_err(|it| (it.code, it.message.contains("KUBERNETES_SERVICE_HOST"))),
            );
        }
        answers
    };
    assert_eq!(write(0, host).await, [Err((400, true)); 4]);
    assert_eq!(write(1, &format!("server: https://{address}")).await, [Err((400, true)); 4]);
    assert_eq!(write(2, &format!("127.0.0.1 https://127.0.0.1:{port}")).await, [Ok(()); 4]);
    let error = format!("Get \"https://{address}/apis\": dial tcp {address}: i/o timeout");
    assert!(
        send(&client, "POST", MAPS, json!({"metadata": {"name": "e"}, "data": {"error": error}}))
            .await
            .is_ok()
    );
    assert_eq!(Namespace::existing(&crew.plane, TEAM).list("ConfigMap").await.len(), 4);
}
