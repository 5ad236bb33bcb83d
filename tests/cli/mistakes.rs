//! A typo is refused, and no tool gives an all-clear about what it did not find or could not read.

use dogwatch::testbed::{Fault, Requests, Rights};

use crate::common::{Replica, start_plane};
use crate::support::{command, finish, install_notebook_crd, notebook, plane_with_notebooks, tool};

#[tokio::test]
async fn a_misspelt_variable_is_refused_and_an_unknown_one_is_named() {
    let plane = plane_with_notebooks().await;
    for arguments in ["run --admin-addr 127.0.0.1:0", "plan", "doctor -- --enable-culling"] {
        let mut typo = command(plane.kubeconfig(), arguments);
        typo.env("DOGWATCH_CULL_DRYRUN", "true");
        finish(typo).await.exits(1).says(&["DOGWATCH_CULL_DRYRUN", "is DOGWATCH_CULL_DRY_RUN meant"]);
    }

    let replica = Replica::builder(&plane, "a")
        .env("DOGWATCH_TEAM", "private value")
        .env("DOGWATCH_PORT", "tcp://10.0.0.1:8080")
        .env("DOGWATCH_SERVICE_HOST", "10.0.0.1");
    let replica = replica.start().await;
    let warnings = replica.logged("this variable is unknown");
    assert_eq!(warnings.iter().map(|line| &line["variable"]).collect::<Vec<_>>(), ["DOGWATCH_TEAM"]);
    assert!(!replica.process.log().contains("private value"));
}

#[tokio::test]
async fn no_tool_succeeds_about_what_is_not_there() {
    let plane = start_plane().await;
    for arguments in ["plan", "sessions -A", "explain default"] {
        tool(&plane, arguments).await.exits(1).says(&["does not have", "notebooks.kubeflow.org"]);
    }
    install_notebook_crd(&plane).await;
    for (arguments, cause) in [
        ("plan -n no-such", "namespace no-such does not exist"),
        ("plan -n default -n no-such", "namespace no-such does not exist"),
        ("plan --namespace-selector team=none", "there are no namespaces"),
        ("plan --kinds jupyterserver", "does not have jupyterservers.amalthea.dev"),
        ("sessions -n no-such", "namespace no-such does not exist"),
        ("sessions --kinds notebook,jupyterserver", "does not have jupyterservers.amalthea.dev"),
        ("explain lab -n no-such", "namespace no-such does not exist"),
        ("explain lab -n default", "default has no session named lab"),
        ("status", "no ring"),
        ("doctor", "no ring"),
        ("pause", "no ring"),
        ("resume", "no ring"),
        ("drain a", "no ring"),
        ("bundle", "no ring"),
    ] {
        tool(&plane, arguments).await.exits(1).says(&[cause]);
    }
    tool(&plane, "plan -n default").await.exits(0).says(&["0 sessions"]);
    tool(&plane, "sessions").await.exits(0).says(&["0 sessions"]);
}

#[tokio::test]
async fn no_tool_succeeds_about_what_it_could_not_read() {
    let plane = plane_with_notebooks().await;
    plane.apply_object(&notebook("default", "lab")).await.unwrap();
    let _replica = Replica::start(&plane, "a").await;
    crate::support::shares(&plane, &[("a", 12)]).await;
    let user = plane.user("reader").await.unwrap();
    user.grant(Rights::all()).await.unwrap();
    let proxy = user.proxy_builder().start().unwrap();

    let of_sessions = ["plan", "sessions -A", "explain default", "explain default/lab"];
    let of_the_ring = ["status", "doctor", "pause", "resume", "explain default"];
    for (resource, tools) in [
        ("notebooks", &of_sessions[..]),
        ("statefulsets", &of_sessions),
        ("pods", &of_sessions),
        ("leases", &of_the_ring),
        ("pods", &["doctor"]),
        ("selfsubjectaccessreviews", &["doctor"]),
    ] {
        for arguments in tools {
            let run = async || finish(command(proxy.kubeconfig(), arguments)).await;
            run().await.exits(0);
            let rule = proxy.inject(Requests::all().resource(resource), Fault::Forbidden);
            let ran = run().await;
            assert!(rule.hits() > 0 && ran.code == 1, "`{arguments}` without {resource}: {ran:?}");
            rule.lift();
        }
    }
}
