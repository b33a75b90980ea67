//! The introduction point: finds a service's circuit for each request (rend-spec-v3, 3.1 and 3.2).

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use tearless_host::{Bandwidth, Throttle, lock};
use tearless_proto::Params;
use tearless_proto::onion::{RateLimit, Sealed};
use tokio::sync::mpsc;

/// The requests that may wait for a service. Refusing more keeps a flood from filling its circuit,
/// which would cost it the circuit.
const MAX_WAITING: usize = 1024;

/// The status in INTRODUCE_ACK.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Status {
    PassedOn = 0,
    /// Also the answer when over a limit, as in tor.
    UnknownService = 1,
    BadFormat = 2,
}

struct Point {
    requests: mpsc::Sender<Vec<u8>>,
    limit: Option<Throttle>,
}

/// The services that wait here, by authentication key.
#[derive(Clone, Default)]
pub struct Points(Arc<Mutex<HashMap<[u8; 32], Point>>>);

/// The requests for one service's circuit. They end if a later circuit takes its key.
pub(crate) struct Requests {
    pub(crate) receiver: mpsc::Receiver<Vec<u8>>,
    auth_key: [u8; 32],
    points: Points,
}

impl Points {
    /// Without a `limit` from the service, the consensus decides.
    pub(crate) fn establish(
        &self,
        auth_key: [u8; 32],
        limit: Option<RateLimit>,
        params: &Params,
    ) -> Requests {
        let param = |name, default| {
            params.get(&format!("HiddenServiceEnableIntroDoS{name}"), default, 0..=u32::MAX).into()
        };
        let limit = limit.or_else(|| {
            (param("Defense", 0) != 0u64).then(|| RateLimit {
                per_second: param("RatePerSec", 25),
                burst: param("BurstPerSec", 200),
            })
        });
        let limit = limit.filter(|limit| limit.per_second != 0 && limit.burst != 0);
        let limit = limit
            .map(|limit| Throttle::new(Bandwidth { rate: limit.per_second, burst: limit.burst }));
        let (requests, receiver) = mpsc::channel(MAX_WAITING);
        lock(&self.0).insert(auth_key, Point { requests, limit });
        Requests { receiver, auth_key, points: self.clone() }
    }

    /// Takes a request as if a circuit had brought it, and returns whether it is passed on.
    pub fn pass_on(&self, body: &[u8]) -> bool {
        self.introduce(body) == Status::PassedOn
    }

    pub(crate) fn introduce(&self, body: &[u8]) -> Status {
        let Ok(request) = Sealed::parse(body) else { return Status::BadFormat };
        let passed = lock(&self.0).get(request.auth_key()).is_some_and(|point| {
            point.limit.as_ref().is_none_or(Throttle::try_take_one)
                && point.requests.try_send(body.to_vec()).is_ok()
        });
        if passed { Status::PassedOn } else { Status::UnknownService }
    }
}

impl Drop for Requests {
    fn drop(&mut self) {
        self.receiver.close();
        let mut points = lock(&self.points.0);
        if points.get(&self.auth_key).is_some_and(|point| point.requests.is_closed()) {
            points.remove(&self.auth_key);
        }
    }
}
