//! The sessions that `explain` and `sessions` show, and what could not be read.

use jiff::Timestamp;
use kube::Client;

use super::discovery;
use super::outcome::describe;
use super::output::{BAD, GOOD, PLAIN, Text, WARN, or_dash, short, styled};
use crate::operator::SessionKind;
use crate::operator::text::report::Explanation;

#[derive(Default)]
pub struct Survey {
    pub sessions: Vec<Explanation>,
    pub unread: Vec<String>,
}

impl Survey {
    /// The sessions of `kinds`, or of every installed kind, in one namespace or in all.
    pub async fn take(
        client: &Client,
        kinds: &[SessionKind],
        namespace: Option<&str>,
        name: Option<&str>,
    ) -> anyhow::Result<Self> {
        let (mut survey, namespaces) = (Self::default(), Vec::from_iter(namespace.map(String::from)));
        for kind in discovery::installed_kinds(client, kinds).await? {
            match (kind.definition().explain)(client, &namespaces).await {
                Ok(found) => survey.sessions.extend(found),
                Err(error) => survey.unread.push(describe(&error)),
            }
        }
        survey.sessions.retain(|session| name.is_none_or(|name| name == session.name));
        match (survey.sessions.is_empty(), namespace, name) {
            // The named session was found. Its user seldom has the right to list the other kind, so that
            // failure is not reported.
            (false, _, Some(_)) => survey.unread.clear(),
            (true, Some(namespace), _) if survey.unread.is_empty() => {
                let missing = name.map(|name| format!("{namespace} has no session named {name}"));
                let unconfirmed = discovery::confirm_empty(client, namespace).await.err();
                survey.unread.extend(unconfirmed.as_ref().map(describe).or(missing));
            }
            _ => {}
        }
        Ok(survey)
    }
}

pub fn title(session: &Explanation) -> String {
    format!("{}/{}", session.kind, session.name)
}

pub fn state(session: &Explanation) -> Text {
    let style = match session.state.as_str() {
        _ if !session.problems.is_empty() => BAD,
        "running" => GOOD,
        _ => PLAIN,
    };
    styled(style, &session.state)
}

/// When the session is due to be stopped, for a table.
pub fn stop(session: &Explanation, now: Timestamp) -> Text {
    match session.stops_at.map(|time| until(time, now)) {
        Some(when) if session.loses_files => styled(WARN, format!("{when}, and its files go")),
        when => or_dash(when),
    }
}

pub fn until(time: Timestamp, now: Timestamp) -> String {
    time.duration_since(now)
        .try_into()
        .map_or("at the next check".into(), |left| format!("in {}", short(left)))
}

pub fn pending(session: &Explanation) -> Option<String> {
    (!session.pending_edits.is_empty())
        .then(|| format!("not in effect: {}", session.pending_edits.join(", ")))
}
