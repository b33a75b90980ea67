//! Vanguards (<https://spec.torproject.org/vanguards-spec/>). Anyone can make a service build
//! circuits, and with random second hops would soon be one of them and learn its guard. So that hop
//! comes from a small, slow set. With full vanguards the third hop does too.
//!
//! A relay will not extend a circuit to itself or to the hop before it, so a peer who names a
//! vanguard as the last hop rules that vanguard out. If naming other relays ruled out none, the
//! peer could tell the two apart by our timing, and find the vanguards by naming every relay. So
//! each layer splits all relays into secret groups, and has one seat for each group. Naming any
//! relay rules out its group's seat, and shows nothing of who has that seat.

mod named;

use std::path::Path;
use std::sync::Mutex;
use std::time::{SystemTime, UNIX_EPOCH};

use aws_lc_rs::hmac;
use rand::{Rng, RngExt};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tearless_host::lock;
use tearless_proto::RelayIdentity;
use tor_llcrypto::pk::rsa::RsaIdentity;
use tor_netdir::Relay;
use tor_relay_selection::{LowLevelRelayPredicate, RelayUsage};

use crate::rules::RelayRules;
use crate::state_file::{GuardsError, StateFile};
use crate::view::View;
use crate::weights::Position;
pub(crate) use named::NamedGroups;

const FILE_NAME: &str = "tearless-vanguards.json";
const HOUR: u32 = 3600;
const DAY: u32 = 24 * HOUR;
/// For each seat of a layer, how many relays are drawn in search of one from the right group.
const DRAWS: usize = 32;

/// What has happened to a vanguard.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum VanguardChange {
    /// It has been drawn.
    Added,
    /// It has retired, or is no longer fit.
    Removed,
}

type Observer = dyn Fn(RelayIdentity, VanguardChange) + Send + Sync;

/// The layers behind the guard, nearest first.
pub(crate) struct Vanguards {
    layers: Mutex<Vec<Layer>>,
    /// Only full vanguards have a file. As in tor, the single layer of the lite kind is kept in
    /// memory only.
    file: Option<StateFile>,
    pub(crate) observer: Box<Observer>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Layer {
    /// Decides the groups. It lasts as long as the layer, because only a vanguard would stay with
    /// its seat if the groups were drawn again.
    secret: [u8; 32],
    seats: Vec<Option<Member>>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
struct Member {
    rsa: RsaIdentity,
    /// In seconds since 1970.
    retires: u64,
}

/// How large a layer is, and for how many seconds its members serve.
struct LayerRules {
    seats: usize,
    shortest: u32,
    longest: u32,
    /// Whether a lifetime is the longer of two draws.
    favours_long: bool,
}

const FULL: [LayerRules; 2] = [
    LayerRules { seats: 4, shortest: 30 * DAY, longest: 60 * DAY, favours_long: false },
    LayerRules { seats: 6, shortest: HOUR, longest: 48 * HOUR, favours_long: true },
];

impl LayerRules {
    fn lite(view: &View) -> Self {
        let params = view.params();
        let shortest = params.get("guard-hs-l2-lifetime-min", DAY, 1..=u32::MAX);
        Self {
            // The guard and the last hop may each rule one out, and one must be left.
            seats: params.get("guard-hs-l2-number", 4, 3..=19) as usize,
            shortest,
            longest: params.get("guard-hs-l2-lifetime-max", 12 * DAY, shortest..=u32::MAX),
            favours_long: false,
        }
    }

    fn draw_lifetime(&self, rng: &mut impl Rng) -> u64 {
        let mut draw = || rng.random_range(self.shortest..=self.longest);
        u64::from(if self.favours_long { draw().max(draw()) } else { draw() })
    }
}

impl Vanguards {
    pub(crate) fn lite() -> Self {
        Self { layers: vec![Layer::new()].into(), file: None, observer: Box::new(|_, _| {}) }
    }

    /// The full vanguards that are kept in `directory`.
    pub(crate) fn full(directory: &Path) -> Result<Self, GuardsError> {
        let interpret = |state: &Value| <[Layer; 2]>::deserialize(state).ok();
        let (file, layers) = StateFile::open(&directory.join(FILE_NAME), "vanguards", interpret)?;
        let layers = layers.unwrap_or_else(|| [Layer::new(), Layer::new()]);
        Ok(Self {
            layers: Vec::from(layers).into(),
            file: Some(file),
            observer: Box::new(|_, _| {}),
        })
    }

    /// Fails where [`Self::full`] would, and changes nothing.
    pub(crate) fn check(directory: &Path) -> Result<(), GuardsError> {
        StateFile::read(&directory.join(FILE_NAME)).map(drop)
    }

    pub(crate) fn are_full(&self) -> bool {
        self.file.is_some()
    }

    /// Makes the next path draw new ones, unless they are full vanguards, whose worth is that they
    /// last.
    pub(crate) fn forget(&self) {
        if !self.are_full() {
            *lock(&self.layers) = vec![Layer::new()];
        }
    }

    pub(crate) fn save(&self) -> Result<(), GuardsError> {
        self.file.as_ref().map_or(Ok(()), |file| file.write(|| json!(*lock(&self.layers))))
    }

    /// The layers, once those members have been replaced that are old, unfit or excluded. Nothing
    /// else changes them, so a peer cannot have new ones drawn.
    pub(crate) fn current(
        &self,
        view: &View,
        allowed: &RelayRules,
        now: SystemTime,
        rng: &mut impl Rng,
    ) -> Vec<Layer> {
        let now = now.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs();
        let lite = [LayerRules::lite(view)];
        let rules = if self.are_full() { &FULL[..] } else { &lite[..] };
        let mut layers = lock(&self.layers);
        for (layer, rules) in layers.iter_mut().zip(rules) {
            layer.renew(rules, view, allowed, &*self.observer, now, rng);
        }
        layers.clone()
    }
}

/// Whether `relay` is Fast and Stable, and neither MiddleOnly nor excluded. `MiddleNodes` has no
/// say, as in tor: a peer sees our middles, and would so learn where to look for our vanguards.
fn is_fit(view: &View, allowed: &RelayRules, relay: &Relay<'_>) -> bool {
    RelayUsage::new_rend_point().low_level_predicate_permits_relay(relay)
        && !allowed.excludes_listed(view, relay)
}

impl Member {
    fn identity(&self) -> RelayIdentity {
        RelayIdentity { rsa: self.rsa.to_bytes(), ed25519: None }
    }
}

impl Layer {
    fn new() -> Self {
        Self { secret: rand::random(), seats: Vec::new() }
    }

    /// The members that `view` describes.
    pub(crate) fn members<'a>(&self, view: &'a View) -> Vec<Relay<'a>> {
        self.seats.iter().flatten().filter_map(|member| view.find(&member.identity())).collect()
    }

