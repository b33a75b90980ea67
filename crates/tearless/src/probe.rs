//! `tearless probe`.

/// Not written yet
#[derive(clap::Args)]
pub struct Args {}

pub fn run(_: Args) -> std::process::ExitCode {
    eprintln!("tearless: this command is not written yet");
    std::process::ExitCode::FAILURE
}
