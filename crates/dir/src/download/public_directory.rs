//! A real consensus of the public network, adopted in memory, and the paths drawn from it
//! (<https://spec.torproject.org/path-spec/path-selection-constraints.html>).
//!
//! It lists real relays, and nothing here opens a socket. The rules are checked against the text of
//! the documents, not against what the code under test has made of them.

use std::collections::HashMap;
use std::process::Command;

use data_encoding::{BASE64_NOPAD, HEXUPPER};
use tearless_host::Clock;
use tearless_proto::Target;
use tempfile::TempDir;
use tor_netdoc::doc::microdesc::MicrodescAndHash;

use super::*;
use crate::{ExitNeed, Guards, PathRules, Paths, Purpose};

const RELAYS: usize = 8878;
const REAL_MICRODESCRIPTORS: usize = 829;
const DRAWS: usize = 3000;

/// Half past twelve on 1 August 2025.
fn now() -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_secs(1_754_051_400)
}

fn unpack(name: &str) -> String {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../../shared/public-directory");
    let output = Command::new("xz").arg("-dc").arg(folder.join(name)).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    // tor keeps notes of its own between the documents.
    let text = String::from_utf8(output.stdout).unwrap();
    text.split_inclusive('\n').filter(|line| !line.starts_with('@')).collect()
}

/// The words that follow `keyword` on its line.
fn words<'a>(document: &'a str, keyword: &str) -> Vec<&'a str> {
    let line = document.lines().find_map(|line| line.strip_prefix(keyword)?.strip_prefix(' '));
    line.unwrap_or_default().split_whitespace().collect()
}

/// What the documents say of one relay.
struct Listed {
    /// As a family line names it.
    name: String,
    subnet: String,
    flags: Vec<String>,
    bandwidth: f64,
    digest: MdDigest,
    microdescriptor: String,
}

impl Listed {
    fn parse(entry: &str) -> Self {
        let route: Vec<_> = entry.lines().next().unwrap().split(' ').collect();
        let decode = |text: &str| BASE64_NOPAD.decode(text.as_bytes()).unwrap();
        Self {
            name: format!("${}", HEXUPPER.encode(&decode(route[1]))),
            subnet: route[4].split('.').take(2).collect::<Vec<_>>().join("."),
            flags: words(entry, "s").into_iter().map(String::from).collect(),
            bandwidth: words(entry, "w")[0].strip_prefix("Bandwidth=").unwrap().parse().unwrap(),
            digest: decode(words(entry, "m")[0]).try_into().unwrap(),
            microdescriptor: String::new(),
        }
    }

    fn is(&self, flags: &str) -> bool {
        flags.split(' ').all(|flag| self.flags.iter().any(|held| held == flag))
    }

    fn names(&self, other: &Self) -> bool {
        words(&self.microdescriptor, "family").contains(&other.name.as_str())
    }

    fn allows(&self, port: u16) -> bool {
        let [verdict, ranges] = words(&self.microdescriptor, "p")[..] else { return false };
        let is_named = ranges.split(',').any(|range| {
            let (low, high) = range.split_once('-').unwrap_or((range, range));
            (low.parse().unwrap()..=high.parse().unwrap()).contains(&port)
        });
        is_named == (verdict == "accept")
    }

    /// The last letter in the name of its bandwidth weights.
    fn class(&self) -> char {
        match (self.is("Guard"), self.is("Exit") && !self.is("BadExit")) {
            (true, true) => 'd',
            (true, false) => 'g',
            (false, true) => 'e',
            (false, false) => 'm',
        }
    }
}

struct Public {
    consensus: String,
    relays: HashMap<String, Listed>,
    directory: Directory,
    home: TempDir,
}

