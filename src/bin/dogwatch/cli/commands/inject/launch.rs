//! The command line that starts a container's operator under `wrap`.

use anyhow::{anyhow, ensure};
use clap::{Args, Command};
use dogwatch::objects::names::{digest, is_label};

use crate::cli::flags::{WrapFlags, variables};

pub const INIT_CONTAINER: &str = "dogwatch-install";
pub const BIN_VOLUME: &str = "dogwatch-bin";
pub const BIN_DIR: &str = "/var/run/dogwatch/bin";
pub const PORT_NAME: &str = "dogwatch";
pub const PROGRAM: &str = "/var/run/dogwatch/bin/dogwatch";
pub const STATE_DIR: &str = "/var/run/dogwatch/state";
pub const REAL_ACCOUNT_DIR: &str = "/var/run/dogwatch/account";

pub struct Launch {
    /// The flags of `wrap`, as they are written.
    words: Vec<String>,
    pub flags: WrapFlags,
    /// The operator's `command`.
    operator: Vec<String>,
    arguments: Vec<String>,
}

/// The flags of `wrap` and the operator's own command, in one that may have been wrapped before.
pub fn take_apart(command: &[String]) -> (&[String], &[String]) {
    match (command, command.iter().position(|word| word == "--")) {
        ([program, ..], Some(end @ 2..)) if program == PROGRAM => (&command[2..end], &command[end + 1..]),
        _ => (&[], command),
    }
}

/// A JSON array, as `docker inspect` prints it, or plain words.
pub fn parse_command(text: &str) -> anyhow::Result<Vec<String>> {
    let example = r#"give a JSON array such as '["sh", "-c", "exec my-operator"]'"#;
    if text.trim_start().starts_with('[') {
        return serde_json::from_str(text)
            .map_err(|error| anyhow!("cannot read --command ({error}); {example}"));
    }
    ensure!(
        !text.contains(['"', '\'']),
        "--command is not read by a shell, so it cannot have quotes; {example}"
    );
    ensure!(
        text.trim() != "null",
        "--command is null; an image with no entry point runs its Cmd, so give that"
    );
    Ok(text.split_whitespace().map(str::to_owned).collect())
}

impl Launch {
    /// `given` replace the `earlier` flags, but a ring keeps its name: under another it would run beside itself.
    pub fn new(
        deployment: &str,
        earlier: &[String],
        given: &[String],
        operator: &[String],
        arguments: Vec<String>,
    ) -> anyhow::Result<Self> {
        let ring = match earlier.is_empty() {
            true => ring_name(deployment),
            false => parse_flags(earlier)?.member.ring,
        };
        let chosen = if given.is_empty() { earlier } else { given };
        let has = |flag: &str| has_flag(chosen, flag);
        for flag in ["--lease-namespace", "--identity"] {
            ensure!(!has(flag), "{flag} cannot be injected: a replica takes that from its pod");
        }
        let usual =
            [("--ring", &*ring), ("--state-dir", STATE_DIR), ("--service-account-dir", REAL_ACCOUNT_DIR)];
        let usual =
            usual.into_iter().filter(|(flag, _)| !has(flag)).map(|(flag, value)| format!("{flag}={value}"));
        Self::checked(usual.chain(chosen.iter().cloned()).collect(), operator.to_vec(), arguments)
    }

    fn checked(words: Vec<String>, operator: Vec<String>, arguments: Vec<String>) -> anyhow::Result<Self> {
        let flags = parse_flags(&words)?;
        flags.check(&[&*operator, &*arguments].concat())?;
        Ok(Self { words, flags, operator, arguments })
    }

    pub fn with_webhooks(&self) -> anyhow::Result<Self> {
        ensure!(!has_flag(&self.words, "--webhooks"), "--webhooks is turned off");
        let words = [&*self.words, &["--webhooks".into()]].concat();
        Self::checked(words, self.operator.clone(), self.arguments.clone())
    }

    /// The `earlier` flags that are now left out.
    pub fn dropped<'a>(&self, earlier: &'a [String]) -> impl Iterator<Item = &'a str> {
        let flags = earlier.iter().filter(|word| word.starts_with("--"));
        flags.filter_map(|word| word.split('=').next()).filter(|flag| !has_flag(&self.words, flag))
    }

    pub fn command(&self) -> Vec<String> {
        [&[PROGRAM.into(), "wrap".into()], &*self.words, &["--".into()], &*self.operator].concat()
    }
}

fn has_flag(words: &[String], flag: &str) -> bool {
    words.iter().any(|word| word.split('=').next() == Some(flag))
}

fn parse_flags(words: &[String]) -> anyhow::Result<WrapFlags> {
    let command =
        WrapFlags::augment_args(Command::new("wrap").no_binary_name(true)).mut_args(|flag| flag.env(None));
    variables::parse_words(command, words)
        .map_err(|cause| anyhow!("`dogwatch wrap` would refuse its flags: {cause}"))
}

/// This is stored in manifests, and must stay the same from release to release.
fn ring_name(deployment: &str) -> String {
    if is_label(deployment) {
        return deployment.to_owned();
    }
    let start: String = deployment.replace('.', "-").chars().take(54).collect();
    format!("{start}-{}", digest(deployment, 4))
}
