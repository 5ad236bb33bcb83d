//! `DOGWATCH_*` variables that no flag reads. A misspelt one must not pass for its default.

use anyhow::anyhow;
use clap::{Args, Command};

use super::{ReplicaFlags, WrapFlags};

/// As [`check`], for this process.
pub fn check_environment() -> anyhow::Result<Vec<String>> {
    let text = |text: std::ffi::OsString| text.to_string_lossy().into_owned();
    check(std::env::vars_os().map(|(name, value)| (text(name), text(value))))
}

/// Refuses a variable that is close to a known one, and returns the other unknown ones.
pub fn check(variables: impl IntoIterator<Item = (String, String)>) -> anyhow::Result<Vec<String>> {
    let commands = [ReplicaFlags::augment_args, WrapFlags::augment_args].map(|flags| flags(Command::new("")));
    let known: Vec<_> = commands
        .iter()
        .flat_map(Command::get_arguments)
        .filter_map(|flag| flag.get_env()?.to_str())
        .collect();
    let refusal = |(name, meant)| anyhow!("there is no variable {name:?}; is {meant} meant?");
    dogwatch::settings::typos::unknown(variables, &known).map_err(refusal)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn checked(name: &str, value: &str) -> Result<Vec<String>, String> {
        check([(name.to_owned(), value.to_owned())]).map_err(|error| error.to_string())
    }

    #[test]
    fn a_slip_is_refused_with_the_name_that_was_meant() {
        for typo in [
            "CULL_DRYRUN",
            "CULLING_DRY_RUN",
            "DRY_RUN",
            "DRYRUN",
            "DRY_RUN_CULL",
            "CULL-DRY-RUN",
            "CULL_DRY_RUN ",
        ] {
            let refusal = checked(&format!("DOGWATCH_{typo}"), "true").unwrap_err();
            assert!(refusal.contains("is DOGWATCH_CULL_DRY_RUN meant"), "{refusal}");
        }
        for (typo, meant) in
            [("dogwatch_ring", "DOGWATCH_RING "), ("DOGWATCH_NAMESPACES", "DOGWATCH_NAMESPACE ")]
        {
            assert!(checked(typo, "a").unwrap_err().contains(meant), "{typo}");
        }
    }

    #[test]
    fn other_unknown_names_are_returned() {
        for name in ["DOGWATCH_TOOLS", "DOGWATCH_TEAM", "DOGWATCH_VERSION", "DOGWATCH_METRICS_PORT"] {
            assert_eq!(checked(name, "1"), Ok(vec![name.to_owned()]));
        }
    }

    #[test]
    fn what_kubernetes_injects_and_what_is_empty_are_no_mistake() {
        for service in ["DOGWATCH", "DOGWATCH_ADMIN", "DOGWATCH_LOG"] {
            for (suffix, value) in [
                ("PORT", "tcp://10.0.0.1:8080"),
                ("SERVICE_HOST", "10.0.0.1"),
                ("SERVICE_PORT", "8080"),
                ("SERVICE_PORT_ADMIN", "8080"),
                ("PORT_8080_TCP", "tcp://10.0.0.1:8080"),
                ("PORT_8080_TCP_PORT", "8080"),
                ("PORT_8080_TCP_ADDR", "10.0.0.1"),
            ] {
                assert_eq!(checked(&format!("{service}_{suffix}"), value), Ok(Vec::new()), "{suffix}");
            }
        }
        assert_eq!(checked("DOGWATCH_CULL_DRYRUN", " "), Ok(Vec::new()));
        assert_eq!(checked("DOGWATCH_CULL_DRY_RUN", "true"), Ok(Vec::new()));
    }
}
