//! Cuts a controller's bytes into commands of bounded size
//! (<https://spec.torproject.org/control-spec/message-format.html>).

use std::io::{self, ErrorKind};
use std::ops::Range;

use tokio::io::{AsyncRead, AsyncReadExt};
use zeroize::{Zeroize, Zeroizing};

/// A command up to this size is never moved in memory, which would leave a copy of its secrets.
pub(super) const SHORT_COMMAND_BYTES: usize = 4096;

pub(super) struct Reader {
    chunk: Zeroizing<Vec<u8>>,
    unread: Range<usize>,
    command: Zeroizing<Vec<u8>>,
}

impl Reader {
    pub(super) fn new() -> Self {
        Self { chunk: vec![0; SHORT_COMMAND_BYTES].into(), unread: 0..0, command: blank() }
    }

    /// The next command, with its line ends and any data. `None` means that it is over `limit`.
    ///
    /// Nothing is lost if the future is dropped.
    pub(super) async fn next(
        &mut self,
        input: &mut (impl AsyncRead + Unpin),
        limit: usize,
    ) -> io::Result<Option<Zeroizing<Vec<u8>>>> {
        loop {
            if self.unread.is_empty() {
                self.unread = 0..input.read(&mut self.chunk).await?;
            }
            let unread = &mut self.chunk[self.unread.clone()];
            let Some(piece) = unread.split_inclusive_mut(|&byte| byte == b'\n').next() else {
                return Err(ErrorKind::UnexpectedEof.into());
            };
            if self.command.len() + piece.len() > limit {
                return Ok(None);
            }
            self.command.extend_from_slice(piece);
            self.unread.start += piece.len();
            piece.zeroize();
            if is_complete(&self.command) {
                return Ok(Some(std::mem::replace(&mut self.command, blank())));
            }
        }
    }
}

fn blank() -> Zeroizing<Vec<u8>> {
    Vec::with_capacity(SHORT_COMMAND_BYTES).into()
}

/// A command that starts with `+` runs on to a line that holds only a dot.
fn is_complete(command: &[u8]) -> bool {
    if command.starts_with(b"+") {
        command.ends_with(b"\n.\r\n") || command.ends_with(b"\n.\n")
    } else {
        command.ends_with(b"\n")
    }
}
