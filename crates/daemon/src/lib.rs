//! The daemon: reads tor's command line and torrc, takes its directories, and starts the roles.

mod command_line;
#[allow(dead_code)]
mod config;
mod data_directory;
mod logging;
mod pid_file;
mod run;
mod startup;
mod torrc;

pub use startup::start;
