//! The gate, `wrap` and the proxy tell what a request is by one rule, which must be the API server's own.

use dogwatch::testbed::{ControlPlane, Requests, Rights};

use crate::common::{eventually, start_when_calm};
use crate::fixture::client;

#[tokio::test]
async fn odd_requests_are_read_as_the_audit_log_has_them() {
    let plane = start_when_calm(ControlPlane::builder().audit_reads()).await;
    let user = plane.user("odd").await.unwrap();
    let _grant = user.grant(Rights::all()).await.unwrap();
    let proxy = user.proxy().unwrap();
    let client = client(proxy.config());
    let lines = [
        "GET pods",
        "HEAD pods",
        "GET pods/",
        "GET pods?watch=True",
        "GET pods?watch",
        "GET pods?watch=0",
        "GET pods?watch=FALSE",
        "GET pods?watch=no",
        "GET pods?watch=false&watch=true",
        "GET pods?%77atch=1",
        "GET pods/x?watch=1",
        "GET pods?fieldSelector=metadata.name%3Dx&watch=1",
        "GET pods/x/log",
        "GET pods/x/%65xec",
        "GET pods/x%2Fattach",
        "POST pods/x/eviction",
        "POST pods?watch=1",
        "PUT pods/x/status",
        "PATCH pods/x",
        "DELETE pods/x",
        "DELETE pods",
        "GET /api/v1/watch/namespaces/a/pods",
        "GET /api/v1/watch/nodes/n",
        "GET /api/v1/namespaces/a",
        "PUT /api/v1/namespaces/a/finalize",
        "GET /apis/apps/v1/deployments?watch=1",
    ];
    for (index, line) in lines.into_iter().enumerate() {
        let (method, path) = line.split_once(' ').unwrap();
        let within = if path.starts_with('/') { "" } else { "/api/v1/namespaces/a/" };
        let request = http::Request::builder().method(method).uri(format!("{within}{path}"));
        let as_audited = |entry: &dogwatch::testbed::AuditEntry| {
            let resource = format!("{}/{}", entry.resource, entry.subresource);
            let requests = Requests::verb(&entry.verb).resource(resource.trim_end_matches('/'));
            requests.namespace(&entry.namespace).name(&entry.name)
        };
        drop(client.send(request.body(kube::client::Body::empty()).unwrap()).await.unwrap());
        let mut audited = eventually("it is audited", async || {
            let mut all = plane.audit(Requests::all()).unwrap();
            all.retain(|entry| entry.user == user.name());
            (all.len() > index).then_some(all)
        })
        .await;
        let last = as_audited(&audited[index]);
        audited.retain(|entry| as_audited(entry) == last);
        assert_eq!(proxy.count(last.clone()), audited.len() as u64, "{line} is {last:?}");
    }
}
