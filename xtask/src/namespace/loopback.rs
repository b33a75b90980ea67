//! Brings up the loopback interface of a new network namespace. The tests' packet counter includes
//! this file too.

use anyhow::{Result, ensure};
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketType};

/// `ip link set lo up`, by rtnetlink(7), because a minimal Debian has no `ip`.
pub fn raise() -> Result<()> {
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
