//! What Jupyter's REST API says about activity.

use k8s_openapi::jiff::Timestamp;
use serde::Deserialize;
use serde_json::Value;

use super::{Activity, Lane, Observation, Prober, Target, Unknown};
use crate::operator::read::clock;

/// How many of a server's timestamps are remembered from one probe to the next.
const MOST_REPORTED: usize = 32;

/// The endpoint that must answer, because a kind's network rules let it through. The others are read too, but
/// may refuse.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Required {
    /// `/api/kernels`, the only one that Kubeflow's Istio policy admits.
    Kernels,
    /// `/api/status`, the only one that Amalthea's login proxy admits. An open connection to a
    /// kernel counts as work, as it does for Amalthea.
    Status,
    /// As `Status`, and also `/api/kernels` while any kernel runs. For when no other signal, such
    /// as CPU, would show a kernel that computes in silence.
    StatusAndKernels,
}

#[derive(Deserialize)]
struct Kernel {
    execution_state: Option<String>,
    #[serde(default)]
    connections: Value,
    #[serde(default)]
    last_activity: Value,
}

#[derive(Deserialize)]
struct Terminal {
    #[serde(default)]
    last_activity: Value,
}

#[derive(Deserialize)]
struct Status {
    last_activity: Value,
    #[serde(default)]
    started: Value,
    #[serde(default)]
    connections: i64,
    #[serde(default)]
    kernels: i64,
}

/// Looks at one server.
///
/// Where a mesh admits only `api/kernels`, a user who types in a terminal or edits a file leaves no trace
/// but the connection from their browser to a kernel. So while an endpoint is refused, such a connection
/// counts as work.
pub async fn observe(prober: &Prober, target: &Target, required: Required, lane: &mut Lane) -> Observation {
    let order = match required {
        Required::Kernels => ["kernels", "terminals", "status"],
        Required::Status | Required::StatusAndKernels => ["status", "kernels", "terminals"],
    };
    let mut seen = Observation::quiet(clock::now());
    let (mut must_see_kernels, mut is_connected, mut reported) = (false, false, Vec::new());
    for (index, endpoint) in order.into_iter().enumerate() {
        let signal = match endpoint {
            "kernels" => prober.get(target, endpoint, lane).await.map(|all: Vec<Kernel>| {
                reported.extend(all.iter().filter_map(|it| timestamp(&it.last_activity)));
                is_connected = all.iter().any(|it| it.connections.as_i64() > Some(0));
                kernels(all)
            }),
            "terminals" => prober.get(target, endpoint, lane).await.map(|all: Vec<Terminal>| {
                reported.extend(all.iter().filter_map(|it| timestamp(&it.last_activity)));
                terminals(all)
            }),
            _ => prober.get(target, endpoint, lane).await.map(|status: Status| {
                seen.server_started = timestamp(&status.started);
                reported.extend(timestamp(&status.last_activity));
                must_see_kernels = required == Required::StatusAndKernels && status.kernels > 0;
                let connected = required != Required::Kernels && status.connections > 0;
                if connected { Activity::Busy } else { quiet_since(&status.last_activity) }
            }),
        };
        if index == 0 {
            // The first request may have queued for long behind servers that hang. The observation is dated
            // by its answer, or that wait would make it too old to act on.
            seen.at = clock::now();
        }
        match signal {
            Ok(signal) => seen.activity = seen.activity.and(signal),
            // A server that has terminals switched off hides nothing there.
            Err(Unknown::Status(404)) if endpoint == "terminals" => {}
            Err(why) if index > 0 && why.is_refusal() && !(must_see_kernels && endpoint == "kernels") => {
                seen.unread.push(format!("api/{endpoint}"));
            }
            Err(why) => {
                seen.activity = seen.activity.and(Activity::Unknown(why));
                seen.silent_address = prober.address(target).filter(|_| why.is_unreachable());
                return seen;
            }
        }
    }
    if is_connected && !seen.unread.is_empty() {
        seen.activity = Activity::Busy;
    }
    if let Activity::Quiet { .. } = seen.activity {
        reported.sort_unstable_by(|one, other| other.cmp(one));
        reported.dedup();
        seen.reported = Some(reported.iter().copied().take(MOST_REPORTED).collect());
    }
    seen
}

/// A kernel that computes in silence has a frozen `last_activity`, so its state decides first.
fn kernels(kernels: Vec<Kernel>) -> Activity {
    together(kernels.iter().map(|kernel| match kernel.execution_state.as_deref() {
        Some("idle") => quiet_since(&kernel.last_activity),
        // A dead or terminating kernel will never work again, so it is quiet even if its `last_activity` is
        // unreadable.
        Some("dead" | "terminating") => Activity::Quiet { last: timestamp(&kernel.last_activity) },
        Some("busy" | "starting" | "restarting" | "autorestarting") => Activity::Busy,
        _ => Activity::Unknown(Unknown::KernelState),
    }))
}

fn terminals(terminals: Vec<Terminal>) -> Activity {
    together(terminals.iter().map(|terminal| quiet_since(&terminal.last_activity)))
}

fn together(signals: impl Iterator<Item = Activity>) -> Activity {
    signals.fold(Activity::Quiet { last: None }, Activity::and)
}

fn quiet_since(last_activity: &Value) -> Activity {
    match timestamp(last_activity) {
        None => Activity::Unknown(Unknown::BadTimestamp),
        last => Activity::Quiet { last },
    }
}

fn timestamp(value: &Value) -> Option<Timestamp> {
    value.as_str()?.parse().ok()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn judge(list: Value) -> Activity {
        kernels(serde_json::from_value(list).unwrap())
    }

    #[test]
    fn kernels_are_quiet_only_when_every_one_is_idle_since_a_readable_time() {
        let idle = |at: &str| json!({"execution_state": "idle", "last_activity": at});
        let (old, new) = ("2026-01-01T00:00:00.5Z", "2026-01-02T00:00:00+00:00");
        assert_eq!(judge(json!([])), Activity::Quiet { last: None });
        assert_eq!(judge(json!([idle(new), idle(old)])), Activity::Quiet { last: new.parse().ok() });
        assert_eq!(judge(json!([idle(old), idle("noon")])), Activity::Unknown(Unknown::BadTimestamp));
        for state in ["busy", "starting", "restarting", "autorestarting"] {
            let working = json!({"execution_state": state, "last_activity": old});
            assert_eq!(judge(json!([idle("noon"), working])), Activity::Busy);
        }
        let only = |state: Value| judge(json!([{"execution_state": state, "last_activity": old}]));
        for state in ["dead", "terminating"] {
            assert_eq!(only(json!(state)), Activity::Quiet { last: old.parse().ok() });
        }
        for state in [json!("unknown"), json!("novel"), Value::Null] {
            assert_eq!(only(state), Activity::Unknown(Unknown::KernelState));
        }
    }
}
