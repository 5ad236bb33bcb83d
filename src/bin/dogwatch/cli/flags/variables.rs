//! Parsing a command line whose flags can also come from variables.

use std::ffi::OsString;
use std::path::Path;

use clap::error::{ContextKind, ContextValue};
use clap::{Command, CommandFactory, FromArgMatches};

/// Parses this process's arguments, or exits with status 2 and the reason.
pub fn parse<T: CommandFactory + FromArgMatches>() -> T {
    let mut command = T::command().mut_subcommands(|command| command.mut_args(ignore_empty_variable));
    let mut words: Vec<_> = std::env::args_os().collect();
    if words.first().and_then(|program| Path::new(program).file_stem()) == Some("kubectl-dogwatch".as_ref()) {
        command = command.bin_name("kubectl dogwatch");
    }
    put_command_first(&mut words, &command);
    let matches = command.try_get_matches_from_mut(words);
    matches.and_then(|matches| T::from_arg_matches(&matches)).unwrap_or_else(|mut error| {
        if let Some(variable) = variable_to_blame(&command, &error) {
            let tip = format!("the value comes from {}", variable.display());
            error.insert(ContextKind::Suggested, ContextValue::StyledStrs(vec![tip.into()]));
        }
        error.exit()
    })
}

/// Parses flags that are meant for another process. The error is clap's first line.
pub fn parse_words<T: FromArgMatches>(command: Command, words: &[String]) -> anyhow::Result<T> {
    command.try_get_matches_from(words).and_then(|it| T::from_arg_matches(&it)).map_err(|error| {
        let message = error.to_string();
        anyhow::anyhow!("{}", message.lines().next().unwrap_or_default().trim_start_matches("error: "))
    })
}

/// People type `-n`, `--context` and `--kubeconfig` before the command, as kubectl allows. clap does not, so
/// the command is moved in front of them.
fn put_command_first(words: &mut [OsString], command: &Command) {
    let is_general = |flag: &str| ["-n", "--namespace", "--context", "--kubeconfig"].contains(&flag);
    let mut at = 1;
    while let Some(word) = words.get(at).and_then(|word| word.to_str()) {
        match word.split_once('=') {
            None if is_general(word) => at += 2,
            Some((flag, _)) if is_general(flag) => at += 1,
            _ if command.find_subcommand(word).is_some() => return words[1..=at].rotate_right(1),
            _ => return,
        }
    }
}

/// Templates often render "not set" as an empty variable, which clap would refuse as a value. So it is ignored.
pub fn ignore_empty_variable(flag: clap::Arg) -> clap::Arg {
    match flag.get_env().and_then(std::env::var_os) {
        Some(value) if value.as_encoded_bytes().trim_ascii().is_empty() => flag.env(None),
        _ => flag.hide_env_values(true),
    }
}

/// The variable that a refused value came from. clap names the flag even if nobody typed it, which sends people
/// looking in the wrong place.
fn variable_to_blame(command: &Command, error: &clap::Error) -> Option<OsString> {
    let ContextValue::String(usage) = error.get(ContextKind::InvalidArg)? else { return None };
    let typed = usage.split([' ', '=', '[']).next()?;
    if std::env::args_os().any(|word| word.to_string_lossy().split('=').next() == Some(typed)) {
        return None;
    }
    let flags = command.get_subcommands().flat_map(Command::get_arguments);
    let mut variables =
        flags.filter(|flag| flag.get_long() == typed.strip_prefix("--")).filter_map(clap::Arg::get_env);
    variables.find(|name| std::env::var_os(name).is_some()).map(OsString::from)
}
