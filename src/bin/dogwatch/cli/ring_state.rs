//! What a ring's Leases say of it, in words: its problems, states and moves.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use dogwatch::inspect::{Fault, Member, Move, OperatorWatch, RingStatus, Shard, Standby};
use jiff::Timestamp;

use super::ending_pods;
use super::output::{BAD, GOOD, Text, WARN, ago, count, list, short, styled};

/// Work that has waited for this long is a problem, however slow the API server is.
const LONGEST_WAIT: Duration = Duration::from_secs(60);

/// One sentence for each thing that is wrong; none for a healthy ring.
pub fn problems(ring: &RingStatus) -> Vec<String> {
    let mut problems = Vec::new();
    if !ring.members.iter().any(|member| member.live) {
        problems.push("no replica is running".to_owned());
    }
    let unserved: Vec<_> =
        in_scope(ring).filter(|it| live_holder(it).is_none() && !is_moving(it)).map(|it| it.index).collect();
    if !unserved.is_empty() {
        problems.push(format!("nobody serves {}", shard_list(&unserved)));
    }

    for member in ring.members.iter().filter(|member| member.live) {
        let held = ring.shards.iter().filter(|shard| live_holder(shard) == Some(&member.identity));
        let (troubled, on_shards): (Vec<_>, Vec<_>) =
            held.filter(|shard| !shard.faults.is_empty()).map(|shard| (shard.index, &shard.faults)).unzip();
        let place = if troubled.is_empty() { String::new() } else { format!(" ({})", shard_list(&troubled)) };
        let faults = summarise(on_shards.into_iter().flatten().chain(&member.faults));
        problems.extend(faults.iter().map(|fault| format!("{}{place}: {fault}", member.identity)));
        problems.extend(own_problems(ring, member).map(|problem| format!("{}: {problem}", member.identity)));
        let of_operator = member.operator.iter().flat_map(|it| it.problems.values());
        problems.extend(of_operator.map(|problem| format!("the operator on {}: {problem}", member.identity)));
    }
    problems.extend(lost_spare(ring).or_else(|| failed_standbys(ring)));
    problems.extend(difference(ring, "run different controllers", |member| {
        let described = |name: &String| {
            if member.unsharded.contains(name) { format!("{name} (unsharded)") } else { name.clone() }
        };
        (!member.controllers.is_empty()).then(|| list(member.controllers.iter().map(described)))
    }));
    problems.extend(difference(ring, "have different lease periods", |member| {
        Some(format!("{} s", member.lease_period_seconds))
    }));
    problems.extend(
        ring.damaged_leases.iter().map(|name| format!("Lease {name} has a time that cannot be read")),
    );
    problems
}

fn own_problems(ring: &RingStatus, member: &Member) -> impl Iterator<Item = String> {
    let failing = member.failing_example.as_ref().map(|example| {
        format!(
            "reconciles of {} keep failing, such as {example}",
            count(member.failing_objects as usize, "object")
        )
    });
    let twin =
        member.shared_identity.as_ref().map(|it| format!("two running processes share the identity {it}"));
    let is_slow_alone = !member.eligible && member.latency_seconds >= 1.0 && ring.slowness.is_none();
    let slow =
        is_slow_alone.then(|| format!("its requests take {} s, and others' do not", member.latency_seconds));
    let wait = Duration::from_secs(member.oldest_wait_seconds);
    let waiting = (wait >= LONGEST_WAIT).then(|| format!("a change has been unserved for {}", short(wait)));
    // An operator's failure may also be recorded as a fault of its shards. It is then not reported a second
    // time.
    let held = ring.shards.iter().filter(|shard| live_holder(shard) == Some(&member.identity));
    let is_said = |cause: &&String| {
        held.clone().flat_map(|it| &it.faults).chain(&member.faults).any(|it| it.cause == **cause)
    };
    let operator = member.operator.iter().flat_map(|it| &it.fault).find(|cause| !is_said(cause));
    let is_suspected = member.operator.as_ref().is_some_and(|it| it.state == "unresponsive");
    let verdict = if is_suspected { "seems to hang" } else { "has just failed" };
    let operator = operator.map(|cause| format!("its operator {verdict}: {cause}"));
    let crashes =
        member.crash_loop.map(|it| format!("it has crashed {it} times in a row, and is on probation"));
    let stuck = ending_pods::problem(ring, member);
    [stuck, crashes, failing, waiting, twin, slow, operator, member.dropped_relation.clone()]
        .into_iter()
        .flatten()
}

