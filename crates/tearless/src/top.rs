//! `tearless top`: a live screen of a daemon's services, and of their clusters
//! (`docs/guide/floods.md`).
//!
//! `history` turns reports into figures for each second, `screen` lays them out, and `graphs` and
//! `tables` draw them. This module has the terminal, the keys and the signals.

mod graphs;
mod history;
mod screen;
mod tables;
#[cfg(test)]
mod tests;

use std::io::{self, IsTerminal};
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::time::{Duration, Instant};
use std::{env, thread};

use anyhow::{Context, Result, ensure};
use ratatui::DefaultTerminal;
use ratatui::crossterm::event::{self, Event, KeyCode, KeyModifiers};
use ratatui::style::{Color, Style};
use tearless_daemon::status::Report;
use tokio::signal::unix::{SignalKind, signal};

use crate::find::WhichDaemon;
use crate::status::feed::Feed;
use screen::Screen;

/// A daemon that is trying its backends may be silent for six seconds.
const PATIENCE: Duration = Duration::from_secs(8);
/// Without a first report there is nothing to show, so a starved daemon gets longer for that.
const FIRST_PATIENCE: Duration = Duration::from_secs(20);
/// How many services the page keys move by.
const PAGE: isize = 10;

/// Show a running daemon's services live: their health, their load, and what limits them
#[derive(clap::Args)]
#[command(after_help = "Up and Down choose a service, m shows more of a cluster's members, and q \
                        quits. Run it as the daemon's user, or as root.")]
pub struct Args {
    #[command(flatten)]
    daemon: WhichDaemon,
}

enum Input {
    Report(Box<Report>),
    /// Why there is no report.
    Absence(String),
    Terminal(Event),
    /// A signal has come, or the terminal has gone.
    Stop,
}

pub fn run(Args { daemon }: Args) -> Result<()> {
    let is_dumb = env::var_os("TERM").is_some_and(|name| name == "dumb");
    ensure!(
        io::stdin().is_terminal() && io::stdout().is_terminal() && !is_dumb,
        "top needs a terminal; without one, use tearless status --watch"
    );
    let feed = Feed::start(daemon);
    let screen = Screen::new(feed.next(FIRST_PATIENCE)?, Instant::now());
    let (inputs, received) = sync_channel(16);
    forward_signals(inputs.clone()).context("cannot catch signals")?;
    forward_reports(feed, inputs.clone());

    // This also has a panic restore the terminal.
    let outcome = ratatui::try_init().and_then(|mut terminal| {
        forward_keys(inputs);
        let outcome = keep_drawing(&mut terminal, screen, &received);
        let _may_have_gone = terminal.show_cursor();
        // If the terminal has gone, dropping this would panic on the attempt to say so.
        std::mem::forget(terminal);
        outcome
    });
    outcome.and(ratatui::try_restore()).context("cannot use the terminal")
}

fn keep_drawing(
    terminal: &mut DefaultTerminal,
    mut screen: Screen,
    inputs: &Receiver<Input>,
) -> io::Result<()> {
    let is_plain = env::var_os("NO_COLOR").is_some_and(|value| !value.is_empty());
    loop {
        terminal.draw(|frame| {
            let area = frame.area();
            screen.draw(frame.buffer_mut());
            if is_plain {
                frame.buffer_mut().set_style(area, Style::new().fg(Color::Reset));
            }
        })?;
        match inputs.recv().unwrap_or(Input::Stop) {
            Input::Report(report) => screen.take(*report, Instant::now()),
            Input::Absence(cause) => screen.note_absence(cause, Instant::now()),
            Input::Terminal(Event::Key(key)) => match key.code {
                KeyCode::Char('q') | KeyCode::Esc => return Ok(()),
                KeyCode::Char('c') if key.modifiers == KeyModifiers::CONTROL => return Ok(()),
                KeyCode::Up | KeyCode::Char('k') => screen.move_choice(-1),
                KeyCode::Down | KeyCode::Char('j') => screen.move_choice(1),
                KeyCode::PageUp => screen.move_choice(-PAGE),
                KeyCode::PageDown => screen.move_choice(PAGE),
                KeyCode::Home => screen.move_choice(isize::MIN),
                KeyCode::End => screen.move_choice(isize::MAX),
                KeyCode::Char('m') => screen.show_more_members(),
                _ => {}
            },
            // The next drawing finds any new size.
            Input::Terminal(_) => {}
            Input::Stop => return Ok(()),
        }
    }
}

fn forward_reports(feed: Feed, inputs: SyncSender<Input>) {
    let next = move || match feed.next(PATIENCE) {
        Ok(report) => Input::Report(report.into()),
        Err(error) => Input::Absence(error.to_string()),
    };
    thread::spawn(move || while inputs.send(next()).is_ok() {});
}

fn forward_keys(inputs: SyncSender<Input>) {
    let next = || event::read().map_or(Input::Stop, Input::Terminal);
    thread::spawn(move || while inputs.send(next()).is_ok() {});
}

/// The signals are caught by the time that this returns, so none leaves the terminal raw.
fn forward_signals(inputs: SyncSender<Input>) -> io::Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build()?;
    let catch = |kind| runtime.block_on(async { signal(kind) });
    let mut hangup = catch(SignalKind::hangup())?;
    let mut interrupt = catch(SignalKind::interrupt())?;
    let mut quit = catch(SignalKind::quit())?;
    let mut terminate = catch(SignalKind::terminate())?;
    thread::spawn(move || {
        runtime.block_on(async {
            tokio::select! {
                _ = hangup.recv() => {}
                _ = interrupt.recv() => {}
                _ = quit.recv() => {}
                _ = terminate.recv() => {}
            }
        });
        let _has_stopped = inputs.send(Input::Stop);
    });
    Ok(())
}
