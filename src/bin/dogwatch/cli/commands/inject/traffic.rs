//! Calls that arrive in the operator's pods. On a standby, only an operator under `--webhooks` answers them.

use anyhow::ensure;
use serde_json::Value;

use super::{
    fields::{items, title},
    launch::Launch,
    related::Related,
    report::Report,
};

/// Turns on `--webhooks` if a webhook needs it and it is safe. Returns whether a standby would fail the
/// calls of a webhook all the same.
pub fn serve(
    deployment: &Value,
    container: &Value,
    related: &Related,
    launch: &mut Launch,
    report: &mut Report,
) -> bool {
    let mut obstacle = None;
    for webhook in related.webhooks(deployment) {
        let name = title(webhook.object);
        if let Some(other) = webhook.container.filter(|it| container["name"] != *it) {
            report.warn(format!(
                "{name} calls its container {other}; if that passes calls on to the operator, add `-- --webhooks`"
            ));
            continue;
        }
        if !launch.flags.webhooks && obstacle.is_none() {
            obstacle = launch
                .with_webhooks()
                .and_then(|new| check_election(container, new))
                .map(|new| *launch = new)
                .err();
        }
        match &obstacle {
            None => report.warn(format!(
                "{name} calls the operator, so with --webhooks every replica runs it; keep its leader election on"
            )),
            Some(obstacle) => report.warn(format!("{name} calls the operator, and a standby fails those calls: {obstacle}")),
        }
    }
    for service in related.services(deployment).map(title) {
        report.warn(match launch.flags.webhooks {
            true => format!(
                "{service} selects its pods; a port that only the leader serves is closed on a standby"
            ),
            false => format!(
                "{service} selects its pods; a standby is Ready, but the operator's ports are closed there"
            ),
        });
    }
    obstacle.is_some()
}

/// On a standby, an operator without an election would repeat what the holder does outside Kubernetes. So
/// `--webhooks` is added only if the manifest shows an election.
fn check_election(container: &Value, launch: Launch) -> anyhow::Result<Launch> {
    let words =
        ["command", "args"].into_iter().flat_map(|it| items(&container[it])).filter_map(Value::as_str);
    let variables = items(&container["env"]).iter().flat_map(|it| [&it["name"], &it["value"]]);
    let text: String = words
        .chain(variables.map(|it| it.as_str().unwrap_or("unknown")))
        .flat_map(|word| word.chars().chain([' ']))
        .filter(|it| !"-_\"'".contains(*it))
        .map(|it| it.to_ascii_lowercase())
        .collect();
    let words: Vec<_> = text.split(|it: char| it == '=' || it.is_whitespace()).collect();
    let switches = ["leaderelect", "leaderelection", "enableleaderelection", "leaderelectionenabled"];
    let last_switch = words.windows(2).rfind(|pair| switches.contains(&pair[0]));
    let is_on = last_switch.map(|pair| !["false", "f", "0", "no", "off", "unknown"].contains(&pair[1]));
    ensure!(
        is_on.unwrap_or(launch.flags.election_lease.is_some()),
        "its manifest does not show that leader election is on; if it is, add `-- --webhooks`"
    );
    Ok(launch)
}
