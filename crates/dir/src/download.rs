//! Keeps the directory current: says what to fetch and when, and checks what comes back
//! (<https://spec.torproject.org/dir-spec/client-operation.html>).

mod cache;
#[cfg(test)]
mod fuzz;
mod key_list;
mod microdescriptors;
#[cfg(test)]
mod public_directory;
mod request;
#[cfg(test)]
mod tests;
mod trust;

use std::collections::{HashMap, HashSet};
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use data_encoding::BASE64_NOPAD;
use rand::{Rng, RngExt};
use tearless_proto::Params;
use tearless_proto::certified::KeyList;
use tor_checkable::TimeBound;
use tor_consdiff::DiffSizeStrictness;
use tor_netdir::{MdReceiver, PartialNetDir};
use tor_netdoc::doc::authcert::AuthCertKeyIds;
use tor_netdoc::doc::microdesc::MdDigest;
use tor_netdoc::doc::netstatus::{Lifetime, MdConsensus, NetParams};
use tor_protover::Protocols;

use crate::authorities::Authorities;
use crate::guards::GuardCandidates;
use crate::view::{Documents, KemKeys, Listing, View, is_reasonably_live, usable_until};
use cache::{Cache, Entry};
use key_list::Pinned;
use microdescriptors::MicrodescriptorFile;
pub use request::Request;
use request::RequestKind;
use trust::{Trust, Verdict};

/// The protocols that we speak as a client.
const SUPPORTED: &str = "Cons=1-2 Desc=1-4 DirCache=1-2 FlowCtrl=1-2 HSDir=2 HSIntro=4-5 \
    HSRend=1-2 Link=4-5 Microdesc=1-3 Relay=1-6";
/// A newer consensus begins at least this long after ours, or half the time between two.
const NEWER_BY: Duration = Duration::from_secs(180);
/// A consensus that comes longer than this before its time shows that our clock is behind.
const TOLERATED_EARLINESS: Duration = Duration::from_secs(60);
/// Caches keep no diffs from an older consensus.
const OLDEST_DIFF_BASE: Duration = Duration::from_secs(72 * 3600);
/// Parsing comes before any signature is checked, and takes far more memory for a line or a word
/// than its text does. These leave room for a consensus of 30,000 relays.
const MAX_LINES: usize = 250_000;
const MAX_WORDS: usize = 1_500_000;

/// Why a directory server's answer was refused.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum DirectoryError {
    /// It does not parse.
    #[error("the document is malformed")]
    Malformed,
    /// It has more lines or words than any honest one.
    #[error("the document has too many lines or words")]
    TooLarge,
    /// It lacks valid signatures from more than half of the authorities.
    #[error("the consensus is not signed by a majority of the authorities")]
    Forged,
    /// The pinned ML-DSA key has not signed a list for it, or the server withholds that.
    #[error(
        "the consensus comes without a list signed by the pinned post-quantum key; if every \
         server fails so, check mldsa= on the DirAuthority line"
    )]
    Unlisted,
    /// A diff did not lead to the consensus that it promised.
    #[error("the consensus diff does not apply")]
    BadDiff,
    /// It is no newer than ours. Accepting it would let a cache turn back time.
    #[error("the server has no newer consensus")]
    NotNewer,
    /// It is more than a day from being valid.
    #[error("the consensus is not valid at this time; check this computer's clock")]
    Untimely,
    /// The authorities require protocols that we lack.
    #[error("the network requires {0}, which this version lacks; upgrade Tearless")]
    Obsolete(String),
    /// Most of what was asked for is not in it.
    #[error("the server lacks the documents asked for")]
    Incomplete,
}

/// What the directory is kept for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum DirectoryUse {
    /// Choosing paths.
    #[default]
    Client,
    /// Choosing paths, and believing only what the pinned ML-DSA key vouches for. Without a pin, no
    /// relay has an ML-KEM key.
    StrictClient,
    /// Choosing paths, and serving the directory. It is fetched earlier, and its texts are kept.
    /// With a pin, it is strict.
    Cache,
}

