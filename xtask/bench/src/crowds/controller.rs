//! Follows a service's uploads and circuits, by the events at its control port
//! (<https://spec.torproject.org/control-spec/replies.html>).

use std::io::{BufRead, BufReader, Lines, Write};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use tearless_lab::{Endpoint, Socket};

/// The limit on the wait for the port to open, and on any silence afterwards.
const TIMEOUT: Duration = Duration::from_secs(300);
const POLL: Duration = Duration::from_millis(5);

pub(super) struct Controller {
    connection: Socket,
    lines: Lines<BufReader<Socket>>,
}

impl Controller {
    /// Asks for the events of one `kind`, at a port that wants no password and may be about to open.
    pub(super) fn follow(port: &Endpoint, kind: &str) -> Result<Self> {
        let began = Instant::now();
        let mut connection = loop {
            match port.connect() {
                Err(_) if began.elapsed() < TIMEOUT => thread::sleep(POLL),
                outcome => break outcome.context("a service's control port stayed shut")?,
            }
        };
        connection.set_read_timeout(Some(TIMEOUT))?;
        connection.write_all(format!("AUTHENTICATE\r\nSETEVENTS {kind}\r\n").as_bytes())?;
        let lines = BufReader::new(connection.try_clone()?).lines();
        let mut controller = Self { connection, lines };
        for _ in 0..2 {
            let reply = controller.line()?;
            ensure!(reply == "250 OK", "a control port answered {reply:?}");
        }
        Ok(controller)
    }

    /// Waits until directories have taken this many descriptors.
    pub(super) fn wait_for_uploads(mut self, count: usize) -> Result<()> {
        for _ in 0..count {
            while !self.line()?.starts_with("650 HS_DESC UPLOADED ") {}
        }
        Ok(())
    }

    /// Counts the circuits that are launched until `work` is done.
    pub(super) fn count_launches(mut self, work: impl FnOnce() -> Result<()>) -> Result<usize> {
        let mut connection = self.connection.try_clone()?;
        let counting = thread::spawn(move || {
            let mut count = 0;
            loop {
                let line = self.line()?;
                // Events come in order with replies, so none is left behind the answer to QUIT.
                if line.starts_with("250 ") {
                    return Ok(count);
                }
                count += usize::from(line.split(' ').nth(3) == Some("LAUNCHED"));
            }
        });
        work()?;
        connection.write_all(b"QUIT\r\n")?;
        counting.join().expect("it does not panic")
    }

    fn line(&mut self) -> Result<String> {
        self.lines.next().context("a control port closed")?.context("a control port fell silent")
    }
}