/// After every move a shard's standby needs time to fill its caches, and that is no problem. A shard is
/// reported only if all its standbys are failing.
fn failed_standbys(ring: &RingStatus) -> Option<String> {
    let has_failed =
        |it: &&Shard| !it.standbys.is_empty() && it.standbys.iter().all(|it| it.state == "failing");
    let failed: Vec<_> = in_scope(ring).filter(has_failed).collect();
    let names: BTreeSet<_> = failed.iter().flat_map(|it| &it.standbys).map(|it| &it.identity).collect();
    let shards: Vec<_> = failed.iter().map(|shard| shard.index).collect();
    (!shards.is_empty()).then(|| {
        format!("no standby for {}: the feeds of {} are not proven", shard_list(&shards), list(names))
    })
}

/// The shards that should have a ready standby, and have none.
pub fn without_standby(ring: &RingStatus) -> Vec<u16> {
    let mut live = ring.members.iter().filter(|member| member.live);
    let is_wanted = live.clone().count() > 1 && live.any(|member| member.standbys_wanted > 0);
    let lacking = in_scope(ring).filter(|shard| is_wanted && !shard.standbys.iter().any(|it| it.ready));
    lacking.map(|shard| shard.index).collect()
}

/// `b`, or `b (failing), c (filling)`.
pub fn describe_standbys(shard: &Shard) -> Option<String> {
    let described = |Standby { identity, ready, state, .. }: &Standby| {
        if *ready { identity.clone() } else { format!("{identity} ({state})") }
    };
    (!shard.standbys.is_empty()).then(|| list(shard.standbys.iter().map(described)))
}

/// Reports that one healthy replica is left. A ring may be meant to have only one, so this is said only if the
/// Leases show that there was another, and that it failed.
fn lost_spare(ring: &RingStatus) -> Option<String> {
    let moves = || in_scope(ring).filter_map(|shard| shard.last_move.as_ref());
    // A dead replica's shards expire a few seconds before its member Lease does. So a replica that has not
    // renewed since it lost a shard that way counts as dead, although it still looks live.
    let has_died = |member: &Member| {
        let mut lost =
            moves().filter(|it| it.reason == "expired" && it.from.as_ref() == Some(&member.identity));
        lost.any(|moved| moved.at > member.renewed)
    };
    let healthy: Vec<_> = ring.members.iter().filter(|it| it.live && it.eligible && !has_died(it)).collect();
    let [last] = healthy[..] else { return None };
    // A dead replica's member Lease is deleted once it expires. After that, only the shards' last moves name
    // it.
    let forced = moves().filter(|moved| {
        moved.reason == "fault" || (moved.reason == "expired" && !is_replacement(ring, last, moved))
    });
    let others = ring.members.iter().map(|member| &member.identity).chain(forced.flat_map(|it| &it.from));
    let lost: BTreeSet<_> = others.filter(|identity| **identity != last.identity).collect();
    (!lost.is_empty())
        .then(|| format!("no spare: without {}, nobody can take over from {}", list(lost), last.identity))
}

/// In a ring of one, a new pod takes the expired shards of the pod that it replaces, and no spare has been
/// lost. Such a move comes within a lease period of the new pod's joining, and it has no other shard from before.
fn is_replacement(ring: &RingStatus, member: &Member, moved: &Move) -> bool {
    let served_beside = moved.at.zip(member.joined).map(|(at, joined)| at.duration_since(joined));
    let held = in_scope(ring).filter(|shard| live_holder(shard) == Some(&member.identity));
    served_beside.is_some_and(|span| span.as_secs_f64() <= member.lease_period_seconds as f64)
        && held.flat_map(|shard| &shard.last_move).all(|it| it.reason == "expired" || it.at >= moved.at)
}

/// Names the replicas on each side, if they do not all say the same.
fn difference(ring: &RingStatus, what: &str, setting: impl Fn(&Member) -> Option<String>) -> Option<String> {
    let mut sides: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for member in ring.members.iter().filter(|member| member.live && !member.is_ending()) {
        if let Some(value) = setting(member) {
            sides.entry(value).or_default().push(&member.identity);
        }
    }
    let sides: Vec<_> =
        sides.into_iter().map(|(value, members)| format!("{value} on {}", list(members))).collect();
    (sides.len() > 1).then(|| format!("the replicas {what}: {}", sides.join("; ")))
}