/// The documents that we hold, and those that we still need.
pub struct Directory {
    signers: Vec<[u8; 20]>,
    testing: bool,
    kept_for: DirectoryUse,
    cache: Cache,
    trust: Trust,
    pinned: Option<Pinned>,
    consensus: Option<Accepted>,
    unverified: Option<Unverified>,
    /// A request for the certificates that the accepted consensus could do without. It is sent
    /// once.
    other_certificates: Option<Request>,
    /// The possible guards in a consensus that came before any view, until the caller takes them.
    guard_candidates: Option<GuardCandidates>,
    /// The accepted consensus, for as long as some of its microdescriptors are missing.
    partial: Option<PartialNetDir>,
    partial_changed: bool,
    microdescriptors: MicrodescriptorFile,
    supported: Protocols,
    /// The recommended protocols that we lack, as last reported.
    missing_recommended: String,
    view: Option<Arc<View>>,
    /// How long before its time the latest authentic consensus came, until the caller takes it.
    earliness: Option<Duration>,
}

/// A consensus that cannot be judged before its key list or some certificates have come.
struct Unverified {
    text: String,
    awaited: Request,
}

/// The consensus that we hold.
struct Accepted {
    text: String,
    /// The digest by which diffs name it; `None` once a diff from it has failed.
    diff_base: Option<[u8; 32]>,
    lifetime: Lifetime,
    refresh_at: SystemTime,
    params: Params,
    /// The microdescriptors that it lists, and in a cache those that the consensus before listed.
    listed: HashSet<MdDigest>,
    listed_before: HashSet<MdDigest>,
    /// Its own key list, and in a cache the one before. Empty unless a pin is in force.
    key_lists: Vec<KeyList>,
    kem_keys: KemKeys,
    listing: Arc<Listing>,
}

impl Directory {
    /// Starts from whatever in `cache_directory` still verifies.
    pub fn open(
        authorities: &Authorities,
        kept_for: DirectoryUse,
        cache_directory: &Path,
        now: SystemTime,
        rng: &mut impl Rng,
    ) -> Self {
        let cache = Cache(cache_directory.to_owned());
        let mut directory = Self {
            signers: authorities.signers.clone(),
            testing: authorities.testing,
            kept_for,
            microdescriptors: MicrodescriptorFile::open(cache.path(Entry::Microdescriptors)),
            cache,
            trust: Trust::new(&authorities.signers),
            pinned: authorities.pin.filter(|_| kept_for != DirectoryUse::Client).map(Pinned::new),
            consensus: None,
            unverified: None,
            other_certificates: None,
            guard_candidates: None,
            partial: None,
            partial_changed: false,
            supported: SUPPORTED.parse().expect("the list is well formed"),
            missing_recommended: String::new(),
            view: None,
            earliness: None,
        };
        let certificates = directory.cache.read(Entry::Certificates);
        directory.trust.add_certificates(&certificates, now);
        if let Some(pinned) = &mut directory.pinned
            && pinned.add(&directory.cache.read_bytes(Entry::KeyList)).is_err()
        {
            tracing::debug!("No usable key list is cached.");
        }
        directory.cache.convert_consensus();
        // Without our certificates it is one that tor has left, and may be of any age.
        let cached = directory.cache.read(Entry::Consensus);
        if !cached.is_empty()
            && !certificates.is_empty()
            && let Err(error) = directory.consider(cached, now, rng)
        {
            tracing::debug!("No usable consensus is cached: {error}.");
        }
        // Servers keep no old lists, and must not be blamed for lacking this one.
        directory.unverified.take_if(|unverified| unverified.awaited.is_for_key_list());
        directory
    }

    /// The consensus in a cache, as its text. It is empty if there is none.
    pub fn cached_consensus(cache_directory: &Path) -> String {
        Cache(cache_directory.to_owned()).read(Entry::Consensus)
    }

