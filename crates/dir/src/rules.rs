//! The options that bear on the choice of relays, and what they say of each relay
//! (<https://spec.torproject.org/path-spec/path-selection-constraints.html>).

use std::collections::HashSet;
use std::net::IpAddr;
use std::sync::Arc;

use rand::Rng;
use tearless_proto::{LinkSpecifiers, RelayIdentity, Target};
use tor_linkspec::HasAddrs;
use tor_llcrypto::pk::rsa::RsaIdentity;
use tor_netdir::{Relay, WeightRole};
use tor_relay_selection::{LowLevelRelayPredicate, RelayUsage};

use crate::geoip::{Country, GeoIpFile, GeoIpFiles};
use crate::relay_set::{RelayFacts, RelaySet};
use crate::view::{View, excluding, identity};

/// The options that bear on the choice of paths. An empty set of relays asks for nothing.
///
/// Every choice of relays sets you apart from other users, and leaves fewer relays for an attacker
/// to run or watch. If no path is left, circuits fail rather than break a rule.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct PathRules {
    /// Lets two relays of an exit circuit be in the same IPv4 /16 or IPv6 /32.
    pub allow_shared_subnets: bool,
    /// Ports whose streams need relays with the Stable flag.
    pub long_lived_ports: HashSet<u16>,
    /// The only relays that may be guards.
    pub entry_nodes: RelaySet,
    /// The only relays that may be middle hops, other than vanguards.
    pub middle_nodes: RelaySet,
    /// The only relays that may be exits.
    pub exit_nodes: RelaySet,
    /// Relays that we never choose, whichever other set names them.
    pub exclude_nodes: RelaySet,
    /// Relays that are never exits.
    pub exclude_exit_nodes: RelaySet,
    /// Whether an excluded relay is also refused as a directory, and as the introduction point of a
    /// service that we visit. Otherwise it is used when no other will do.
    pub strict_nodes: bool,
    /// Sets of relays of which no exit circuit has two.
    pub node_families: Vec<RelaySet>,
    /// The second hops of onion circuits, in place of vanguards of our own choice.
    pub layer2_nodes: RelaySet,
    /// The third hops of onion circuits.
    pub layer3_nodes: RelaySet,
    /// Lets any relay be the second hop of an onion circuit, unless that is set otherwise. A peer
    /// who runs a relay can then find our guard.
    pub disable_vanguards_lite: bool,
    /// Whether relays whose country is unknown are excluded. With `None`, they are wherever some
    /// country is.
    pub exclude_unknown_countries: Option<bool>,
    /// Where the countries of addresses are listed.
    pub geoip: GeoIpFiles,
}

impl PathRules {
    fn sets(&self) -> impl Iterator<Item = &RelaySet> {
        let positions = [&self.entry_nodes, &self.middle_nodes, &self.exit_nodes];
        let exclusions = [&self.exclude_nodes, &self.exclude_exit_nodes];
        let layers = [&self.layer2_nodes, &self.layer3_nodes];
        positions.into_iter().chain(exclusions).chain(layers).chain(&self.node_families)
    }

    /// Whether they depend on countries. If so, no circuit is built without the IPv4 file.
    pub fn need_countries(&self) -> bool {
        self.exclude_unknown_countries == Some(true) || self.sets().any(RelaySet::names_countries)
    }
}

/// [`PathRules`] together with the countries that they need.
pub struct RelayRules {
    options: PathRules,
    ipv4: Arc<GeoIpFile>,
    ipv6: Arc<GeoIpFile>,
    are_narrowed: bool,
    lacks_countries: bool,
}

impl<'a> RelayFacts<'a> {
    pub(crate) fn of(view: &'a View, relay: &Relay<'_>) -> Self {
        let identity = identity(relay);
        Self::new(Some(identity.rsa), view.nickname(&identity), relay.addrs())
    }

    /// Those of `target`. Its nickname is known only if `view` lists it.
    pub fn of_target(view: Option<&'a View>, target: &Target) -> Self {
        let nickname = view.and_then(|view| view.nickname(target.identity()));
        let addresses = target.specifiers.addresses().iter().copied();
        Self::new(Some(target.identity().rsa), nickname, addresses)
    }
}

impl Default for RelayRules {
    fn default() -> Self {
        Self::new(PathRules::default(), None)
    }
}

