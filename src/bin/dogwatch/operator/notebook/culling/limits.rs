//! Which idle limit applies to a Notebook: its own, its namespace's, or the administrator's.

use std::time::Duration;

use serde_json::Value;

use crate::operator::idle::Limits;
use crate::operator::notebook::resource::Notebook;
use crate::operator::notebook::settings::{Ceiling, Culling};
use crate::operator::read::namespaces::Namespaces;
use crate::operator::read::requests;
use crate::operator::text::values::{self, show_limit};
use crate::operator::write::events::Notice;

/// The annotation that sets an idle limit, on a Notebook or a Namespace.
pub const IDLE_TIME: &str = "notebooks.dogwatch.dev/idle-time";

/// The limits, and what to tell the owner of an annotation that was not followed.
pub async fn of(
    settings: &Culling,
    notebook: &Notebook,
    namespaces: &Namespaces,
    max_age: Duration,
) -> kube::Result<(Limits, Vec<Notice>)> {
    let of_namespace = namespaces.annotation(notebook.namespace(), IDLE_TIME, max_age).await?;
    Ok(resolve(settings, notebook, of_namespace.as_deref(), namespaces.is_forbidden(notebook.namespace())))
}

/// A namespace that `is_forbidden` to dogwatch may have asked for a longer limit. To stop nothing early, it
/// is taken to ask for the longest that it may.
fn resolve(
    settings: &Culling,
    notebook: &Notebook,
    of_namespace: Option<&str>,
    is_forbidden: bool,
) -> (Limits, Vec<Notice>) {
    // `None` stands for no limit. It becomes the longest duration here, so that limits can be compared.
    let long = |limit: Option<Duration>| limit.unwrap_or(Duration::MAX);
    let finite = |limit| (limit != Duration::MAX).then_some(limit);
    let gpu_cap = long(settings.idle_gpu.filter(|_| holds_gpu(&notebook.pod_spec())));
    let default = long(settings.idle).min(gpu_cap);
    let ceiling = match settings.idle_max {
        Ceiling::NotAtAll => default,
        Ceiling::UpTo(max) => max.max(default),
        Ceiling::Unlimited => Duration::MAX,
    };

    let (mut idle, mut notes) = (default, Vec::new());
    let own = notebook.annotation(IDLE_TIME);
    if is_forbidden && of_namespace.is_none() && ceiling.min(gpu_cap) > default {
        idle = ceiling.min(gpu_cap);
        let message = format!(
            "dogwatch may not get the namespace, so it uses the longest idle limit that a namespace can set: {}",
            show_limit(finite(idle))
        );
        notes.extend(own.is_none().then(|| Notice::warning("NamespaceUnreadable", message)));
    }
    for (whose, text, cap) in [("namespace", of_namespace, gpu_cap), ("Notebook", own, Duration::MAX)] {
        let problem = match values::read(text, values::limit) {
            Ok(None) => continue,
            Ok(Some(asked)) => {
                let allowed = long(asked).clamp(settings.idle_min.min(default), ceiling);
                idle = allowed.min(cap);
                if allowed == long(asked) {
                    continue;
                }
                format!("{} is outside the administrator's bounds", show_limit(asked))
            }
            Err(problem) => problem,
        };
        let message =
            format!("The {whose}'s annotation {IDLE_TIME}: {problem}. Using {}", show_limit(finite(idle)));
        notes.push(Notice::warning("InvalidAnnotation", message));
    }
    (
        Limits {
            idle: finite(idle),
            unreachable: settings.unreachable,
            failed: settings.failed,
            ..Limits::default()
        },
        notes,
    )
}

fn holds_gpu(pod_spec: &Value) -> bool {
    let containers = pod_spec["containers"].as_array().into_iter().flatten();
    requests::total(containers.map(|container| &container["resources"]))
        .keys()
        .any(|name| requests::is_gpu(name))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::operator::notebook::fixtures::{culling, notebook};

    #[test]
    fn annotations_choose_the_limit_within_the_administrators_bounds() {
        let up_to_a_day = Ceiling::UpTo(Duration::from_secs(86_400));
        let cases = [
            // The ceiling, GPUs, the namespace's annotation, the Notebook's; the limit, and how many Events.
            (Ceiling::NotAtAll, 0, None, None, "6h", 0),
            (Ceiling::NotAtAll, 1, None, None, "1h", 0),
            (Ceiling::NotAtAll, 0, Some("2h"), None, "2h", 0),
            (Ceiling::NotAtAll, 0, Some("2h"), Some(" 3H "), "3h", 0),
            (Ceiling::NotAtAll, 0, None, Some("never"), "6h", 1),
            (Ceiling::NotAtAll, 1, None, Some("3h"), "1h", 1),
            (Ceiling::NotAtAll, 0, None, Some("1s"), "5m", 1),
            (Ceiling::NotAtAll, 0, Some("2h"), Some("soon"), "2h", 1),
            (up_to_a_day, 0, Some("48h"), None, "1day", 1),
            (up_to_a_day, 1, Some("12h"), None, "1h", 0),
            (up_to_a_day, 1, None, Some("12h"), "12h", 0),
            (Ceiling::Unlimited, 0, None, Some("never"), "off", 0),
        ];
        for case @ (idle_max, gpus, of_namespace, own, expected, events) in cases {
            let container = json!({"resources": {"limits": {"nvidia.com/gpu": gpus}}});
            let notebook = notebook(json!({
                "metadata": {"annotations": {IDLE_TIME: own}},
                "spec": {"template": {"spec": {"containers": [container]}}},
            }));
            let (limits, notes) = resolve(&Culling { idle_max, ..culling() }, &notebook, of_namespace, false);
            assert_eq!((show_limit(limits.idle).as_str(), notes.len()), (expected, events), "{case:?}");
        }
    }
}
