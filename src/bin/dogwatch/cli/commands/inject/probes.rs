//! The operator's own probes would fail on a standby that does not run it. So they move into variables, for `wrap`
//! to run against the operator, and the container's probes ask `wrap`.

use anyhow::{Context, anyhow};
use dogwatch::wrap::ContainerProbe;
use serde_json::{Value, json};

use super::fields::{items, put};
use super::launch::PORT_NAME;
use super::report::Report;

/// If the pod `takes_calls`, it must join and leave its Service as soon as its readiness changes.
pub fn move_to_wrap(container: &mut Value, takes_calls: bool, report: &mut Report) -> anyhow::Result<()> {
    let ask = |path, period| json!({"httpGet": {"path": path, "port": PORT_NAME}, "periodSeconds": period, "timeoutSeconds": 3});
    let mut readiness = ask("/readyz", if takes_calls { 1 } else { 2 });
    if takes_calls {
        readiness["failureThreshold"] = 1.into();
    }
    for (field, variable, ours) in [
        ("livenessProbe", "DOGWATCH_LIVENESS_PROBE", ask("/livez", 10)),
        ("readinessProbe", "DOGWATCH_READINESS_PROBE", readiness),
        ("startupProbe", "DOGWATCH_STARTUP_PROBE", Value::Null),
    ] {
        let own = container[field].clone();
        if own["httpGet"]["port"] == PORT_NAME {
            continue;
        }
        if !own.is_null() {
            let text = for_wrap(own, container).with_context(|| format!("cannot use its {field}"))?;
            put(container, "env", json!({"name": variable, "value": text}))?;
            report.changed(format!("`wrap` runs its {field}"));
        }
        match ours {
            Value::Null => _ = container.as_object_mut().map(|fields| fields.remove(field)),
            ours => container[field] = ours,
        }
    }
    Ok(())
}

/// The probe as JSON, with what the kubelet would look up in the container filled in.
fn for_wrap(mut probe: Value, container: &Value) -> anyhow::Result<String> {
    for path in ["/httpGet/port", "/tcpSocket/port"] {
        if let Some(port) = probe.pointer_mut(path)
            && let Some(named) = items(&container["ports"]).iter().find(|it| it["name"] == *port)
        {
            *port = named["containerPort"].clone();
        }
    }
    for word in probe.pointer_mut("/exec/command").and_then(Value::as_array_mut).into_iter().flatten() {
        if let Some(text) = word.as_str() {
            *word = expand(text, items(&container["env"])).into();
        }
    }
    let text = probe.to_string();
    text.parse::<ContainerProbe>().map_err(|cause| anyhow!(cause))?;
    // The kubelet would expand `$(NAME)` in the variable, and could break the JSON with the value.
    Ok(text.replace('$', "\\u0024"))
}

/// In a probe's command, `$(NAME)` stands for a value that the manifest states, and `$$` for `$`.
fn expand(word: &str, variables: &[Value]) -> String {
    let (mut expanded, mut rest) = (String::new(), word);
    while let Some((before, after)) = rest.split_once('$') {
        let reference = after.strip_prefix('(').and_then(|it| it.split_once(')'));
        let known = reference.and_then(|(name, after)| {
            let variable = variables.iter().rfind(|it| it["name"] == name)?;
            Some((variable["value"].as_str().unwrap_or_default(), after))
        });
        let (text, after) = known.unwrap_or(("$", after.strip_prefix('$').unwrap_or(after)));
        expanded.extend([before, text]);
        rest = after;
    }
    expanded + rest
}