    /// The texts of the microdescriptors that the consensus in a cache lists.
    pub fn cached_microdescriptors(cache_directory: &Path) -> String {
        let cache = Cache(cache_directory.to_owned());
        let consensus = cache.read(Entry::Consensus);
        let listed = consensus.lines().filter_map(|line| {
            BASE64_NOPAD.decode(line.strip_prefix("m ")?.as_bytes()).ok()?.try_into().ok()
        });
        MicrodescriptorFile::open(cache.path(Entry::Microdescriptors))
            .texts(listed)
            .map(|(_, text)| text)
            .collect()
    }

    /// The text of one microdescriptor in a cache.
    pub fn cached_microdescriptor(cache_directory: &Path, digest: [u8; 32]) -> Option<String> {
        let path = Cache(cache_directory.to_owned()).path(Entry::Microdescriptors);
        let file = MicrodescriptorFile::open(path);
        file.texts([digest]).next().map(|(_, text)| text)
    }

    /// By how many seconds our clock is wrong at least, if a consensus has shown that since the last
    /// call. They are negative, since only a clock that is behind can be found out so.
    pub fn take_clock_skew(&mut self) -> Option<i64> {
        Some(-i64::try_from(self.earliness.take()?.as_secs()).ok()?)
    }

    /// What to fetch now. With nothing, ask again at [`Self::refresh_at`].
    pub fn requests(&self, now: SystemTime) -> Vec<Request> {
        if let Some(unverified) = &self.unverified {
            return vec![unverified.awaited.clone()];
        }
        let missing = self.partial.iter().flat_map(|partial| partial.missing_microdescs());
        let batches = Request::microdescriptors(missing.copied().collect());
        let consensus = (self.refresh_at() <= now).then(|| {
            let Some(Accepted { lifetime, diff_base, .. }) = &self.consensus else {
                return Request::consensus(&self.signers, None, None);
            };
            // Caches compare with the start of a consensus's life.
            let since = lifetime.valid_after() + NEWER_BY.min(lifetime.voting_period() / 2);
            let base =
                diff_base.as_ref().filter(|_| now <= lifetime.valid_after() + OLDEST_DIFF_BASE);
            Request::consensus(&self.signers, Some(since), base)
        });
        self.other_certificates.clone().into_iter().chain(batches).chain(consensus).collect()
    }

    /// The possible guards in a first consensus, so that our guards can be asked for the
    /// microdescriptors. They are returned once.
    pub fn take_guard_candidates(&mut self) -> Option<GuardCandidates> {
        self.guard_candidates.take()
    }

    /// tor asks by signing key only if it has another certificate of the same authority.
    fn request_certificates(&self, missing: &[AuthCertKeyIds]) -> Request {
        if missing.iter().any(|ids| self.trust.knows(&ids.id_fingerprint)) {
            return Request::certificates(missing);
        }
        let unknown = self.signers.iter().copied().filter(|&id| !self.trust.knows(&id.into()));
        Request::current_certificates(&unknown.collect::<Vec<_>>())
    }

    /// When to look for the next consensus.
    pub fn refresh_at(&self) -> SystemTime {
        self.consensus.as_ref().map_or(SystemTime::UNIX_EPOCH, |held| held.refresh_at)
    }

    /// Makes the next consensus due now. The schedule means nothing once the clock has jumped.
    pub fn refresh_now(&mut self) {
        if let Some(held) = &mut self.consensus {
            held.refresh_at = SystemTime::UNIX_EPOCH;
        }
    }

    /// The time between consensuses, if we hold one.
    pub fn voting_interval(&self) -> Option<Duration> {
        self.consensus.as_ref().map(|held| held.lifetime.voting_period())
    }

    /// Whether the consensus that we hold is past its end, though it may still be usable.
    pub fn has_expired(&self, now: SystemTime) -> bool {
        self.consensus.as_ref().is_some_and(|held| held.lifetime.valid_until() < now)
    }

