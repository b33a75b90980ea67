//! The daemon: reads tor's command line and torrc, takes its directories, and starts the roles.

mod command_line;
mod config;
mod data_directory;
mod listen;
mod logging;
mod pid_file;
mod roles;
mod run;
mod startup;
mod torrc;

pub use startup::start;