impl Public {
    /// Answers a new client's requests with the real documents.
    fn adopt() -> Self {
        let home = TempDir::new().unwrap();
        let rng = &mut rand::rng();
        let mut directory =
            Directory::open(&Authorities::public(), DirectoryUse::Client, home.path(), now(), rng);
        let consensus = unpack("consensus-2025-08-01.xz");
        let [for_consensus] = directory.requests(now()).try_into().unwrap();
        directory.receive(&for_consensus, consensus.clone().into(), now(), rng).unwrap();
        let [for_certificates] = directory.requests(now()).try_into().unwrap();
        // moria1 and tor26 come first in tor's list.
        assert!(
            for_certificates
                .path
                .starts_with("/tor/keys/fp/F533C81CEF0BC0267857C99B2F471ADF249FA232+2F3D")
        );
        let certificates = unpack("certs-2025-08-01.xz");
        directory.receive(&for_certificates, certificates.into(), now(), rng).unwrap();

        let requests = directory.requests(now());
        assert_eq!(requests.iter().map(|request| request.count).sum::<usize>(), RELAYS);
        let texts = unpack("microdescs-2025-08-01.partial.xz");
        directory.receive(&requests[0], texts.clone().into(), now(), rng).unwrap();

        let texts: HashMap<_, _> = microdescriptors::split(&texts).collect();
        let relays = consensus.split("\nr ").skip(1).map(Listed::parse).map(|mut relay| {
            relay.microdescriptor = texts.get(&relay.digest).copied().unwrap_or_default().into();
            (relay.name.clone(), relay)
        });
        Self { relays: relays.collect(), consensus, directory, home }
    }

    /// Only a tenth of the microdescriptors are at hand, so the rest are made up. Each returns the
    /// family line of a real one that names it, which gives the large families their true weight.
    fn complete(&mut self) -> Arc<View> {
        let mut families = HashMap::new();
        for relay in self.relays.values() {
            let members = words(&relay.microdescriptor, "family");
            let line: Arc<str> = format!("family {} {}\n", relay.name, members.join(" ")).into();
            families.extend(members.into_iter().map(|member| (member.to_owned(), line.clone())));
        }
        let partial = self.directory.partial.as_mut().unwrap();
        for relay in self.relays.values_mut().filter(|relay| relay.microdescriptor.is_empty()) {
            let key = BASE64_NOPAD.encode(&relay.digest);
            let family = families.get(&relay.name).cloned().unwrap_or_default();
            let policy = if relay.is("Exit") || relay.is("BadExit") { "p reject 25\n" } else { "" };
            relay.microdescriptor =
                format!("onion-key\nntor-onion-key {key}\n{family}{policy}id ed25519 {key}\n");
            let mut parsed = MicrodescAndHash::parse(&relay.microdescriptor).unwrap();
            parsed.sha256 = relay.digest;
            assert!(partial.add_microdesc(parsed));
        }
        self.directory.partial_changed = true;
        self.directory.take_view().unwrap()
    }

    async fn paths(&self, view: &Arc<View>) -> Paths {
        let clock = Clock::virtual_from(now());
        let guards = Guards::open(self.home.path(), clock).unwrap();
        guards.update(view.clone());
        // The guard algorithm takes that in, in a task of its own.
        tokio::time::sleep(Duration::from_secs(1)).await;
        Paths::new(PathRules { long_lived_ports: [22].into(), ..PathRules::default() }, guards)
    }

    fn listed(&self, hop: &Target) -> &Listed {
        &self.relays[&format!("${}", HEXUPPER.encode(&hop.identity().rsa))]
    }

    fn draw(&self, paths: &Paths, view: &View, purpose: Purpose<'_>) -> Vec<&Listed> {
        let path = paths.pick(view, purpose, now(), &mut rand::rng()).unwrap();
        path.hops.iter().map(|hop| self.listed(hop)).collect()
    }