    /// Takes in the answer to `request`.
    pub fn receive(
        &mut self,
        request: &Request,
        body: Vec<u8>,
        now: SystemTime,
        rng: &mut impl Rng,
    ) -> Result<(), DirectoryError> {
        self.other_certificates.take_if(|_| request.is_optional());
        // A consensus gets one chance to be backed, so that a forged one cannot hold us up.
        let waiting = self.unverified.take_if(|unverified| unverified.awaited.kind == request.kind);
        let waiting = waiting.map(|unverified| unverified.text).ok_or(DirectoryError::Incomplete);
        let text = |body| String::from_utf8(body).map_err(|_| DirectoryError::Malformed);
        let text = |body| text(body).and_then(within_bounds);
        let consensus = match request.kind {
            RequestKind::Microdescriptors => {
                return self.receive_microdescriptors(request, &text(body)?);
            }
            RequestKind::Consensus => match text(body)? {
                diff if tor_consdiff::looks_like_diff(&diff) => {
                    within_bounds(self.apply_diff(&diff)?)?
                }
                whole => whole,
            },
            RequestKind::Certificates
            | RequestKind::CurrentCertificates
            | RequestKind::OtherCertificates => {
                self.trust.add_certificates(&text(body)?, now);
                self.cache.write(Entry::Certificates, self.trust.certificate_texts());
                if request.is_optional() {
                    return Ok(());
                }
                waiting?
            }
            RequestKind::KeyList => {
                self.pinned.as_mut().ok_or(DirectoryError::Unlisted)?.add(&body)?;
                waiting?
            }
        };
        self.consider(consensus, now, rng)?;
        match (&self.unverified, &self.consensus) {
            (Some(Unverified { awaited, .. }), _) if awaited.kind == request.kind => {
                self.request_failed(request);
                return Err(match request.kind {
                    RequestKind::KeyList => DirectoryError::Unlisted,
                    _ => DirectoryError::Incomplete,
                });
            }
            (None, Some(held)) => {
                if let Some(list) = held.key_lists.first() {
                    self.cache.write(Entry::KeyList, [list.encoded()]);
                }
                self.cache.write(Entry::Consensus, [&held.text]);
            }
            _ => {}
        }
        Ok(())
    }

    /// Notes that `request` got no answer. A consensus that its server cannot back with
    /// certificates or a key list is forgotten: it may be forged.
    pub fn request_failed(&mut self, request: &Request) {
        self.other_certificates.take_if(|_| request.is_optional());
        self.unverified.take_if(|unverified| unverified.awaited.kind == request.kind);
    }

    /// A new view, if what has arrived since the last call makes one that is complete enough.
    pub fn take_view(&mut self) -> Option<Arc<View>> {
        let held = self.consensus.as_ref().filter(|_| self.partial_changed)?;
        self.partial_changed = false;
        self.microdescriptors
            .prune(|digest| held.listed.contains(digest) || held.listed_before.contains(digest));
        let documents = (self.kept_for == DirectoryUse::Cache).then(|| Documents {
            consensus: held.text.clone(),
            valid_after: held.lifetime.valid_after(),
            certificates: self.trust.certificates(),
            microdescriptors: self.served_microdescriptors(held),
            key_lists: held.key_lists.clone(),
        });
        let complete = self.partial.take_if(|partial| partial.n_missing() == 0);
        let netdir = complete.or_else(|| self.partial.clone())?.unwrap_if_sufficient().ok()?;
        let params = held.params.clone();
        let kem_keys = held.kem_keys.clone();
        let view = View::new(netdir, params, kem_keys, documents, self.testing);
        self.view = Some(Arc::new(view.with_listing(held.listing.clone())));
        self.view.clone()
    }

    fn receive_microdescriptors(
        &mut self,
        request: &Request,
        text: &str,
    ) -> Result<(), DirectoryError> {
        let Some(partial) = &mut self.partial else { return Ok(()) };
        let added = microdescriptors::add(partial, text);
        // A server that hands them out one by one must not keep us from asking another.
        let is_enough = 2 * added.len() >= request.count;
        self.partial_changed |= !added.is_empty();
        self.microdescriptors.add(&added);
        is_enough.then_some(()).ok_or(DirectoryError::Incomplete)
    }

