//! The introduction point: finds a service's circuit for each request
//! (<https://spec.torproject.org/rend-spec/introduction-protocol.html>).
//!
//! INTRODUCE2 has no flow control. As in tor, a request within the rate limit is always passed on,
//! and a service that cannot take them as fast as they come loses its circuit at the queue limit.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use tearless_host::lock;
use tearless_proto::Params;
use tearless_proto::onion::{RateLimit, Sealed};
use tokio::sync::mpsc;
use tokio::time::Instant;

use crate::dos::{Allowance, Bucket};

/// The requests that may wait for the task of a service's circuit to run. That task never waits
/// for its link, so the circuit's queue limit is what a flood meets.
const MAX_WAITING: usize = 10_000;

/// The status in INTRODUCE_ACK.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Status {
    PassedOn = 0,
    /// No service has that key. As in tor, this is also the answer to a request over the rate
    /// limit.
    UnknownService = 1,
    BadFormat = 2,
}

struct IntroductionPoint {
    requests: mpsc::Sender<Vec<u8>>,
    /// What the service asked for, if it did not leave that to the consensus.
    limit: Option<RateLimit>,
    bucket: Bucket,
}

struct State {
    by_auth_key: HashMap<[u8; 32], IntroductionPoint>,
    consensus_allowance: Option<Allowance>,
    started: Instant,
}

/// The services that wait here.
#[derive(Clone)]
pub struct IntroductionPoints(Arc<Mutex<State>>);

/// The requests for one service's circuit. They end if a later circuit takes its key.
pub(crate) struct Requests {
    pub(crate) receiver: mpsc::Receiver<Vec<u8>>,
    auth_key: [u8; 32],
    points: IntroductionPoints,
}

impl IntroductionPoints {
    pub(crate) fn new() -> Self {
        let state = State {
            by_auth_key: HashMap::new(),
            consensus_allowance: None,
            started: Instant::now(),
        };
        Self(Arc::new(Mutex::new(state)))
    }

    /// Sets the limit of the services that ask for none.
    pub(crate) fn follow_consensus(&self, params: &Params) {
        let param = |name, default| {
            params.get(&format!("HiddenServiceEnableIntroDoS{name}"), default, 0..=u32::MAX).into()
        };
        lock(&self.0).consensus_allowance = (param("Defense", 0) != 0u64).then(|| Allowance {
            per_second: param("RatePerSec", 25),
            burst: param("BurstPerSec", 200),
        });
    }

    pub(crate) fn establish(&self, auth_key: [u8; 32], limit: Option<RateLimit>) -> Requests {
        let (requests, receiver) = mpsc::channel(MAX_WAITING);
        let point = IntroductionPoint { requests, limit, bucket: Bucket::default() };
        lock(&self.0).by_auth_key.insert(auth_key, point);
        Requests { receiver, auth_key, points: self.clone() }
    }

    /// Takes a request as if a circuit had brought it, and returns whether it is passed on.
    #[cfg(any(test, feature = "back-doors"))]
    pub fn pass_on(&self, body: &[u8]) -> bool {
        self.introduce(body) == Status::PassedOn
    }

    pub(crate) fn introduce(&self, body: &[u8]) -> Status {
        let Ok(request) = Sealed::parse(body) else { return Status::BadFormat };
        let state = &mut *lock(&self.0);
        let Some(point) = state.by_auth_key.get_mut(request.auth_key()) else {
            return Status::UnknownService;
        };
        let allowance = match point.limit {
            None => state.consensus_allowance,
            Some(RateLimit { per_second: 0, .. } | RateLimit { burst: 0, .. }) => None,
            Some(RateLimit { per_second, burst }) => Some(Allowance { per_second, burst }),
        };
        // The request that takes the last token is refused, so a flood gets one less than the rate.
        let second = state.started.elapsed().as_secs();
        let passed = allowance.is_none_or(|allowance| point.bucket.take(allowance, second))
            && point.requests.try_send(body.to_vec()).is_ok();
        if passed { Status::PassedOn } else { Status::UnknownService }
    }
}

impl Drop for Requests {
    fn drop(&mut self) {
        self.receiver.close();
        let points = &mut lock(&self.points.0).by_auth_key;
        if points.get(&self.auth_key).is_some_and(|point| point.requests.is_closed()) {
            points.remove(&self.auth_key);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn the_consensus_limits_only_the_services_that_ask_for_nothing() {
        let points = IntroductionPoints::new();
        let unlimited = RateLimit { per_second: 0, burst: 0 };
        let _circuits =
            [points.establish([1; 32], None), points.establish([2; 32], Some(unlimited))];
        let passed = |key| {
            let request = [&[0; 20][..], &[2, 0, 32], &[key; 32], &[0; 200]].concat();
            (0..300).filter(|_| points.pass_on(&request)).count()
        };
        assert_eq!(passed(1), 300);
        points.follow_consensus(&Params::from_iter([("HiddenServiceEnableIntroDoSDefense", 1)]));
        assert_eq!([passed(1), passed(2)], [199, 300]);
        tokio::time::advance(Duration::from_millis(900)).await;
        assert_eq!(passed(1), 0);
        tokio::time::advance(Duration::from_millis(100)).await;
        assert_eq!(passed(1), 24);
    }
}