impl RelayRules {
    /// Reads the countries if `options` need them, unless the `earlier` rules have done so.
    pub(crate) fn new(options: PathRules, earlier: Option<&Self>) -> Self {
        let ipv4 = GeoIpFile::at(&options.geoip.ipv4, false, earlier.map(|rules| &rules.ipv4));
        let ipv6 = GeoIpFile::at(&options.geoip.ipv6, true, earlier.map(|rules| &rules.ipv6));
        let countries = options.need_countries().then(|| ipv4.countries());
        match countries {
            None => {}
            Some(Err(fault)) => tracing::warn!(
                "{fault} Relays are chosen by country, so no circuit will be built. Install tor's \
                 GeoIP files, or set GeoIPFile."
            ),
            Some(Ok(countries)) => {
                let named = options.sets().flat_map(RelaySet::countries);
                for country in named.filter(|&country| !countries.know(country)) {
                    tracing::warn!(
                        "Country code '{country}' is not recognized, so it names no relay. Use \
                         the codes of ISO 3166, such as {{gb}}."
                    );
                }
            }
        }
        let lacks_countries = countries.is_some_and(|countries| countries.is_err());
        let are_narrowed = countries.is_some() || options.sets().any(|set| !set.is_empty());
        Self { options, ipv4, ipv6, are_narrowed, lacks_countries }
    }

    /// The options themselves.
    pub fn options(&self) -> &PathRules {
        &self.options
    }

    /// Whether a GeoIP file was needed, and could not be read.
    pub(crate) fn has_failed_to_read(&self) -> bool {
        self.ipv4.has_failed() || self.ipv6.has_failed()
    }

    /// Whether any option chooses relays.
    pub fn are_narrowed(&self) -> bool {
        self.are_narrowed
    }

    /// Whether they depend on countries that cannot be read. Every relay is then excluded.
    pub fn lacks_countries(&self) -> bool {
        self.lacks_countries
    }

    /// `StrictNodes`.
    pub fn is_strict(&self) -> bool {
        self.options.strict_nodes
    }

    /// The code of the country of `address` in lower case, or `??`. There is none if the file of
    /// its family cannot be read.
    pub fn country_code(&self, address: IpAddr) -> Option<String> {
        self.country_of(address).map(|country| country.to_string())
    }

    fn country_of(&self, address: IpAddr) -> Option<Country> {
        let address = address.to_canonical();
        let file = if address.is_ipv4() { &self.ipv4 } else { &self.ipv6 };
        Some(file.countries().ok()?.of(address))
    }

    /// Whether `relay` is known to be in `set`.
    pub(crate) fn is_in(&self, set: &RelaySet, relay: RelayFacts<'_>) -> bool {
        let country = || self.country_of(relay.main_address()?);
        set.names(&relay)
            || (set.names_countries() && country().is_some_and(|it| set.has_country(it)))
    }

    /// Whether `relay` may be in the exclusion `set`, as it may if its country cannot be looked up.
    fn is_ruled_out_by(&self, set: &RelaySet, relay: RelayFacts<'_>) -> bool {
        let excludes_unknown =
            self.options.exclude_unknown_countries.unwrap_or_else(|| set.names_countries());
        let is_excluded = |country: Country| {
            set.has_country(country) || (excludes_unknown && country.is_unknown())
        };
        let country = || match relay.main_address() {
            Some(address) => self.country_of(address),
            None => Some(Country::UNKNOWN),
        };
        set.names(&relay)
            || ((excludes_unknown || set.names_countries()) && country().is_none_or(is_excluded))
    }

    /// Whether `ExcludeNodes` rules `relay` out.
    pub fn excludes(&self, relay: RelayFacts<'_>) -> bool {
        self.lacks_countries || self.is_ruled_out_by(&self.options.exclude_nodes, relay)
    }

    /// The same for a relay of the consensus.
    pub(crate) fn excludes_listed(&self, view: &View, relay: &Relay<'_>) -> bool {
        self.are_narrowed && self.excludes(RelayFacts::of(view, relay))
    }

