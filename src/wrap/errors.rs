//! The operator's requests that keep failing. An operator can be alive and watching while a webhook, a quota or a
//! missing right undoes all its work, and its own log may be the only place that says so. Pure.

use std::collections::BTreeMap;
use std::time::Duration;

use http::StatusCode;

use crate::protocol::{Moment, secs};

/// An operator may try a few times only to learn what it is allowed, so fewer failures than this are never reported.
const FEWEST: u32 = 3;

/// controller-runtime waits up to 1,000 s before it tries again. A streak is kept for longer than that.
const KEPT_FOR: Duration = secs(1200);

const MOST_STREAKS: usize = 1024;

/// What a request does, and to what.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Action {
    pub(super) verb: &'static str,
    /// As RBAC's messages spell it.
    pub(super) resource: String,
    pub(super) namespace: String,
    /// The object's name, or for a collection whatever tells this request from others.
    pub(super) detail: String,
}

/// The requests over which failures in a row are counted. One object may fail again and again among many that work,
/// and an operator that never tries twice may fail on each object once. So a request counts in every scope that it
/// belongs to. The widest comes first.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Scope {
    AllWrites,
    Resource(&'static str, String),
    Same(Action),
}

struct Streak {
    first: Moment,
    last: Moment,
    longest_gap: Duration,
    count: u32,
    latest: (Action, StatusCode),
}

#[derive(Default)]
pub(super) struct Errors(BTreeMap<Scope, Streak>);

impl Action {
    /// A list can fail on its second page each time, after a first one that works.
    pub(super) const LATER_PAGE: &str = "a later page";

    fn scopes(&self) -> impl Iterator<Item = Scope> + use<> {
        // An operator whose writes all fail may still post an Event about each failure, and renew its election.
        let is_work = !matches!(self.verb, "get" | "list" | "watch")
            && !matches!(
                self.resource.split('.').next(),
                Some("events" | "leases" | "kopfpeerings" | "clusterkopfpeerings")
            );
        let narrower = [Scope::Resource(self.verb, self.resource.clone()), Scope::Same(self.clone())];
        is_work.then_some(Scope::AllWrites).into_iter().chain(narrower)
    }

    /// Whether a healthy operator gets this answer in its daily work: an object is gone or has changed, a version is
    /// too old, a disruption budget holds an eviction back, or the namespace is being deleted.
    fn is_ordinary(&self, code: StatusCode, body: &[u8]) -> bool {
        match code.as_u16() {
            ..400 | 404 | 409 | 410 => true,
            429 => self.resource == "pods/eviction",
            403 => memchr::memmem::find(body, b"NamespaceTerminating").is_some(),
            _ => false,
        }
    }
}

impl Errors {
    pub(super) fn note(&mut self, action: &Action, code: StatusCode, body: &[u8], now: Moment) {
        if action.is_ordinary(code, body) {
            if !self.0.is_empty() {
                action.scopes().for_each(|scope| _ = self.0.remove(&scope));
            }
            return;
        }
        self.0.retain(|_, streak| now.since(streak.last) < KEPT_FOR);
        for scope in action.scopes() {
            // Objects that failed once and were then deleted must not keep the room from those that go on failing.
            if self.0.len() >= MOST_STREAKS && !self.0.contains_key(&scope) {
                let weakest = self.0.iter().min_by_key(|(_, it)| (it.count.min(FEWEST), it.last));
                weakest.map(|(scope, _)| scope.clone()).and_then(|scope| self.0.remove(&scope));
            }
            let (first, longest_gap, count) = self.0.get(&scope).map_or((now, Duration::ZERO, 0), |it| {
                (it.first, it.longest_gap.max(now.since(it.last)), it.count)
            });
            let (count, latest) = (count.saturating_add(1), (action.clone(), code));
            self.0.insert(scope, Streak { first, last: now, longest_gap, count, latest });
        }
    }

