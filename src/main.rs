//! The `dogwatch` command.

mod cli;
mod operator;
mod telemetry;

/// It takes less processor time than glibc's, and gives back the memory of shards that have moved.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    cli::main()
}