/// One cause usually breaks many watches: `watch pods, services in team-a, team-b: 403 Forbidden`.
pub fn summarise<'a>(faults: impl IntoIterator<Item = &'a Fault>) -> Vec<String> {
    let mut namespaces: BTreeMap<_, BTreeSet<_>> = BTreeMap::new();
    for Fault { verb, resource, namespace, cause, .. } in faults {
        namespaces.entry((verb, cause, resource)).or_default().extend(namespace);
    }
    let mut resources: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for ((verb, cause, resource), namespaces) in namespaces {
        resources.entry((verb, cause, namespaces)).or_default().push(resource);
    }
    let sentences = resources.into_iter().map(|((verb, cause, namespaces), resources)| {
        let place = if namespaces.is_empty() { String::new() } else { format!(" in {}", list(namespaces)) };
        format!("{verb} {}{place}: {cause}", list(resources))
    });
    sentences.collect()
}

pub fn is_wrapped(ring: &RingStatus) -> bool {
    ring.members.iter().any(|member| member.operator.is_some())
}

pub fn operator_watches(ring: &RingStatus) -> impl Iterator<Item = &OperatorWatch> {
    ring.members.iter().flat_map(|member| &member.operator).flat_map(|operator| &operator.watches)
}

pub fn in_scope(ring: &RingStatus) -> impl Iterator<Item = &Shard> {
    ring.shards.iter().filter(|shard| shard.in_scope)
}

/// The shard's holder, unless its Lease has run out.
pub fn live_holder(shard: &Shard) -> Option<&str> {
    shard.holder.as_deref().filter(|_| !shard.expired)
}

/// Between its release and its successor's claim a shard has no holder, and nothing is wrong.
fn is_moving(shard: &Shard) -> bool {
    let released_at = shard.last_move.as_ref().filter(|it| it.to.is_some()).and_then(|it| it.at);
    shard.holder.is_none() && released_at.is_some_and(|at| Timestamp::now().duration_since(at).as_secs() < 3)
}

pub fn shard_list(shards: &[u16]) -> String {
    format!("shard{} {}", if shards.len() == 1 { "" } else { "s" }, list(shards))
}

pub fn shard_state(shard: &Shard) -> Text {
    match shard {
        _ if is_moving(shard) => styled(WARN, "moving"),
        Shard { holder: None, .. } => styled(BAD, "unowned"),
        Shard { expired: true, .. } => styled(BAD, "expired"),
        Shard { quarantined: true, .. } => styled(BAD, "quarantined"),
        Shard { faults, .. } if !faults.is_empty() => styled(WARN, "unproven"),
        _ => styled(GOOD, "served"),
    }
}

pub fn member_state(member: &Member) -> Text {
    match member {
        Member { live: false, .. } => styled(BAD, "gone"),
        Member { faults, .. } if !faults.is_empty() => styled(BAD, "faulty"),
        _ if member.is_ending() => styled(WARN, "terminating"),
        Member { draining: true, shards, .. } if shards.is_empty() => styled(WARN, "drained"),
        Member { draining: true, .. } => styled(WARN, "draining"),
        Member { eligible: false, .. } => styled(WARN, "on probation"),
        Member { shards, .. } if shards.is_empty() => styled(GOOD, "standby"),
        _ => styled(GOOD, "serving"),
    }
}

