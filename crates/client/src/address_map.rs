//! The hosts that stand for others: those that the settings and controllers map, and the virtual
//! addresses with which lookups were answered
//! (<https://spec.torproject.org/control-spec/commands.html#mapaddress>).
//!
//! As in tor, all of them outlast NEWNYM, since applications go on using the addresses that they
//! were given. An exit's answers are never kept, so nothing here has come from the network.

#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::net::IpAddr;
use std::time::Duration;

use data_encoding::BASE32_NOPAD;
use tearless_channel::Failure;
use tearless_channel::events::{AddressMapped, EventBus, EventKind};
use tokio::time::Instant;

use crate::destination::{Destination, canonical};
use crate::stream_rules::{Mapping, StreamRules};

/// The longest chain of mappings, which is tor's.
const MAX_REWRITES: usize = 16;
/// Lookups get no more virtual addresses than this. It is half of the smallest virtual network, so
/// a free address is soon drawn.
const MAX_VIRTUAL: usize = 1 << 15;
/// Controllers add no mapping beyond this many in all. Lookups alone cannot reach it.
const MAX_ENTRIES: usize = 1 << 16;
/// When lookups have had all of their addresses, those that were unused for this long are freed.
/// Freeing one sooner would let a page that floods the table take over an address that is in use.
const IDLE_BEFORE_REUSE: Duration = Duration::from_secs(3600);
/// Looking for such addresses walks the whole table, so a flood causes it only this often.
const BETWEEN_SWEEPS: Duration = Duration::from_secs(60);
const MAX_DRAWS: usize = 1000;

const FULL: Failure = Failure::Mapping("there are too many address mappings");
pub(crate) const UNMAPPED: Failure = Failure::Mapping("the virtual address stands for no host");

/// The kinds of virtual address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum VirtualKind {
    /// One from the virtual IPv4 network.
    Ipv4,
    /// One from the virtual IPv6 network.
    Ipv6,
    /// A name that ends in `.virtual`.
    Name,
}

/// Who made a mapping.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MappingSource {
    /// It is in the [`StreamRules`].
    Rules,
    /// A controller.
    Controller,
    /// A lookup that was answered with a virtual address.
    Lookup,
}

pub(crate) struct AddressMap {
    events: EventBus,
    rules: StreamRules,
    /// By the host that is asked for.
    entries: HashMap<String, Entry>,
    /// The virtual address of each kind that a host has.
    virtual_addresses: HashMap<(VirtualKind, String), String>,
    next_sweep: Option<Instant>,
}

struct Entry {
    mapping: Mapping,
    source: MappingSource,
    /// It is set if we chose the address.
    kind: Option<VirtualKind>,
    last_used: Instant,
}

impl AddressMap {
    pub(crate) fn new(events: EventBus, rules: &StreamRules) -> Self {
        let mut map = Self {
            events,
            rules: rules.clone(),
            entries: HashMap::new(),
            virtual_addresses: HashMap::new(),
            next_sweep: None,
        };
        map.follow(rules);
        map
    }

    /// Replaces the mappings of the old rules, and forgets the answers that `rules` would not give.
    pub(crate) fn follow(&mut self, rules: &StreamRules) {
        let old = std::mem::replace(&mut self.rules, rules.clone());
        let is_same = old.automap_suffixes == rules.automap_suffixes
            && old.virtual_ipv4 == rules.virtual_ipv4
            && old.virtual_ipv6 == rules.virtual_ipv6;
        let would_be_given = |Mapping { from, to, .. }: &Mapping| {
            let is_in_range = matches!(
                Destination::parse(from),
                Ok(Destination::Address(address)) if rules.is_virtual(address)
            );
            is_in_range && rules.automaps(to)
        };
        self.retain(|entry| match entry.source {
            MappingSource::Rules => false,
            MappingSource::Controller => true,
            MappingSource::Lookup => is_same || would_be_given(&entry.mapping),
        });
        let are_new = old.mappings != rules.mappings;
        for mapping in rules.mappings.iter() {
            if self.insert(mapping.clone(), MappingSource::Rules, None) && are_new {
                self.announce(mapping);
            }
        }
    }

    /// Every mapping, in the order of the hosts that are asked for.
    pub(crate) fn all(&self) -> Vec<(Mapping, MappingSource)> {
        let entries = self.entries.values();
        let mut all: Vec<_> = entries.map(|entry| (entry.mapping.clone(), entry.source)).collect();
        all.sort_by(|(one, _), (other, _)| one.from.cmp(&other.from));
        all
    }

    /// Adds a controller's mapping. One from a host to itself removes that host's.
    pub(crate) fn add(&mut self, mapping: Mapping) -> Result<(), Failure> {
        if self.entries.len() >= MAX_ENTRIES && !self.entries.contains_key(&mapping.from) {
            return Err(FULL);
        }
        if self.insert(mapping.clone(), MappingSource::Controller, None) {
            self.announce(&mapping);
        }
        Ok(())
    }

    pub(crate) fn has_mapping_for(&self, host: &str) -> bool {
        self.entries.contains_key(&canonical(host))
    }

