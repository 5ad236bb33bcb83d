//! The manual and the completions keep up with the flags.

use std::path::Path;

use crate::common::dogwatch;
use crate::support::{Ran, finish};

async fn run(arguments: &[&str]) -> Ran {
    let mut command = dogwatch();
    command.args(arguments);
    finish(command).await.exits(0)
}

fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|character: char| !character.is_ascii_alphanumeric() && !"-_".contains(character))
}

#[tokio::test]
async fn every_flag_of_every_command_is_in_the_manual() {
    let pages = std::fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("docs")).unwrap();
    let manual: String =
        pages.filter_map(|page| std::fs::read_to_string(page.unwrap().path()).ok()).collect();
    let mut missing = Vec::new();
    for command in
        "run wrap inject status explain sessions pause resume drain doctor plan hand-back bundle crds demo"
            .split(' ')
    {
        let help = run(&[command, "--help"]).await.stdout;
        let flags: Vec<_> =
            words(&help).filter(|word| word.starts_with("--") && !["--", "--help"].contains(word)).collect();
        assert!(!flags.is_empty(), "{help}");
        let undocumented = flags.into_iter().filter(|flag| words(&manual).all(|word| word != *flag));
        missing.extend(undocumented.map(|flag| format!("{command} {flag}")));
    }
    assert!(missing.is_empty(), "docs/ does not mention {missing:?}");
}

#[tokio::test]
async fn bash_completes_commands_and_flags() {
    let script = run(&["completions", "bash"]).await.stdout;
    let mut bash = std::process::Command::new("bash");
    bash.args(["--norc", "-s"]);
    let session = "\nCOMP_WORDS=(dogwatch drain --un); COMP_CWORD=2; _dogwatch dogwatch --un drain; echo \"${COMPREPLY[@]}\"";
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, script + session).unwrap();
    bash.stdin(file.reopen().unwrap());
    assert_eq!(finish(bash).await.exits(0).stdout, "--undo\n");
}
