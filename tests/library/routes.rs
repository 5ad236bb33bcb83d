//! Pods that do not answer. The end-to-end suite has the case in which only one replica cannot reach them.

use std::time::Duration;

use dogwatch::inspect;
use tokio::net::{TcpListener, TcpSocket, TcpStream};

use crate::common::{equal, eventually, throughout};
use crate::support::*;

#[tokio::test]
async fn a_pod_that_hangs_is_no_fault_and_one_that_no_replica_reaches_moves_nothing() {
    let plane = plane_with_widgets().await;
    let start = async |name| Member::start_with(&plane, name, settings(name).node(name), widgets).await;
    let members = [start("a").await, start("b").await];
    let [holder, _] = settled(&plane, members.each_ref()).await;
    let (namespace, node) = (holder.held()[0], "c");
    let tenure = holder.handle.tenure(namespace).unwrap();
    let faults = async || {
        let ring = inspect::status(&plane.client(), "default", "widgets").await.unwrap();
        ring.shards.iter().flat_map(|it| &it.faults).map(ToString::to_string).collect::<Vec<_>>()
    };
    let assert_no_fault = async || {
        throughout(Duration::from_secs(4), "no fault", async || equal(faults().await, [""; 0])).await;
    };

    // The kernel drops every further connection to a listener whose queue is full.
    let socket = TcpSocket::new_v4().unwrap();
    socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let lost = socket.listen(0).unwrap();
    let _queued = TcpStream::connect(lost.local_addr().unwrap()).await.unwrap();
    let lost = lost.local_addr().unwrap().to_string();
    let hanging = TcpListener::bind("127.0.0.1:0").await.unwrap();
    holder.handle.report_unreachable(namespace, &hanging.local_addr().unwrap().to_string(), node);
    holder.handle.report_unreachable(namespace, &lost, &holder.name);
    assert_no_fault().await;

    holder.handle.report_unreachable(namespace, &lost, node);
    let named = format!("reach pods in {namespace}: no connection to node c: timed out");
    eventually("the fault is named", async || equal(faults().await, [&*named])).await;
    eventually("it is put down to the pod", async || equal(faults().await, [""; 0])).await;
    holder.handle.report_unreachable(namespace, &lost, node);
    assert_no_fault().await;
    assert!(tenure.is_valid());
}
