//! Shows that stock tor can make the very sequence of an upgraded visit that earns passes, by
//! having a stock client and a stock service act it out with one ordinary stream.

use std::io::{Read, Write};
use std::sync::mpsc::{self, Receiver};

use tearless_lab::{Endpoint, Server, Socket};

use super::{Side, Watched, repeat_until};
use crate::harness::{PATIENCE, eventually};
use crate::likeness::trace::{CLIENT_JOINED, FOUR_HOPS};

/// The port of each service that leads to the [`Stage`].
pub(super) const PORT: u16 = 81;
/// The data in a cell between two stock ends.
const CELL_BYTES: usize = 498;

/// A backend whose connections the test holds.
pub(super) struct Stage {
    pub(super) server: Server,
    connections: Receiver<Socket>,
}

impl Stage {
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
        let mut application = side.client.daemon.socks().proxy().connect().unwrap();
        application.set_read_timeout(Some(PATIENCE)).unwrap();
        // A SOCKS4a request under a new user name, with optimistic data behind it.
        let names = format!("{}\0{}\0", rand::random::<u64>(), side.address);
        let request =
            [&[4, 1][..], &PORT.to_be_bytes(), &[0, 0, 0, 1], names.as_bytes(), &bytes(0)];
        application.write_all(&request.concat()).unwrap();

        let backend = self.connections.recv_timeout(PATIENCE).unwrap();
        backend.set_read_timeout(Some(PATIENCE)).unwrap();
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
        self.visit(self);
        eventually(|| earned() > batches);
        // A rendezvous circuit that went unused has no run of inbound cells after its opening.
        let mut circuits = self.client.runs_after(CLIENT_JOINED).into_iter();
        let is_new = |id: u32| earlier.iter().all(|(old, _)| *old != id);
        circuits.find(|(id, runs)| is_new(*id) && runs.len() > 2).map(|(_, runs)| runs)
    }
}

pub(super) fn compare(stock: &Side, ours: &Side, stage: &Stage) {
    let mut runs = Vec::new();
    repeat_until("an upgraded visit that the client opens", || {
        runs = ours.visit_and_earn().unwrap_or_default();
        matches!(runs[..], [6..=8, 4..=12, ..]) && ours.has_carried(&runs)
    });
    assert!(ours.client.daemon.log().contains("hs-ntor+ML-KEM/CGO-256"));
    println!("An upgraded visit that earns passes has these runs of cells: {runs:?}");
    repeat_until("stock tor repeat that visit", || {
        stage.act_out(stock, &runs).is_some_and(|_ends| stock.has_carried(&runs))
    });
}
