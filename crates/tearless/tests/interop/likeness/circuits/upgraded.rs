//! Shows that stock tor can make the very sequence of an upgraded visit that earns passes, by
//! having a stock client and a stock service act it out with one ordinary stream.

use std::io::{Read, Write};
use std::sync::mpsc::{self, Receiver};

use tearless_lab::{Endpoint, Server, Socket};

use super::Side;
use crate::likeness::trace::{CLIENT_JOINED, FOUR_HOPS};
use crate::likeness::watched::Watched;
use crate::likeness::{ROUND, holds_within, repeat_until};

/// The port of each service that leads to the [`Backend`].
pub(super) const PORT: u16 = 81;
/// The data in a cell between two stock ends.
const CELL_BYTES: usize = 498;

/// A server whose connections the test holds.
pub(super) struct Backend {
    pub(super) server: Server,
    connections: Receiver<Socket>,
}

impl Backend {
    pub(super) fn start() -> Self {
        let (accept, connections) = mpsc::channel();
        let server = Server::start(Endpoint::Tcp(0), move |socket| drop(accept.send(socket)));
        Self { server: server.unwrap(), connections }
    }

    /// Makes a new connection of `side` to its own service carry these `runs` of cells, the first
    /// from the client. Returns both ends, since closing them would add a cell.
    fn act_out(&self, side: &Side, runs: &[usize]) -> Option<[Socket; 2]> {
        // BEGIN and CONNECTED are the first cell each way.
        let bytes = |turn: usize| vec![0; (runs[turn] - usize::from(turn < 2)) * CELL_BYTES];
        // An earlier round may have been given up before its connection came.
        self.connections.try_iter().for_each(drop);
        let mut application = side.client.request(&side.address, PORT, &bytes(0));
        let backend = self.connections.recv_timeout(ROUND).ok()?;
        backend.set_read_timeout(Some(ROUND)).ok()?;
        (&backend).read_exact(&mut bytes(0)).ok()?;
        (&backend).write_all(&bytes(1)).ok()?;
        application.read_exact(&mut [0; 8]).ok()?;
        application.read_exact(&mut bytes(1)).ok()?;
        let ends = [application, backend];
        for turn in 2..runs.len() {
            (&ends[turn % 2]).write_all(&bytes(turn)).ok()?;
            (&ends[1 - turn % 2]).read_exact(&mut bytes(turn)).ok()?;
        }
        Some(ends)
    }
}

impl Watched {
    /// The runs of cells that follow `opening`, on each circuit that has it.
    fn runs_after(&self, opening: &str) -> Vec<(u32, Vec<usize>)> {
        let traces = self.traces();
        traces.iter().filter_map(|trace| Some((trace.id, trace.runs_after(opening)?))).collect()
    }
}

impl Side {
    /// Whether both its guards have seen a connection with exactly these runs.
    fn has_carried(&self, runs: &[usize]) -> bool {
        let after_rendezvous1 = [&[1], runs].concat();
        self.client.runs_after(CLIENT_JOINED).iter().any(|(_, seen)| seen == runs)
            && self.service.runs_after(FOUR_HOPS).iter().any(|(_, seen)| *seen == after_rendezvous1)
    }

    /// Visits its own service, earns passes, and returns what the client's guard saw of that.
    fn visit_and_earn(&self) -> Option<Vec<usize>> {
        let earned = || self.client.daemon.log().matches("Earned 30 passes").count();
        let batches = earned();
        let earlier = self.client.runs_after(CLIENT_JOINED);
        if !self.client.visit(&self.address) || !holds_within(ROUND, || earned() > batches) {
            return None;
        }
        // A rendezvous circuit that went unused has no run of inbound cells after its opening.
        let mut circuits = self.client.runs_after(CLIENT_JOINED).into_iter();
        let is_new = |id: u32| earlier.iter().all(|(old, _)| *old != id);
        circuits.find(|(id, runs)| is_new(*id) && runs.len() > 2).map(|(_, runs)| runs)
    }
}

pub(super) fn compare(stock: &Side, ours: &Side, backend: &Backend) {
    // Each round has a visit of its own, in case crossing cells have given one a freak shape.
    repeat_until("stock tor repeat an upgraded visit that earns passes", || {
        let runs = ours.visit_and_earn().unwrap_or_default();
        println!("An upgraded visit that earns passes has these runs of cells: {runs:?}");
        let is_repeated =
            |_| backend.act_out(stock, &runs).is_some_and(|_ends| stock.has_carried(&runs));
        matches!(runs[..], [6..=8, 4..=12, ..])
            && ours.has_carried(&runs)
            && (0..4).any(is_repeated)
    });
    assert!(ours.client.daemon.log().contains("hs-ntor+ML-KEM/CGO-256"));
}
