//! Running a command in a network namespace that has only loopback, so that no test can reach
//! the public Tor network or collide with the machine's own ports.

use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketType};

use crate::own_path;

/// The task by which xtask calls itself once it is inside the namespace.
pub const ENTER: &str = "enter-namespace";

/// A command that runs its further arguments in a new namespace, if this user may make one.
pub fn wrapper() -> Result<Option<Command>> {
    let xtask = own_path()?;
    let wrapper = |flags: &[&str]| {
        let mut command = Command::new("unshare");
        command.args(flags).arg(xtask).arg(ENTER);
        command
    };
    let ways = [&["--net"][..], &["--net", "--user", "--map-root-user"]];
    let works =
        |flags: &&[&str]| wrapper(flags).arg("true").output().is_ok_and(|o| o.status.success());
    Ok(ways.into_iter().find(works).map(wrapper))
}

/// Brings loopback up and becomes `command`.
pub fn enter(command: &[String]) -> Result<()> {
    let (program, arguments) = command.split_first().context("no command to run")?;
    raise_loopback().context("cannot bring the loopback interface up")?;
    Err(Command::new(program).args(arguments).exec()).context(format!("cannot run {program}"))
}

/// `ip link set lo up`, by rtnetlink(7), because a minimal Debian has no `ip`.
fn raise_loopback() -> Result<()> {
    const LENGTH: u32 = 32;
    const RTM_SETLINK: u16 = 19;
    const REQUEST_WITH_ACK: u16 = 1 | 4;
    const LOOPBACK_INDEX: u32 = 1;
    const IFF_UP: u32 = 1;

    let sequence_and_sender = [0; 8];
    let family_and_type = [0; 4];
    let request = [
        &LENGTH.to_ne_bytes()[..],
        &RTM_SETLINK.to_ne_bytes(),
        &REQUEST_WITH_ACK.to_ne_bytes(),
        &sequence_and_sender,
        &family_and_type,
        &LOOPBACK_INDEX.to_ne_bytes(),
        // The flags, and then the mask of those to change.
        &IFF_UP.to_ne_bytes(),
        &IFF_UP.to_ne_bytes(),
    ];
    let socket = net::socket(AddressFamily::NETLINK, SocketType::RAW, None)?;
    net::send(&socket, &request.concat(), SendFlags::empty())?;
    let mut reply = [0xff; 64];
    net::recv(&socket, &mut reply, RecvFlags::empty())?;
    let error_code = &reply[16..20];
    ensure!(error_code == [0; 4], "the kernel refused");
    Ok(())
}