    /// A sentence on the widest streak that has lasted a lease period. It quotes no answer, since the API server's
    /// message can repeat a value from a Secret.
    pub(super) fn report(&self, period: Duration, now: Moment) -> Option<String> {
        let is_reported = |(scope, streak): &(&Scope, &Streak)| {
            let (lasted, shown_for) = match scope {
                // An operator may give up on an object for good, so only a write that works ends this one.
                Scope::AllWrites => (now.since(streak.first), KEPT_FOR),
                // The gaps double under backoff. After a much longer one, the operator has stopped trying.
                _ => (streak.last.since(streak.first), (streak.longest_gap * 3).clamp(period * 2, KEPT_FOR)),
            };
            streak.count >= FEWEST && lasted >= period && now.since(streak.last) < shown_for
        };
        let (scope, Streak { count, latest: (action, code), .. }) = self.0.iter().find(is_reported)?;
        let Action { verb, resource, namespace, .. } = action;
        let place = if namespace.is_empty() { String::new() } else { format!(" in {namespace}") };
        Some(match scope {
            Scope::AllWrites => {
                format!("its last {count} writes have all failed: {verb} {resource}{place}: {code}")
            }
            _ => format!("it keeps getting errors: {verb} {resource}{place}: {code}, {count} times in a row"),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The report at second `now`, after requests such as `(second, "patch pods a", code)`.
    fn report(requests: &[(u64, &'static str, u16)], now: u64) -> Option<String> {
        let mut errors = Errors::default();
        for &(at, line, code) in requests {
            let [verb, resource, name] = line.split(' ').collect::<Vec<_>>()[..] else { panic!("{line}") };
            let action =
                Action { verb, resource: resource.into(), namespace: "t".into(), detail: name.into() };
            errors.note(&action, StatusCode::from_u16(code).unwrap(), b"", Moment(secs(at)));
        }
        errors.report(secs(15), Moment(secs(now)))
    }

    #[test]
    fn writes_that_all_fail_are_reported_until_one_works() {
        let mut requests =
            vec![(0, "patch pods a", 422), (1, "create secrets ", 500), (2, "patch pods b", 422)];
        requests.push((3, "create events ", 201));
        let said = "its last 3 writes have all failed: patch pods in t: 422 Unprocessable Entity";
        assert_eq!(
            [14, 15, 1000].map(|now| report(&requests, now)),
            [None, Some(said.into()), Some(said.into())]
        );
        requests.push((20, "patch pods c", 200));
        assert_eq!(report(&requests, 21), None);
    }

    #[test]
    fn one_failing_object_is_reported_through_its_backoff_and_not_for_ever() {
        let requests: Vec<_> = [0, 20, 60]
            .into_iter()
            .flat_map(|at| [(at, "patch pods a", 500), (at, "patch pods b", 200)])
            .collect();
        assert_eq!([60, 140, 180].map(|now| report(&requests, now).is_some()), [true, true, false]);
    }

    #[test]
    fn ordinary_answers_and_a_few_tries_at_the_start_are_not_reported() {
        for (line, code) in [("get pods a", 404), ("create pods ", 409), ("create pods/eviction a", 429)] {
            assert_eq!(report(&[0, 10, 20, 30].map(|at| (at, line, code)), 30), None, "{line}");
        }
        assert_eq!(report(&[0, 1, 3, 7].map(|at| (at, "watch nodes ", 403)), 20), None);
        assert!(report(&[0, 5, 10, 15].map(|at| (at, "watch nodes ", 403)), 20).is_some());
    }

    #[test]
    fn streaks_do_not_pile_up() {
        let mut errors = Errors::default();
        for index in 0..2 * MOST_STREAKS {
            let action = Action {
                verb: "patch",
                resource: "pods".into(),
                namespace: "t".into(),
                detail: index.to_string(),
            };
            errors.note(&action, StatusCode::FORBIDDEN, b"", Moment(secs(0)));
        }
        assert_eq!(errors.0.len(), MOST_STREAKS);
        assert!(errors.report(secs(15), Moment(secs(15))).unwrap().starts_with("its last 2048 writes"));
    }
}
