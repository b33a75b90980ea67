//! A service, and the steps that a client takes with it.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use rand::SeedableRng;
use rand::rngs::StdRng;
use tearless_pass::{
    Batch, EXTENSION_LEN, Earned, KeyRing, Policy, PublishedKeys, Reassembly, Rejection, Reply,
    Request, ServiceId,
};

pub const SERVICE: ServiceId = ServiceId([1; 32]);
pub const REQUEST: &[&[u8]] = &[&[2; 55], &[3; 32], &[4; 290]];
pub const DAY: u64 = 24;

/// The time so many hours into the test.
pub fn hour(hours: u64) -> SystemTime {
    UNIX_EPOCH + Duration::from_secs(1_800_000_000 + 3600 * hours)
}

pub struct Service {
    pub id: ServiceId,
    pub ring: KeyRing,
    pub now: SystemTime,
    pub rng: StdRng,
}

impl Service {
    pub fn new() -> Self {
        Self::with(SERVICE, Policy::default(), 1)
    }

    pub fn with(id: ServiceId, policy: Policy, seed: u64) -> Self {
        let ring = KeyRing::new(id, policy);
        let rng = StdRng::seed_from_u64(seed);
        let mut service = Self { id, ring, now: hour(0), rng };
        service.run_until(0);
        service
    }

    /// Returns whether the keys changed.
    pub fn run_until(&mut self, hours: u64) -> bool {
        self.now = hour(hours);
        self.ring.maintain(self.now, &mut self.rng)
    }

    pub fn rotate(&mut self) {
        self.ring.rotate(self.now, &mut self.rng);
    }

    /// Its keys, as a client reads them from the descriptor.
    pub fn keys(&self) -> PublishedKeys {
        PublishedKeys::parse(self.ring.published(self.now).encode()).unwrap()
    }

    pub fn batch(&mut self, count: usize) -> Batch {
        Batch::new(self.id, &self.keys(), count, self.now, &mut self.rng).unwrap()
    }

    pub fn reply(&mut self, request: &Request) -> Reply {
        let issued = self.ring.issue(request, self.now, &mut self.rng);
        issued.map_or_else(Reply::Refused, Reply::Issued)
    }

    /// Issues a batch, with both messages going over the wire.
    pub fn earn(&mut self, count: usize) -> Earned {
        let batch = self.batch(count);
        let reply = self.reply(&read_request(&batch.request().encode()));
        let Reply::Issued(evaluations) = read_reply(&reply.encode()) else { panic!("{reply:?}") };
        batch.finish(&evaluations).unwrap()
    }

    /// Earns one pass and presents it for [`REQUEST`].
    pub fn extension(&mut self) -> [u8; EXTENSION_LEN] {
        self.earn(1).passes.remove(0).present(REQUEST)
    }

    pub fn redeem(&self, extension: &[u8], request: &[&[u8]]) -> Result<(), Rejection> {
        self.ring.record(self.ring.screen(extension, self.now)?.verify(request)?).map(drop)
    }
}

pub fn read_request(bodies: &[Vec<u8>]) -> Request {
    let mut reassembly = Reassembly::default();
    bodies.iter().find_map(|body| reassembly.request(body).unwrap()).unwrap()
}

pub fn read_reply(bodies: &[Vec<u8>]) -> Reply {
    let mut reassembly = Reassembly::default();
    bodies.iter().find_map(|body| reassembly.reply(body).unwrap()).unwrap()
}

/// The only fragment of a short message.
pub fn fragment(whole: &[u8]) -> Vec<u8> {
    [&(whole.len() as u16).to_be_bytes()[..], &[0, 0], whole].concat()
}
