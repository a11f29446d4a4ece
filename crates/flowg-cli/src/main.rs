//! The `flowg` program.

/// The compiler makes many small objects, for which the system's allocator is slow.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    flowg_cli::main(std::env::args_os()).into()
}
