//! The paths of exit circuits, of which no two relays may share a family or a subnet
//! (<https://spec.torproject.org/path-spec/path-selection-constraints.html>).

use rand::Rng;
use tearless_proto::{RelayIdentity, Target};
use tor_linkspec::HasAddrs;
use tor_netdir::{FamilyRules, Relay, SubnetConfig};
use tor_relay_selection::{LowLevelRelayPredicate, RelaySelectionConfig, RelayUsage, TargetPort};

use super::{ExitNeed, GuardTest, Path, PathError, Paths, Selector, TRIES};
use crate::guards::FirstHop;
use crate::relay_set::RelayFacts;
use crate::view::View;
use crate::weights::Position;

const NO_EXIT: &str = "ExitNodes, ExcludeNodes and ExcludeExitNodes leave no exit that allows the \
                       port and is unrelated to the guard";
const NO_GUARD: &str = "no guard that may be used is unrelated to the middle and the exit that the \
                        options leave";

impl Paths {
    /// Whether the network has any exit that meets `need`, whether or not the rules allow it.
    pub fn has_exit(&self, view: &View, need: ExitNeed) -> bool {
        Selector { view, rules: &self.rules() }.network_has_exit(need)
    }

    /// Whether the exit of an existing circuit also meets `need`.
    pub fn exit_allows(&self, view: &View, exit: &RelayIdentity, need: ExitNeed) -> bool {
        let rules = self.rules();
        view.find(exit).is_some_and(|relay| match rules.options().exit_nodes.is_empty() {
            true => {
                let usage = Selector { view, rules: &rules }.exit_usage(need);
                usage.low_level_predicate_permits_relay(&relay)
            }
            false => need.is_in_policy_of(&relay),
        })
    }

    pub(super) fn pick_exit<'a>(
        &self,
        selector: Selector<'a>,
        need: ExitNeed,
        is_ready: Option<GuardTest<'_>>,
        rng: &mut impl Rng,
    ) -> Result<Path, PathError> {
        let view = selector.view;
        let exit = selector.exit(need, None, rng)?;
        let fits = |guard: &FirstHop<'a>| !selector.is_related_to_guard(guard, &exit);
        let (mut guard, mut attempt) = self.pick_guard(view, is_ready, fits)?;
        let middle = fits(&guard).then(|| selector.middle_before(&exit, need, Some(&guard), rng));

        // A page picks the port, and so narrows the exits. It is therefore the exit that gives way,
        // unless this guard could have no exit circuit at all.
        let rest = match middle {
            Some(Ok(middle)) => [middle, exit],
            _ if is_ready.is_some()
                || selector.middle_and_exit(ExitNeed::Lookup, Some(&guard), rng).is_ok() =>
            {
                selector.middle_and_exit(need, Some(&guard), rng)?
            }
            _ => {
                let [middle, exit] = selector.middle_and_exit(need, None, rng)?;
                // If any relay can be the middle, that one must not decide the guard.
                let is_middle_named = !selector.rules.options().middle_nodes.is_empty();
                let fits = |guard: &FirstHop<'a>| {
                    let is_related = |relay| selector.is_related_to_guard(guard, relay);
                    !(is_related(&exit) || is_middle_named && is_related(&middle))
                };
                let none = match selector.rules.are_narrowed() {
                    true => PathError::RuledOut(NO_GUARD),
                    false => PathError::NoGuard,
                };
                (guard, attempt) = self.pick_other_guard(view, fits).ok_or(none)?;
                [selector.middle_before(&exit, need, Some(&guard), rng)?, exit]
            }
        };
        let [middle, exit] = rest.map(|relay| view.target(&relay));
        Ok(Path { hops: vec![guard.target, middle, exit], guard: attempt })
    }
}

impl ExitNeed {
    fn is_in_policy_of(self, relay: &Relay<'_>) -> bool {
        let details = relay.low_level_details();
        match self {
            Self::Lookup => details.policies_allow_some_port(),
            Self::Ipv4(port) => details.supports_exit_port_ipv4(port),
            Self::Ipv6(port) => details.supports_exit_port_ipv6(port),
        }
    }
}

impl<'a> Selector<'a> {
    fn subnets(self) -> SubnetConfig {
        match self.rules.options().allow_shared_subnets {
            true => SubnetConfig::no_addresses_match(),
            false => SubnetConfig::default(),
        }
    }

    fn exit_usage(self, need: ExitNeed) -> RelayUsage {
        let long_lived_ports = &self.rules.options().long_lived_ports;
        let config = RelaySelectionConfig { long_lived_ports, subnet_config: self.subnets() };
        let port = match need {
            ExitNeed::Lookup => return RelayUsage::any_exit(&config),
            ExitNeed::Ipv4(port) => TargetPort::ipv4(port),
            ExitNeed::Ipv6(port) => TargetPort::ipv6(port),
        };
        RelayUsage::exit_to_all_ports(&config, vec![port])
    }

