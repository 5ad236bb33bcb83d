//! The `dogwatch` command.

mod cli;
mod operator;
mod telemetry;

/// With glibc's, a sixth of the operator's processor time goes to allocating.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    cli::main()
}