    fn apply_diff(&mut self, diff: &str) -> Result<String, DirectoryError> {
        let held = self.consensus.as_mut().ok_or(DirectoryError::BadDiff)?;
        let result = held.diff_base.and_then(|base| {
            let strictness = DiffSizeStrictness::Apply;
            let result = tor_consdiff::apply_diff(&held.text, diff, Some(base), strictness).ok()?;
            result.check_digest().is_ok().then(|| result.to_string())
        });
        if result.is_none() {
            held.diff_base = None;
        }
        tracing::debug!("Received a consensus diff; it applies: {}.", result.is_some());
        result.ok_or(DirectoryError::BadDiff)
    }

    /// Adopts the consensus in `text` if it is genuine, timely and newer than ours, or else notes
    /// what is needed to judge it.
    fn consider(
        &mut self,
        text: String,
        now: SystemTime,
        rng: &mut impl Rng,
    ) -> Result<(), DirectoryError> {
        let (signed, _, consensus) =
            MdConsensus::parse(&text).map_err(|_| DirectoryError::Malformed)?;
        // Diffs and key lists name a consensus by the same digest.
        let digest = KeyList::digest_of(signed);
        // This comes first: until it passes, nothing that the consensus says may have any effect.
        let key_list = self.pinned.as_ref().and_then(|pinned| pinned.list_for(&digest));
        if self.pinned.is_some() && key_list.is_none() {
            self.unverified = Some(Unverified { text, awaited: Request::key_list(&digest) });
            return Ok(());
        }
        // Its time is checked below, with the tolerance that clients have.
        let verdict = self.trust.judge(consensus.dangerously_assume_timely(), now);
        // The list shows that the consensus is genuine, so it may be a certificate that is not.
        if verdict.is_err() && key_list.is_some() {
            self.trust.forget_certificates();
        }
        let (consensus, other_certificates) = match verdict? {
            Verdict::Authentic(consensus, missing) => (*consensus, missing),
            Verdict::Needs(certificates) => {
                self.unverified =
                    Some(Unverified { text, awaited: self.request_certificates(&certificates) });
                return Ok(());
            }
        };
        let lifetime = consensus.lifetime().clone();
        let earliness = lifetime.valid_after().duration_since(now).ok();
        self.earliness = earliness.filter(|&earliness| earliness > TOLERATED_EARLINESS);
        if !is_reasonably_live(&lifetime, now) {
            return Err(DirectoryError::Untimely);
        }
        let held_since = self.consensus.as_ref().map(|held| held.lifetime.valid_after());
        if held_since >= Some(lifetime.valid_after()) {
            return Err(DirectoryError::NotNewer);
        }
        let protocols = consensus.client_protocol_status();
        let lacking = protocols.required_protocols().difference(&self.supported);
        if !lacking.is_empty() {
            return Err(DirectoryError::Obsolete(lacking.to_string()));
        }
        self.note_missing(
            protocols.recommended_protocols().difference(&self.supported).to_string(),
        );

        let before = self.consensus.take().filter(|_| self.kept_for == DirectoryUse::Cache);
        let list_before = before.as_ref().and_then(|before| before.key_lists.first().cloned());
        let kem_keys = |list| key_list::kem_keys(list, usable_until(&lifetime));
        // A clock that is behind must not keep us on one consensus for longer than it lives.
        let life =
            lifetime.valid_until().duration_since(lifetime.valid_after()).unwrap_or_default();
        self.consensus = Some(Accepted {
            kem_keys: key_list.as_ref().map(kem_keys).unwrap_or_default(),
            key_lists: key_list.into_iter().chain(list_before).collect(),
            listed_before: before.map(|before| before.listed).unwrap_or_default(),
            text,
            diff_base: Some(digest),
            refresh_at: refresh_time(&lifetime, self.kept_for, rng).min(now + life),
            params: consensus.params().iter().map(|(name, &value)| (name, value)).collect(),
            listed: consensus.relays().iter().map(|relay| *relay.md_digest()).collect(),
            listing: Listing::of(&consensus),
            lifetime,
        });
        self.other_certificates = (!other_certificates.is_empty()).then(|| {
            let mut request = self.request_certificates(&other_certificates);
            request.kind = RequestKind::OtherCertificates;
            request
        });
        let is_first = self.view.is_none() && self.kept_for != DirectoryUse::Cache;
        self.guard_candidates = is_first.then(|| GuardCandidates::of(&consensus));
        self.start_view(consensus);
        Ok(())
    }