    fn network_has_exit(self, need: ExitNeed) -> bool {
        let usage = self.exit_usage(need);
        self.view.netdir.relays().any(|relay| usage.low_level_predicate_permits_relay(&relay))
    }

    fn exit(
        self,
        need: ExitNeed,
        guard: Option<&FirstHop<'a>>,
        rng: &mut impl Rng,
    ) -> Result<Relay<'a>, PathError> {
        let Self { view, rules } = self;
        let is_allowed = |relay: &Relay<'a>| {
            need.is_in_policy_of(relay) && rules.allows_as_exit(RelayFacts::of(view, relay))
        };
        let fits = |relay: &Relay<'a>| {
            (!rules.are_narrowed() || is_allowed(relay))
                && guard.is_none_or(|guard| !self.is_related_to_guard(guard, relay))
        };
        let set = &rules.options().exit_nodes;
        self.draw(Position::Exit, set, &self.exit_usage(need), fits, rng).ok_or_else(|| match rules
            .are_narrowed()
            && self.network_has_exit(need)
        {
            true => PathError::RuledOut(NO_EXIT),
            false => PathError::NoRelay("an exit"),
        })
    }

    fn middle_before(
        self,
        exit: &Relay<'a>,
        need: ExitNeed,
        guard: Option<&FirstHop<'a>>,
        rng: &mut impl Rng,
    ) -> Result<Relay<'a>, PathError> {
        let fits = |relay: &Relay<'a>| {
            !self.are_related(exit, relay)
                && guard.is_none_or(|guard| !self.is_related_to_guard(guard, relay))
        };
        self.middle(&RelayUsage::middle_relay(Some(&self.exit_usage(need))), fits, rng)
    }

    fn middle_and_exit(
        self,
        need: ExitNeed,
        guard: Option<&FirstHop<'a>>,
        rng: &mut impl Rng,
    ) -> Result<[Relay<'a>; 2], PathError> {
        let mut tries = 1..TRIES;
        loop {
            let exit = self.exit(need, guard, rng)?;
            match self.middle_before(&exit, need, guard, rng) {
                Err(PathError::RuledOut(_)) if tries.next().is_some() => {}
                middle => return Ok([middle?, exit]),
            }
        }
    }

    fn declare_one_family(self, one: &Relay<'_>, other: &Relay<'_>) -> bool {
        let families = FamilyRules::from(self.view.netdir.params());
        one.low_level_details().in_same_family(other, families)
    }

    fn are_related(self, one: &Relay<'_>, other: &Relay<'_>) -> bool {
        let Self { view, rules } = self;
        one.rsa_id() == other.rsa_id()
            || self.declare_one_family(one, other)
            || self.subnets().any_addrs_in_same_subnet(one, other)
            || (rules.are_narrowed()
                && rules.are_one_family(RelayFacts::of(view, one), RelayFacts::of(view, other)))
    }

    /// A bridge has a family only if the consensus lists it. On its own word, it could rule out
    /// every exit but its accomplices.
    fn is_related_to_guard(self, guard: &FirstHop<'_>, relay: &Relay<'_>) -> bool {
        let Self { view, rules } = self;
        let rsa = relay.rsa_id().to_bytes();
        let subnets = self.subnets();
        let is_near = |own| relay.addrs().any(|it| subnets.addrs_in_same_subnet(own, &it.ip()));
        let facts = || RelayFacts::of_target(Some(view), &guard.target);
        guard.identity().rsa == rsa
            || guard.listed.as_ref().is_some_and(|listed| self.declare_one_family(listed, relay))
            || guard.addresses.iter().any(is_near)
            || (rules.are_narrowed() && rules.are_one_family(facts(), RelayFacts::of(view, relay)))
    }

    /// Whether the options allow the middle and the exit of `path`, and its relays together.
    pub(super) fn allows_exit_path(self, path: &[Target]) -> bool {
        let Self { view, rules } = self;
        let [guard, middle, exit] = path else { return false };
        let [guard, middle, exit] =
            [guard, middle, exit].map(|hop| RelayFacts::of_target(Some(view), hop));
        let subnets = self.subnets();
        let are_related = |(one, other): (RelayFacts<'_>, RelayFacts<'_>)| {
            let is_near = |own: std::net::SocketAddr| {
                other.addresses().any(|it| subnets.addrs_in_same_subnet(&own.ip(), &it.ip()))
            };
            one.addresses().any(is_near) || rules.are_one_family(one, other)
        };
        rules.allows_in(&rules.options().middle_nodes, middle)
            && rules.allows_as_exit(exit)
            && ![(guard, middle), (guard, exit), (middle, exit)].into_iter().any(are_related)
    }
}
