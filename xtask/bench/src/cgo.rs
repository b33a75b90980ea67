//! The cost of one cell at one hop, in each role, for our ciphers and Arti's.
//! CGO is specified in <https://spec.torproject.org/proposals/359-cgo-redux.html>.
//!
//! Short batches of every case take turns, so that a busy machine slows all of them alike, and the
//! median batch is reported, so that interruptions drop out.

pub mod tor1;

use std::time::{Duration, Instant};

use rand::Rng;
use tearless_cgo::{CELL_LEN, CodePath, KeySize};
use tearless_ciphers::hop::{self, CALL_CELLS, Hop, KEY_STREAM_LEN};
use tearless_ciphers::role::{ROLES, Role};

use crate::report::{Report, Row};

const BATCH_CELLS: usize = 4 * CALL_CELLS;
const BATCHES: usize = 301;

/// Measures every role with CGO on each code path, with CGO and AES-256, and with tor1.
pub fn run() -> Report {
    let mut keys = [0; KEY_STREAM_LEN];
    rand::rng().fill_bytes(&mut keys);
    let paths: Vec<_> = CodePath::available().collect();
    let ours = |path, size| hop::our_cgo(path, size, &keys);

    let mut pairs = Vec::new();
    add(&mut pairs, "", || ours(paths[0], KeySize::Aes128), || hop::arti_cgo_128(&keys));
    add(&mut pairs, "aes256/", || ours(paths[0], KeySize::Aes256), || hop::arti_cgo_256(&keys));
    for &path in &paths[1..] {
        let prefix = format!("{}/", path.name());
        add(&mut pairs, &prefix, || ours(path, KeySize::Aes128), || hop::arti_cgo_128(&keys));
    }
    add(&mut pairs, "tor1/", || tor1::our_tor1(&keys), || hop::arti_tor1(&keys));

    for _ in 0..BATCHES {
        for pair in &mut pairs {
            pair.ours.sample();
            pair.peer.sample();
        }
    }
    let rows = pairs.into_iter().map(|Pair { name, ours, peer }| {
        Row::new(name, ours.median_per_cell(), peer.median_per_cell(), "ns/cell")
    });
    let method = format!(
        "Counter Galois Onion (CGO), by Degabriele, Melloni, Münch and Stam, encrypts relay cells. \
         Each figure is the time for one cell at one hop, with the key update and wiping, as the \
         median of {BATCHES} interleaved samples of {BATCH_CELLS} cells. Arti's `tor-proto` runs in \
         the same program. Unless a row says otherwise, keys are AES-128, and ours is the `{}` \
         code path. Each call takes one cell, except that in the batch rows ours takes \
         {CALL_CELLS}; Arti has no such call.",
        paths[0].name()
    );
    Report { method, rows: rows.collect() }
}

struct Pair {
    name: String,
    ours: Case,
    peer: Case,
}

fn add<A: Hop + 'static, B: Hop + 'static>(
    pairs: &mut Vec<Pair>,
    prefix: &str,
    ours: impl Fn() -> A,
    peer: impl Fn() -> B,
) {
    pairs.extend(ROLES.map(|(name, role)| Pair {
        name: format!("{prefix}{name}"),
        ours: Case::new(ours(), role),
        peer: Case::new(peer(), role),
    }));
}

/// One implementation in one role.
struct Case {
    batch: Box<dyn FnMut() -> Duration>,
    samples: Vec<Duration>,
}

impl Case {
    fn new<H: Hop + 'static>(mut hop: H, role: Role) -> Self {
        let mut cells: Vec<_> = (0..BATCH_CELLS).map(|_| Box::new([0; CELL_LEN]).into()).collect();
        let batch = Box::new(move || batch(&mut hop, role, &mut cells));
        Self { batch, samples: Vec::with_capacity(BATCHES) }
    }

    fn sample(&mut self) {
        // An untimed batch warms the caches and the branch predictor after the previous case.
        (self.batch)();
        self.samples.push((self.batch)());
    }

    fn median_per_cell(mut self) -> f64 {
        self.samples.sort_unstable();
        self.samples[self.samples.len() / 2].as_nanos() as f64 / BATCH_CELLS as f64
    }
}

/// Times one role on fresh cells.
fn batch<H: Hop>(hop: &mut H, role: Role, cells: &mut [H::Cell]) -> Duration {
    let mut rng = rand::rng();
    for cell in &mut *cells {
        rng.fill_bytes(H::bytes(cell));
    }
    let start = Instant::now();
    let mut marks = [Duration::ZERO; 2];
    role.play(hop, cells, || marks = [marks[1], start.elapsed()]);
    marks[1] - marks[0]
}