    /// Where the mappings of the rules and of controllers lead from `host`, if anywhere.
    pub(crate) fn rewrite(&self, host: &str) -> Result<Option<String>, Failure> {
        if self.entries.is_empty() {
            return Ok(None);
        }
        let mut current = canonical(host);
        for rewrites in 0..=MAX_REWRITES {
            match self.next_after(&current) {
                Some(next) if next != current => current = next,
                _ => return Ok((rewrites > 0).then_some(current)),
            }
        }
        // tor would use the host at which it stopped, which the user may have meant to avoid.
        Err(Failure::Mapping("the address mappings form a loop"))
    }

    /// A mapping of the host itself comes first, and then that of its nearest domain.
    fn next_after(&self, host: &str) -> Option<String> {
        if let Some(entry) = self.entries.get(host) {
            return entry.kind.is_none().then(|| entry.mapping.to.clone());
        }
        host.match_indices('.').find_map(|(dot, _)| {
            let (subdomain, domain) = host.split_at(dot + 1);
            let mapping = &self.entries.get(domain)?.mapping;
            let subdomain = if mapping.keeps_subdomain { subdomain } else { "" };
            mapping.covers_subdomains.then(|| format!("{subdomain}{}", mapping.to))
        })
    }

    /// The host that `address` stands for, if it is a virtual address that we gave out.
    pub(crate) fn host_behind(&mut self, address: &str) -> Option<String> {
        if self.virtual_addresses.is_empty() {
            return None;
        }
        let entry = self.entries.get_mut(&canonical(address)).filter(|it| it.kind.is_some())?;
        entry.last_used = Instant::now();
        Some(entry.mapping.to.clone())
    }

    /// The virtual address that stands for `host`, which gets one if it has none of this kind.
    pub(crate) fn virtual_address(
        &mut self,
        kind: VirtualKind,
        host: &str,
        source: MappingSource,
    ) -> Result<String, Failure> {
        let key = (kind, canonical(host));
        if let Some(address) = self.virtual_addresses.get(&key)
            && let Some(entry) = self.entries.get_mut(address)
        {
            entry.last_used = Instant::now();
            if source == MappingSource::Controller {
                entry.source = source;
            }
            return Ok(address.clone());
        }
        if !self.make_room(source) {
            return Err(FULL);
        }
        let mut draws = (0..MAX_DRAWS).filter_map(|_| self.draw(kind));
        let from = draws.find(|from| !self.entries.contains_key(from) && *from != key.1);
        let from = from.ok_or(FULL)?;
        let mapping = Mapping {
            from: from.clone(),
            to: key.1.clone(),
            covers_subdomains: false,
            keeps_subdomain: false,
        };
        self.announce(&mapping);
        self.insert(mapping, source, Some(kind));
        self.virtual_addresses.insert(key, from.clone());
        Ok(from)
    }

    /// Says whether there is room for one more virtual address from `source`.
    fn make_room(&mut self, source: MappingSource) -> bool {
        if source == MappingSource::Controller {
            return self.entries.len() < MAX_ENTRIES;
        }
        let now = Instant::now();
        if self.virtual_addresses.len() >= MAX_VIRTUAL && self.next_sweep.is_none_or(|at| at <= now)
        {
            self.next_sweep = Some(now + BETWEEN_SWEEPS);
            self.retain(|entry| {
                entry.source != source || now < entry.last_used + IDLE_BEFORE_REUSE
            });
        }
        self.virtual_addresses.len() < MAX_VIRTUAL
    }

    /// A random address. Some programs take those that end in 0 or 255 for a whole network's.
    fn draw(&self, kind: VirtualKind) -> Option<String> {
        let network = match kind {
            VirtualKind::Ipv4 => self.rules.virtual_ipv4,
            VirtualKind::Ipv6 => self.rules.virtual_ipv6,
            VirtualKind::Name => {
                let label = BASE32_NOPAD.encode(&rand::random::<[u8; 10]>());
                return Some(format!("{}.virtual", label.to_ascii_lowercase()));
            }
        };
        match network.with_host_part(rand::random()) {
            IpAddr::V4(address) if matches!(address.octets(), [.., 0 | 255]) => None,
            address => Some(canonical(&address.to_string())),
        }
    }

    /// Replaces the host's mapping. Returns false if `mapping` leads nowhere else, and only removes.
    fn insert(
        &mut self,
        mapping: Mapping,
        source: MappingSource,
        kind: Option<VirtualKind>,
    ) -> bool {
        if let Some(Entry { mapping, kind: Some(kind), .. }) = self.entries.remove(&mapping.from) {
            self.virtual_addresses.remove(&(kind, mapping.to));
        }
        if mapping.from == mapping.to && mapping.covers_subdomains == mapping.keeps_subdomain {
            return false;
        }
        let from = mapping.from.clone();
        self.entries.insert(from, Entry { mapping, source, kind, last_used: Instant::now() });
        true
    }

    fn retain(&mut self, is_kept: impl Fn(&Entry) -> bool) {
        self.entries.retain(|_, entry| is_kept(entry));
        self.virtual_addresses.retain(|_, address| self.entries.contains_key(address));
    }

    fn announce(&self, mapping: &Mapping) {
        self.events.emit(|| {
            let Mapping { from, to, .. } = mapping.clone();
            EventKind::AddressMapped(AddressMapped { from, to: Some(to), lookup: None })
        });
    }
}