/// `12s ago from b (fault: …)`.
pub fn describe_move(moved: &Move, now: Timestamp) -> String {
    let from = moved.from.as_ref().map(|from| format!(" from {from}")).unwrap_or_default();
    let detail = if ["", "drained"].contains(&moved.detail.as_str()) {
        String::new()
    } else {
        format!(": {}", moved.detail)
    };
    let when = moved.at.map_or("once".into(), |time| ago(time, now));
    format!("{when}{from} ({}{detail})", moved.reason)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_lost_spare_and_a_long_wait_are_problems_and_a_ring_of_one_is_not() {
        let problems_of = |others: serde_json::Value, from, reason, wait| {
            let mut members =
                vec![json!({"identity": "a", "live": true, "eligible": true, "oldestWaitSeconds": wait})];
            members.extend(others.as_array().unwrap().clone());
            let shard = json!({"inScope": true, "holder": "a", "lastMove": {"from": from, "reason": reason}});
            problems(&serde_json::from_value(json!({"members": members, "shards": [shard]})).unwrap())
        };
        let no_spare = ["no spare: without b, nobody can take over from a"];
        assert_eq!(problems_of(json!([]), "b", "expired", 0), no_spare);
        assert_eq!(problems_of(json!([{"identity": "b", "live": true}]), "c", "drain", 0), no_spare);
        assert_eq!(problems_of(json!([]), "b", "drain", 60), ["a: a change has been unserved for 1m"]);
        assert_eq!(problems_of(json!([]), "a", "expired", 59), [""; 0]);
        let spare = json!([{"identity": "c", "live": true, "eligible": true}]);
        assert_eq!(problems_of(spare, "b", "expired", 0), [""; 0]);
    }

    #[test]
    fn a_shard_without_a_standby_is_a_problem_only_if_none_is_on_its_way() {
        let members = ["a", "b", "c"]
            .map(|it| json!({"identity": it, "live": true, "eligible": true, "standbysWanted": 1}));
        let standby =
            |identity, state| json!({"identity": identity, "state": state, "ready": state == "ready"});
        let shards = [
            vec![standby("b", "ready")],
            vec![standby("b", "failing"), standby("c", "filling")],
            vec![standby("b", "failing")],
            vec![],
        ];
        let shards: Vec<_> = (0..).zip(shards)
            .map(|(index, standbys)| json!({"index": index, "inScope": true, "holder": "a", "standbys": standbys}))
            .collect();
        let ring = serde_json::from_value(json!({"members": members, "shards": shards})).unwrap();
        assert_eq!(problems(&ring), ["no standby for shard 2: the feeds of b are not proven"]);
        assert_eq!(without_standby(&ring), [1, 2, 3]);
        assert_eq!(describe_standbys(&ring.shards[1]).unwrap(), "b (failing), c (filling)");
    }

    #[test]
    fn a_lone_replica_that_replaced_a_dead_one_has_lost_no_spare() {
        let (lately, earlier) = ("2026-01-01T00:00:45Z", "2026-01-01T00:00:44Z");
        for (joined, reason, problems_expected) in
            [(lately, "expired", 0), (earlier, "expired", 1), (lately, "vacant", 1)]
        {
            let member = json!({"identity": "a", "live": true, "eligible": true, "joined": joined, "leasePeriodSeconds": 15});
            let moved = json!({"from": "b", "reason": "expired", "at": "2026-01-01T00:01:00Z"});
            let other = json!({"reason": reason, "at": "2026-01-01T00:00:59Z"});
            let shards = [moved, other].map(|it| json!({"inScope": true, "holder": "a", "lastMove": it}));
            let ring = json!({"members": [member], "shards": shards});
            assert_eq!(problems(&serde_json::from_value(ring).unwrap()).len(), problems_expected, "{joined}");
        }
    }

    #[test]
    fn a_replica_that_has_been_silent_since_its_shard_expired_is_no_spare() {
        for (renewed, problems_expected) in [("2026-01-01T00:00:48Z", 1), ("2026-01-01T00:01:01Z", 0)] {
            let members = ["a", "b"]
                .map(|it| json!({"identity": it, "live": true, "eligible": true, "renewed": renewed}));
            let moved = json!({"from": "b", "reason": "expired", "at": "2026-01-01T00:01:00Z"});
            let ring =
                json!({"members": members, "shards": [{"inScope": true, "holder": "a", "lastMove": moved}]});
            assert_eq!(
                problems(&serde_json::from_value(ring).unwrap()).len(),
                problems_expected,
                "{renewed}"
            );
        }
    }

    #[test]
    fn faults_with_one_cause_are_one_problem_and_a_dead_holders_are_none() {
        let fault = |resource, namespace| json!({"verb": "watch", "resource": resource, "namespace": namespace, "cause": "403"});
        let ring = serde_json::from_value(json!({
            "members": [{"identity": "a", "live": true}, {"identity": "b", "live": false}],
            "shards": [
                {"index": 0, "inScope": true, "holder": "a", "faults": [fault("pods", "x"), fault("services", "x")]},
                {"index": 1, "inScope": true, "holder": "a", "faults": [fault("pods", "y"), fault("services", "y")]},
                {"index": 2, "inScope": true, "holder": "b", "expired": true, "faults": [fault("events", "z")]},
                {"index": 3, "inScope": false},
                {"index": 4, "inScope": true, "lastMove": {"to": "a", "at": Timestamp::now()}},
                {"index": 5, "inScope": true, "lastMove": {"to": "a", "at": Timestamp::UNIX_EPOCH}},
            ],
        }));
        let expected = ["nobody serves shards 2, 5", "a (shards 0, 1): watch pods, services in x, y: 403"];
        assert_eq!(problems(&ring.unwrap()), expected);
    }
}
