//! The ring's settings as `DOGWATCH_*` variables, which `dogwatch run` reads too.

use super::{Settings, typed, typos};
use crate::Error;

type Apply = fn(Settings, &str) -> Result<Settings, String>;

const VARIABLES: [(&str, Apply); 15] = [
    ("DOGWATCH_RING", |it, text| Ok(Settings { ring: text.into(), ..it })),
    ("DOGWATCH_IDENTITY", |it, text| Ok(it.identity(text))),
    ("DOGWATCH_LEASE_NAMESPACE", |it, text| Ok(it.lease_namespace(text))),
    ("DOGWATCH_SHARDS", |it, text| Ok(it.shards(count(text)?))),
    ("DOGWATCH_LEASE_DURATION", |it, text| Ok(it.lease_duration(typed::duration(text)?))),
    ("DOGWATCH_PERMIT", |it, text| Ok(it.permit(typed::duration(text)?))),
    ("DOGWATCH_STANDBYS", |it, text| Ok(it.standbys(count(text)?))),
    ("DOGWATCH_ZONE", |it, text| Ok(it.zone(text))),
    ("DOGWATCH_NODE", |it, text| Ok(it.node(text))),
    ("DOGWATCH_STATE_DIR", |it, text| Ok(it.state_dir(text))),
    ("DOGWATCH_AUDIT_PERIOD", |it, text| Ok(it.audit_period(typed::duration(text)?))),
    ("DOGWATCH_ADMIN_ADDR", |it, text| Ok(it.admin_addr(typed::socket_address(text)?))),
    // An empty name stays, to be refused: a list with none at all would mean the whole cluster.
    ("DOGWATCH_NAMESPACE", |it, text| Ok(it.namespaces(text.split(',').map(str::trim)))),
    ("DOGWATCH_NAMESPACE_SELECTOR", |it, text| Ok(it.namespace_selector(text))),
    ("DOGWATCH_PREDECESSOR_LEASE", |it, text| {
        let (namespace, name) = text.split_once('/').ok_or("expected NAMESPACE/NAME")?;
        Ok(it.predecessor_lease(namespace.trim(), name.trim()))
    }),
];

fn count<T: std::str::FromStr>(text: &str) -> Result<T, String> {
    text.parse().map_err(|_| format!("{text:?} is not a small whole number"))
}

impl Settings {
    /// The defaults for the ring of this name, overridden by the `DOGWATCH_*` variables that `dogwatch run`
    /// takes for its ring, its scope and its admin port. An empty variable counts as absent.
    ///
    /// ```
    /// let settings = dogwatch::Settings::from_env("my-operator")?;
    /// # Ok::<(), dogwatch::Error>(())
    /// ```
    ///
    /// # Errors
    /// If a value cannot be read, or a variable's name is nearly one of those.
    pub fn from_env(ring: impl Into<String>) -> Result<Self, Error> {
        let text = |text: std::ffi::OsString| text.to_string_lossy().into_owned();
        Self::new(ring)
            .overridden_by(std::env::vars_os().map(|(name, value)| (text(name), text(value))).collect())
    }

    fn overridden_by(mut self, variables: Vec<(String, String)>) -> Result<Self, Error> {
        let unknown = typos::unknown(variables.clone(), &VARIABLES.map(|(name, _)| name));
        let typo = |(variable, meant)| Error::Variable {
            variable,
            problem: format!("there is no such variable; is {meant} meant?"),
        };
        for variable in unknown.map_err(typo)? {
            tracing::warn!(variable, "this variable has no effect on the ring");
        }
        for (variable, text) in variables {
            let Some((_, apply)) = VARIABLES.iter().find(|(name, _)| *name == variable) else { continue };
            let applied = typed::read(Some(&text), |text| apply(self.clone(), text));
            self = applied.map_err(|problem| Error::Variable { variable, problem })?.unwrap_or(self);
        }
        Ok(self)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::secs;

    fn given(variables: &[(&str, &str)]) -> Result<Settings, String> {
        let variables = variables.iter().map(|(name, value)| (format!("DOGWATCH_{name}"), value.to_string()));
        let settings = Settings::new("ring").identity("a").overridden_by(variables.collect());
        settings.and_then(|it| it.check().map(|()| it)).map_err(|error| error.to_string())
    }

    #[test]
    fn variables_work_as_people_type_them() {
        let found = given(&[
            ("RING", "other"),
            ("IDENTITY", " b\n"),
            ("LEASE_NAMESPACE", "operators"),
            ("SHARDS", "\"24\""),
            ("LEASE_DURATION", "1M"),
            ("PERMIT", "3s"),
            ("STANDBYS", "2"),
            ("ZONE", "z"),
            ("NODE", "n"),
            ("STATE_DIR", "/run/ring"),
            ("AUDIT_PERIOD", "'90s'"),
            ("ADMIN_ADDR", ":9090"),
            ("NAMESPACE", "b, a"),
            ("NAMESPACE_SELECTOR", " "),
            ("PREDECESSOR_LEASE", "old/leader"),
            ("PORT", "tcp://10.0.0.1:8080"),
            ("TEAM", "x"),
        ]);
        let expected = (Settings::new("other").identity("b").lease_namespace("operators").shards(24))
            .lease_duration(secs(60))
            .permit(secs(3))
            .standbys(2)
            .zone("z")
            .node("n")
            .state_dir("/run/ring")
            .audit_period(secs(90))
            .admin_addr(([0, 0, 0, 0], 9090).into())
            .namespaces(["a", "b"])
            .predecessor_lease("old", "leader");
        assert_eq!(format!("{:?}", found.unwrap()), format!("{expected:?}"));
    }

    #[test]
    fn a_slip_or_a_bad_value_is_refused_by_name() {
        for (name, value, expected) in [
            (
                "NAMESPACES",
                "a",
                "DOGWATCH_NAMESPACES: there is no such variable; is DOGWATCH_NAMESPACE meant?",
            ),
            ("NAMESPACE", ",", "invalid namespace: \"\""),
            ("LEASE_DURATION", "30", "DOGWATCH_LEASE_DURATION: \"30\" is not a duration"),
            ("SHARDS", "many", "DOGWATCH_SHARDS: \"many\" is not"),
            ("ADMIN_ADDR", "8080", "DOGWATCH_ADMIN_ADDR: expected an address"),
            ("PREDECESSOR_LEASE", "leader", "DOGWATCH_PREDECESSOR_LEASE: expected NAMESPACE/NAME"),
        ] {
            let message = given(&[(name, value)]).unwrap_err();
            assert!(message.starts_with(expected), "{message}");
        }
    }
}
