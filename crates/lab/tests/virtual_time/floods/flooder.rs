//! Hands requests straight to the network's own introduction points, and follows the descriptor.

use std::cell::RefCell;
use std::sync::Arc;
use std::time::Duration;

use rand::seq::IndexedRandom;
use tearless_proto::Target;
use tearless_proto::onion::{Cookie, Credential, IntroduceSealer, Proof, RendezvousPoint, Work};
use tearless_relay::IntroductionPoints;
use tokio::time::{interval, sleep};

use super::site::Site;
use super::stock::Fetched;

const STEPS_A_SECOND: u32 = 25;

#[derive(Clone, Copy)]
pub enum Requests {
    /// Well formed, with no proof. They name a real relay, where nobody waits.
    Plain,
    /// They decrypt, and their proof fails.
    BadProof,
    /// With real proofs of this effort.
    Paid(u32),
}

#[derive(Clone, Copy)]
pub struct Flood {
    pub requests: Requests,
    pub per_second: u32,
}

/// A descriptor, and a key with which to seal requests for each of its points.
pub struct Aim {
    fetched: Arc<Fetched>,
    sealers: Vec<IntroduceSealer>,
}

impl Aim {
    async fn at(site: &Site) -> Self {
        Self::new(Fetched::from_directories(&site.observer.network, site.service.address()).await)
    }

    pub fn new(fetched: Arc<Fetched>) -> Self {
        let points = fetched.descriptor.introduction_points.iter();
        let sealer =
            |point| IntroduceSealer::new(point, &fetched.blinded.subcredential, &mut rand::rng());
        Self { sealers: points.map(|point| sealer(point).unwrap()).collect(), fetched }
    }
}

impl Flood {
    /// Floods `site` for as long as `meanwhile` takes.
    pub async fn during<T>(self, site: &Site, meanwhile: impl Future<Output = T>) -> T {
        let aim = RefCell::new(Aim::at(site).await);
        let follow = async {
            loop {
                sleep(Duration::from_secs(1)).await;
                let newer = Aim::at(site).await;
                if newer.fetched.descriptor.revision > aim.borrow().fetched.descriptor.revision {
                    aim.replace(newer);
                }
            }
        };
        let feed = async {
            let mut steps = interval(Duration::from_secs(1) / STEPS_A_SECOND);
            for step in 0.. {
                steps.tick().await;
                let sent_by = |step: u32| (step * self.per_second).div_ceil(STEPS_A_SECOND);
                for number in sent_by(step)..sent_by(step + 1) {
                    self.requests.send(&aim.borrow(), &site.relays, number as usize);
                }
            }
        };
        tokio::select! {
            outcome = meanwhile => outcome,
            _ = async { tokio::join!(follow, feed) } => unreachable!("a flood has no end of its own"),
        }
    }
}

impl Requests {
    /// Hands one request to the point whose turn it is at this `number`.
    pub fn send(
        self,
        Aim { fetched, sealers }: &Aim,
        relays: &[(Target, IntroductionPoints)],
        number: usize,
    ) {
        let descriptor = &fetched.descriptor;
        let rng = &mut rand::rng();
        let credential = match self {
            Self::Plain => Credential::None,
            Self::BadProof => Credential::Work(Proof {
                effort: 100,
                seed_head: descriptor.defences.pow.unwrap().seed.head(),
                work: Work { nonce: rand::random(), solution: rand::random() },
            }),
            Self::Paid(effort) => fetched.work(effort),
        };
        let nobody_waits_at = &relays.choose(rng).unwrap().0;
        let place = RendezvousPoint {
            specifiers: nobody_waits_at.specifiers.clone(),
            onion_key: nobody_waits_at.onion_key.unwrap(),
            cookie: Cookie::random(rng),
        };
        let index = number % sealers.len();
        let point = descriptor.introduction_points[index].specifiers.identity();
        let (_, points) = relays.iter().find(|(relay, _)| relay.identity() == point).unwrap();
        points.pass_on(&sealers[index].seal(descriptor.offer, &place, credential));
    }
}