    /// The member that naming `relay` rules out. On a network so small that a group has no fit
    /// relay, one from another group has its seat.
    pub(crate) fn member_ruled_out_by(&self, relay: &RelayIdentity) -> Option<RsaIdentity> {
        let relay = RsaIdentity::from(relay.rsa);
        let own = self.seats.iter().position(|seat| seat.is_some_and(|it| it.rsa == relay));
        let seat = own.unwrap_or_else(|| self.group_of(&relay));
        self.seats.get(seat)?.map(|member| member.rsa)
    }

    fn group_of(&self, relay: &RsaIdentity) -> usize {
        let tag = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, &self.secret), relay.as_bytes());
        let number = tag.as_ref().first_chunk().map_or(0, |bytes| u32::from_be_bytes(*bytes));
        number as usize % self.seats.len().max(1)
    }

    fn renew(
        &mut self,
        rules: &LayerRules,
        view: &View,
        allowed: &RelayRules,
        observer: &Observer,
        now: u64,
        rng: &mut impl Rng,
    ) {
        self.seats.resize(rules.seats, None);
        for seat in &mut self.seats {
            let retired = seat.take_if(|member| {
                let identity = member.identity();
                let is_unfit = view.find(&identity).is_some_and(|it| !is_fit(view, allowed, &it));
                member.retires <= now || is_unfit || view.has_dropped(&identity)
            });
            if let Some(member) = retired {
                observer(member.identity(), VanguardChange::Removed);
            }
        }
        for seat in 0..rules.seats {
            if self.seats[seat].is_none() {
                // If one seat finds no relay, neither will the next.
                let Some(rsa) = self.draw_for(seat, view, allowed, rng) else { return };
                let member = Member { rsa, retires: now + rules.draw_lifetime(rng) };
                self.seats[seat] = Some(member);
                observer(member.identity(), VanguardChange::Added);
            }
        }
    }

    /// Draws a relay from the group of `seat`. The groups of a large network weigh about the same,
    /// so each relay is as likely to be drawn as it is in tor.
    fn draw_for(
        &self,
        seat: usize,
        view: &View,
        allowed: &RelayRules,
        rng: &mut impl Rng,
    ) -> Option<RsaIdentity> {
        let is_suitable = |relay: &Relay<'_>| {
            let mut members = self.seats.iter().flatten();
            members.all(|member| member.rsa != *relay.rsa_id()) && is_fit(view, allowed, relay)
        };
        let mut drawn = None;
        for _ in 0..DRAWS * self.seats.len() {
            let relay = view.weights.draw(&view.netdir, Position::Middle, is_suitable, rng)?;
            drawn = Some(*relay.rsa_id());
            if self.group_of(relay.rsa_id()) == seat {
                break;
            }
        }
        drawn
    }
}