    /// Checks that each class of relay was `drawn` as often as the consensus's weights for
    /// `position` say, among the relays that are `eligible`.
    fn assert_weighted(&self, drawn: &[&Listed], position: char, eligible: fn(&Listed) -> bool) {
        let weights = words(&self.consensus, "bandwidth-weights");
        let weight_of = |class: char| {
            let name = format!("W{position}{class}=");
            let factor = weights.iter().find_map(|weight| weight.strip_prefix(&name)).unwrap();
            let members = self.relays.values().filter(|it| it.class() == class && eligible(it));
            factor.parse::<f64>().unwrap() * members.map(|relay| relay.bandwidth).sum::<f64>()
        };
        let total: f64 = "dgem".chars().map(weight_of).sum();
        for class in "dgem".chars() {
            let expected = drawn.len() as f64 * weight_of(class) / total;
            let count = drawn.iter().filter(|relay| relay.class() == class).count() as f64;
            assert!(
                (count - expected).abs() <= 6.0 * expected.sqrt() + f64::min(expected * 1e3, 3.0),
                "W{position}{class}: {count} were drawn, and {expected} expected"
            );
        }
        assert!(drawn.iter().all(|relay| eligible(relay)));
    }
}

fn assert_are_two_guards(drawn: &[&Listed]) {
    assert!(drawn.iter().all(|guard| guard.is("Guard Fast Stable V2Dir")));
    assert_eq!(drawn.iter().map(|guard| &guard.name).collect::<HashSet<_>>().len(), 2);
}

#[test]
#[ignore = "needs the reference data"]
fn the_consensus_is_adopted_and_cached_but_a_tenth_of_the_relays_make_no_view() {
    let Public { mut directory, home, consensus, .. } = Public::adopt();
    let missing = |directory: &Directory| -> usize {
        directory.requests(now()).iter().map(|request| request.count).sum()
    };
    assert_eq!(missing(&directory), RELAYS - REAL_MICRODESCRIPTORS);
    assert!(directory.take_view().is_none());
    assert_eq!(directory.missing_recommended, "");

    let authorities = Authorities::public();
    let rng = &mut rand::rng();
    let reopened = Directory::open(&authorities, DirectoryUse::Client, home.path(), now(), rng);
    assert_eq!(missing(&reopened), RELAYS - REAL_MICRODESCRIPTORS);
    let cached = Directory::cached_microdescriptors(home.path());
    assert_eq!(microdescriptors::split(&cached).count(), REAL_MICRODESCRIPTORS);

    let altered = consensus.replacen("Wmg=4235", "Wmg=4236", 1);
    assert_eq!(directory.consider(altered, now(), rng), Err(DirectoryError::Forged));
}

#[tokio::test(start_paused = true)]
#[ignore = "needs the reference data"]
async fn exit_paths_keep_to_flags_policies_families_subnets_and_weights() {
    let mut public = Public::adopt();
    let view = public.complete();
    let paths = public.paths(&view).await;
    for port in [443, 22] {
        for _ in 0..DRAWS / 3 {
            let path = public.draw(&paths, &view, Purpose::Exit(ExitNeed::Ipv4(port)));
            let [guard, middle, exit] = path[..] else { panic!("{} hops", path.len()) };
            assert!(guard.is("Guard Fast Stable") && middle.is("Fast") && exit.is("Fast"));
            assert!(exit.allows(port) && !exit.is("BadExit") && !exit.is("MiddleOnly"));
            assert!(port != 22 || (middle.is("Stable") && exit.is("Stable")));
            // Wme is 0: exits are too scarce to be used in the middle.
            assert_ne!(middle.class(), 'e');
            for (one, other) in [(guard, middle), (guard, exit), (middle, exit)] {
                assert_ne!(one.subnet, other.subnet);
                assert!(!(one.names(other) && other.names(one)), "{} {}", one.name, other.name);
            }
        }
    }
}