    /// The same for a relay that a peer may have named. A hop that already has a link to that
    /// identity would use it, so the address in the consensus counts beside the peer's.
    pub fn excludes_named(&self, view: &View, relay: &LinkSpecifiers) -> bool {
        let rsa = relay.identity().rsa;
        let named = || RelayFacts::new(Some(rsa), None, relay.addresses().iter().copied());
        let listed = || view.netdir.by_id(&RsaIdentity::from(rsa));
        self.are_narrowed
            && (self.excludes(named())
                || listed().is_some_and(|it| self.excludes_listed(view, &it)))
    }

    /// Whether `relay` may have a position that only the relays of `set` may, if that has any.
    pub(crate) fn allows_in(&self, set: &RelaySet, relay: RelayFacts<'_>) -> bool {
        (set.is_empty() || self.is_in(set, relay)) && !self.excludes(relay)
    }

    /// Whether `EntryNodes` and `ExcludeNodes` let `relay` be a guard.
    pub fn allows_as_guard(&self, relay: RelayFacts<'_>) -> bool {
        self.allows_in(&self.options.entry_nodes, relay)
    }

    /// Whether `ExitNodes` and the two exclusions let `relay` be an exit.
    pub(crate) fn allows_as_exit(&self, relay: RelayFacts<'_>) -> bool {
        self.allows_in(&self.options.exit_nodes, relay)
            && !self.is_ruled_out_by(&self.options.exclude_exit_nodes, relay)
    }

    /// Whether one `NodeFamily` has both relays.
    pub(crate) fn are_one_family(&self, one: RelayFacts<'_>, other: RelayFacts<'_>) -> bool {
        let mut families = self.options.node_families.iter();
        families.any(|family| self.is_in(family, one) && self.is_in(family, other))
    }

    /// Whether [`Self::allows_as_guard`] can say no.
    pub fn restricts_guards(&self) -> bool {
        !self.options.entry_nodes.is_empty()
            || !self.options.exclude_nodes.is_empty()
            || self.options.exclude_unknown_countries == Some(true)
            || self.lacks_countries
    }

    /// Whether [`Self::allows_as_guard`] may answer otherwise under the `other` rules.
    pub fn guard_rules_differ(&self, other: &Self) -> bool {
        let (ours, theirs) = (&self.options, &other.options);
        ours.entry_nodes != theirs.entry_nodes
            || ours.exclude_nodes != theirs.exclude_nodes
            || ours.exclude_unknown_countries != theirs.exclude_unknown_countries
            || ours.geoip != theirs.geoip
            || self.lacks_countries != other.lacks_countries
    }

    /// Moves the excluded ones among relays that others have named to the end, where they are used
    /// only if the rest fail. `StrictNodes` removes them.
    pub fn prefer<T>(&self, relays: &mut Vec<T>, is_excluded: impl Fn(&T) -> bool) {
        match self.is_strict() {
            _ if !self.are_narrowed => {}
            true => relays.retain(|relay| !is_excluded(relay)),
            false => relays.sort_by_cached_key(is_excluded),
        }
    }

    /// A relay fit to be an introduction point, other than those in `taken`.
    pub fn pick_introduction_point(
        &self,
        view: &View,
        taken: impl IntoIterator<Item = RelayIdentity>,
        rng: &mut impl Rng,
    ) -> Option<Target> {
        let usage = RelayUsage::new_intro_point();
        let untaken = excluding(taken);
        let is_fit = |relay: &Relay<'_>| {
            usage.low_level_predicate_permits_relay(relay)
                && untaken.low_level_predicate_permits_relay(relay)
                && !self.excludes_listed(view, relay)
        };
        view.netdir.pick_relay(rng, WeightRole::HsIntro, is_fit).map(|relay| view.target(&relay))
    }

    /// The relays of `set` that `view` describes and that are not excluded.
    pub(crate) fn members<'a>(&self, view: &'a View, set: &RelaySet) -> Vec<Relay<'a>> {
        let is_allowed = |relay: &Relay<'_>| self.allows_in(set, RelayFacts::of(view, relay));
        match set.only_fingerprints() {
            Some(fingerprints) => {
                let listed = fingerprints
                    .iter()
                    .filter_map(|&rsa| view.netdir.by_id(&RsaIdentity::from(rsa)));
                listed.filter(is_allowed).collect()
            }
            None => view.netdir.relays().filter(is_allowed).collect(),
        }
    }
}
