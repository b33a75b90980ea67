//! The little of the control protocol by which the lab watches either daemon
//! (<https://spec.torproject.org/control-spec/replies.html>).

use std::io::{BufRead, BufReader, Write};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use socket2::Socket;

pub(super) struct Controller {
    connection: BufReader<Socket>,
    has_uploaded: bool,
}

impl Controller {
    /// Takes over a connection to a port that wants no password.
    pub(super) fn open(socket: Socket, timeout: Duration) -> Result<Self> {
        socket.set_read_timeout(Some(timeout))?;
        let mut controller = Self { connection: BufReader::new(socket), has_uploaded: false };
        controller.ask("AUTHENTICATE")?;
        Ok(controller)
    }

    pub(super) fn watch_uploads(&mut self) -> Result<()> {
        self.ask("SETEVENTS HS_DESC").map(drop)
    }

    pub(super) fn wait_for_upload(&mut self) -> Result<()> {
        while !self.has_uploaded {
            self.line().context("the service reported no upload")?;
        }
        Ok(())
    }

    pub(super) fn is_bootstrapped(&mut self) -> Result<bool> {
        let reply = self.ask("GETINFO status/bootstrap-phase")?;
        Ok(reply.iter().any(|line| line.contains(" PROGRESS=100 ")))
    }

    /// The fingerprint of the first hop of each circuit that goes further.
    pub(super) fn first_hops(&mut self) -> Result<Vec<String>> {
        Ok(self.ask("GETINFO circuit-status")?.iter().filter_map(|line| first_hop(line)).collect())
    }

    fn ask(&mut self, command: &str) -> Result<Vec<String>> {
        self.connection.get_mut().write_all(format!("{command}\r\n").as_bytes())?;
        let mut reply = Vec::new();
        let mut in_data = false;
        loop {
            let line = self.line().with_context(|| format!("no answer to {command}"))?;
            match line.split_at_checked(3) {
                _ if in_data => in_data = line != ".",
                Some((_, rest)) if rest.starts_with('+') => in_data = true,
                Some((code, rest)) if rest.starts_with(' ') && code != "650" => {
                    ensure!(code == "250", "{command} was answered with {line:?}");
                    return Ok(reply);
                }
                _ => {}
            }
            reply.push(line);
        }
    }

    fn line(&mut self) -> Result<String> {
        let mut line = String::new();
        ensure!(self.connection.read_line(&mut line)? > 0, "the control port closed");
        self.has_uploaded |= line.starts_with("650 HS_DESC UPLOADED ");
        Ok(line.trim_end().to_owned())
    }
}

fn first_hop(circuit: &str) -> Option<String> {
    let path = circuit.split(' ').find_map(|word| word.strip_prefix('$'))?;
    Some(path.split_once(',')?.0.get(..40)?.to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_circuit_of_several_hops_shows_a_guard() {
        let [a, b] = ["A", "B"].map(|digit| digit.repeat(40));
        assert_eq!(
            first_hop(&format!("7 BUILT ${a}~one,${b}~two PURPOSE=GENERAL")),
            Some(a.clone())
        );
        assert_eq!(
            first_hop(&format!("8 BUILT ${a}~one BUILD_FLAGS=ONEHOP_TUNNEL,IS_INTERNAL")),
            None
        );
        assert_eq!(first_hop("9 LAUNCHED"), None);
    }
}
