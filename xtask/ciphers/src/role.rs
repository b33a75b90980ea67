//! The things that the two ends of a hop do with cells, each of which is measured by itself.

use std::hint::black_box;

use crate::hop::{Hop, RELAY};

/// One end, and what it does with a cell.
#[derive(Clone, Copy)]
#[allow(missing_docs, reason = "the names say it")]
pub enum Role {
    RelayPassForward,
    RelayPassBackward,
    ClientOriginate,
    ClientReceive,
    RelayOriginate,
    RelayReceive,
    ClientPass,
    RelayBatchForward,
    RelayBatchBackward,
}

/// Every role, with the name of its row in a report.
pub const ROLES: [(&str, Role); 9] = [
    ("forward", Role::RelayPassForward),
    ("backward", Role::RelayPassBackward),
    ("originate", Role::ClientOriginate),
    ("receive", Role::ClientReceive),
    ("relay-originate", Role::RelayOriginate),
    ("relay-receive", Role::RelayReceive),
    ("client-pass", Role::ClientPass),
    ("forward-batch", Role::RelayBatchForward),
    ("backward-batch", Role::RelayBatchBackward),
];

impl Role {
    /// Plays this role on `cells`, and calls `mark` just before and just after the work to measure.
    ///
    /// The assertions keep a row from measuring the wrong branch.
    pub fn play<H: Hop>(self, hop: &mut H, cells: &mut [H::Cell], mark: impl FnMut()) {
        match self {
            Self::RelayPassForward => {
                each(cells, mark, |cell| assert!(hop.relay_receive(RELAY, cell).is_none()))
            }
            Self::RelayPassBackward => each(cells, mark, |cell| hop.relay_pass(RELAY, cell)),
            Self::RelayBatchForward => each(cells.as_chunks_mut().0, mark, |cells| {
                assert!(hop.relay_receive_batch(RELAY, cells).is_none());
            }),
            Self::RelayBatchBackward => {
                each(cells.as_chunks_mut().0, mark, |cells| hop.relay_pass_batch(RELAY, cells))
            }
            Self::ClientPass => each(cells, mark, |cell| hop.client_pass(RELAY, cell)),
            Self::ClientOriginate => each(cells, mark, |cell| hop.client_originate(RELAY, cell)),
            Self::RelayOriginate => each(cells, mark, |cell| hop.relay_originate(RELAY, cell)),
            Self::ClientReceive => {
                for cell in &mut *cells {
                    hop.relay_originate(RELAY, cell);
                }
                each(cells, mark, |cell| {
                    hop.client_receive(RELAY, cell).expect("the relay sent this cell")
                })
            }
            Self::RelayReceive => {
                for cell in &mut *cells {
                    hop.client_originate(RELAY, cell);
                }
                each(cells, mark, |cell| {
                    hop.relay_receive(RELAY, cell).expect("the client sent this cell")
                })
            }
        }
    }
}

fn each<C, T>(cells: &mut [C], mut mark: impl FnMut(), mut step: impl FnMut(&mut C) -> T) {
    mark();
    for cell in cells {
        black_box(step(black_box(cell)));
    }
    mark();
}
