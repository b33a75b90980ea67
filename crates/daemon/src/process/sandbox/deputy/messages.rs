//! What the daemon and its deputy say to each other.
//!
//! A request is four numbers of four bytes: the action, a mode, and the lengths of a path and of a
//! file's contents. Those two follow. The outcome is 0, an `errno` or a refusal, with any open file.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, ErrorKind, IoSlice, IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use rustix::io::retry_on_intr;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};
use zeroize::Zeroizing;

const MAX_PATH_BYTES: usize = 4096;
/// Twice the largest torrc.
const MAX_CONTENTS_BYTES: usize = 8 << 20;
const REFUSED: i32 = -1;
const OUT_OF_REACH: &str = "permission denied; with Sandbox 1, a file that was not configured at the \
                            start takes a restart";

#[derive(PartialEq)]
pub(super) struct Request {
    pub(super) path: PathBuf,
    pub(super) action: Action,
}

#[derive(PartialEq)]
pub(super) enum Action {
    Open,
    Replace { mode: u32, contents: Zeroizing<Vec<u8>> },
    Remove,
}

impl Request {
    pub(super) fn encode(&self) -> io::Result<Zeroizing<Vec<u8>>> {
        let (action, mode, contents): (u32, u32, &[u8]) = match &self.action {
            Action::Open => (0, 0, &[]),
            Action::Replace { mode, contents } => (1, *mode, contents.as_slice()),
            Action::Remove => (2, 0, &[]),
        };
        let path = self.path.as_os_str().as_bytes();
        if path.len() > MAX_PATH_BYTES || contents.len() > MAX_CONTENTS_BYTES {
            return Err(ErrorKind::FileTooLarge.into());
        }
        let head = [action, mode, path.len() as u32, contents.len() as u32].map(u32::to_be_bytes);
        Ok([head.as_flattened(), path, contents].concat().into())
    }

    pub(super) fn read(input: &mut impl Read) -> io::Result<Self> {
        let mut head = [[0; 4]; 4];
        input.read_exact(head.as_flattened_mut())?;
        let [action, mode, path_length, contents_length] = head.map(u32::from_be_bytes);
        let mut take = |length: u32, most: usize| {
            if length as usize > most {
                return Err(io::Error::from(ErrorKind::InvalidData));
            }
            let mut bytes = Zeroizing::new(vec![0; length as usize]);
            input.read_exact(&mut bytes).map(|()| bytes)
        };
        let path = PathBuf::from(OsStr::from_bytes(&take(path_length, MAX_PATH_BYTES)?));
        let action = match (action, mode, contents_length) {
            (0, 0, 0) => Action::Open,
            (1, ..) => {
                Action::Replace { mode, contents: take(contents_length, MAX_CONTENTS_BYTES)? }
            }
            (2, 0, 0) => Action::Remove,
            _ => return Err(ErrorKind::InvalidData.into()),
        };
        Ok(Self { path, action })
    }
}

pub(super) fn send_request(mut socket: &UnixStream, encoded: &[u8]) -> io::Result<()> {
    socket.write_all(encoded)
}

/// `None` is a refusal.
pub(super) fn send_outcome(
    socket: &UnixStream,
    outcome: Option<io::Result<Option<File>>>,
) -> io::Result<()> {
    let (code, file) = match outcome {
        Some(Ok(file)) => (0, file),
        Some(Err(error)) => (error.raw_os_error().unwrap_or(libc::EINVAL), None),
        None => (REFUSED, None),
    };
    let descriptors = Vec::from_iter(file.as_ref().map(File::as_fd));
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut attached = SendAncillaryBuffer::new(&mut space);
    if !descriptors.is_empty() {
        attached.push(SendAncillaryMessage::ScmRights(&descriptors));
    }
    let code = code.to_be_bytes();
    retry_on_intr(|| sendmsg(socket, &[IoSlice::new(&code)], &mut attached, SendFlags::NOSIGNAL))?;
    Ok(())
}

/// The outer error is that of the socket. A file is missing if we have no descriptor left for it.
pub(super) fn receive_outcome(socket: &UnixStream) -> io::Result<io::Result<Option<File>>> {
    let mut code = [0; 4];
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut attached = RecvAncillaryBuffer::new(&mut space);
    let flags = RecvFlags::CMSG_CLOEXEC | RecvFlags::WAITALL;
    let received =
        retry_on_intr(|| recvmsg(socket, &mut [IoSliceMut::new(&mut code)], &mut attached, flags))?;
    if received.bytes != code.len() {
        return Err(ErrorKind::UnexpectedEof.into());
    }
    let file = attached.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next().map(File::from),
        _ => None,
    });
    Ok(match i32::from_be_bytes(code) {
        0 => Ok(file),
        REFUSED => Err(io::Error::new(ErrorKind::PermissionDenied, OUT_OF_REACH)),
        errno => Err(io::Error::from_raw_os_error(errno)),
    })
}