    /// The authorities recommend a protocol some time before they require it, and from then on we
    /// could not use their consensus. Each change is reported once.
    fn note_missing(&mut self, recommended: String) {
        if recommended != self.missing_recommended && !recommended.is_empty() {
            tracing::warn!(
                "The network recommends {recommended}, which this version lacks. Upgrade Tearless: \
                 it will stop working once that is required."
            );
        }
        self.missing_recommended = recommended;
    }

    /// The texts of the microdescriptors that a cache serves. Clients may still hold the consensus
    /// before `held`, so those that it listed are among them.
    fn served_microdescriptors(&self, held: &Accepted) -> HashMap<MdDigest, Arc<[u8]>> {
        let earlier = self.view.as_ref().and_then(|view| view.documents());
        let mut served = HashMap::new();
        let mut on_disk = Vec::new();
        for &digest in held.listed.union(&held.listed_before) {
            match earlier.and_then(|documents| documents.microdescriptors.get(&digest)) {
                Some(text) => drop(served.insert(digest, text.clone())),
                None => on_disk.push(digest),
            }
        }
        let texts = self.microdescriptors.texts(on_disk);
        served.extend(texts.map(|(digest, text)| (digest, text.as_bytes().into())));
        served
    }

    /// Begins a view of `consensus` with the microdescriptors that we already have.
    fn start_view(&mut self, consensus: MdConsensus) {
        let mut overrides = NetParams::new();
        if self.testing {
            // On a test network tor ignores this parameter, and makes a period last 24 votes.
            let minutes = 24 * consensus.lifetime().voting_period().as_secs() / 60;
            overrides.set("hsdir_interval".into(), minutes.try_into().unwrap_or(i32::MAX));
        }
        let mut partial = PartialNetDir::new(consensus, Some(&overrides));
        if let Some(view) = &self.view {
            partial.fill_from_previous_netdir(view.netdir.clone());
        }
        let missing: Vec<MdDigest> = partial.missing_microdescs().copied().collect();
        for (_, text) in self.microdescriptors.texts(missing) {
            microdescriptors::add_one(&mut partial, &text);
        }
        self.partial = Some(partial);
        self.partial_changed = true;
    }
}

fn within_bounds(text: String) -> Result<String, DirectoryError> {
    let fits = text.split('\n').nth(MAX_LINES).is_none()
        && text.split_ascii_whitespace().nth(MAX_WORDS).is_none();
    fits.then_some(text).ok_or(DirectoryError::TooLarge)
}

/// A cache fetches soon after the next consensus is out, and a client once caches have it.
fn refresh_time(lifetime: &Lifetime, kept_for: DirectoryUse, rng: &mut impl Rng) -> SystemTime {
    if kept_for == DirectoryUse::Cache {
        let interval = lifetime.voting_period();
        return lifetime.fresh_until() + rng.random_range(interval / 20..=interval / 2);
    }
    let earliest = lifetime.fresh_until() + lifetime.voting_period() * 3 / 4;
    let remaining = lifetime.valid_until().duration_since(earliest).unwrap_or_default();
    earliest + rng.random_range(Duration::ZERO..=remaining * 7 / 8)
}
