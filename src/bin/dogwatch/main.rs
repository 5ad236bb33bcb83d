//! The `dogwatch` command.

mod cli;
mod memory;
mod operator;
mod telemetry;

fn main() -> std::process::ExitCode {
    cli::main()
}