#[tokio::test(start_paused = true)]
#[ignore = "needs the reference data"]
async fn onion_paths_keep_to_two_guards_four_vanguards_and_the_weights() {
    let mut public = Public::adopt();
    let view = public.complete();
    let paths = public.paths(&view).await;
    let everyone: Vec<_> = view.relays().collect();
    assert_eq!(everyone.len(), RELAYS);

    let onion =
        everyone[..DRAWS].iter().map(|last| public.draw(&paths, &view, Purpose::Onion(last)));
    let rendezvous = (0..DRAWS).map(|_| public.draw(&paths, &view, Purpose::Rendezvous));
    let drawn: Vec<_> = onion.chain(rendezvous).collect();
    let hop = |number: usize| drawn.iter().map(|path| path[number]).collect::<Vec<_>>();
    assert_are_two_guards(&hop(0));
    assert!(hop(1).iter().all(|vanguard| vanguard.is("Fast Stable")));
    assert_eq!(hop(1).iter().map(|vanguard| &vanguard.name).collect::<HashSet<_>>().len(), 4);
    // A spare circuit may come to carry a long-lived stream, so all its relays are Stable.
    public.assert_weighted(&hop(2)[..DRAWS], 'm', |relay| relay.is("Fast Stable"));
    public
        .assert_weighted(&hop(2)[DRAWS..], 'm', |it| it.is("Fast Stable") && !it.is("MiddleOnly"));
    for run in drawn.iter().flat_map(|path| path.windows(3)) {
        assert_eq!(run.iter().map(|relay| &relay.name).collect::<HashSet<_>>().len(), 3);
    }
}

#[test]
#[ignore = "needs the reference data"]
fn introduction_points_and_descriptor_directories_are_fit_for_their_work() {
    let mut public = Public::adopt();
    let view = public.complete();
    let rng = &mut rand::rng();
    let rules = crate::RelayRules::default();
    let pick = |_| public.listed(&rules.pick_introduction_point(&view, [], rng).unwrap());
    let points: Vec<_> = (0..DRAWS / 10).map(pick).collect();
    public.assert_weighted(&points, 'm', |it| it.is("Fast Stable") && !it.is("MiddleOnly"));

    assert_eq!(view.publication_periods().len(), 2);
    for _ in 0..100 {
        let id = rand::random::<[u8; 32]>().into();
        let filled = view.directories_to_fill(id, view.time_period());
        let asked = view.directories_to_ask(id, rng);
        assert_eq!((filled.len(), asked.len()), (8, 6));
        assert!(asked.iter().all(|directory| filled.contains(directory)));
        assert!(filled.iter().all(|directory| public.listed(directory).is("HSDir")));
    }
}

#[test]
#[ignore = "needs the reference data"]
fn a_missing_protocol_earns_one_warning_if_recommended_and_a_refusal_if_required() {
    let mut public = Public::adopt();
    let for_relays = "Cons=2 Desc=2 DirCache=2 FlowCtrl=1-2 HSDir=2 HSIntro=4 HSRend=2 Link=4-5 \
        LinkAuth=3 Microdesc=2 Relay=2-4";
    assert_eq!(public.complete().relay_protocols_beyond(for_relays), "HSIntro=5");

    let mut adopt_without = |protocol: &str| {
        let directory = &mut public.directory;
        directory.consensus = None;
        directory.supported = SUPPORTED.replace(protocol, "").parse().unwrap();
        directory.consider(public.consensus.clone(), now(), &mut rand::rng())
    };
    let log = tempfile::NamedTempFile::new().unwrap();
    let subscriber = tracing_subscriber::fmt().with_writer(log.reopen().unwrap()).finish();
    tracing::subscriber::with_default(subscriber, || {
        assert_eq!([adopt_without("HSDir=2 "), adopt_without("HSDir=2 ")], [Ok(()), Ok(())]);
    });
    let log = std::fs::read_to_string(log.path()).unwrap();
    assert_eq!(log.matches("The network recommends HSDir=2, which").count(), 1, "{log}");
    assert_eq!(adopt_without("Link=4-5 "), Err(DirectoryError::Obsolete("Link=4".into())));
}
