//! Writes a microdescriptor consensus and its microdescriptors
//! (<https://spec.torproject.org/dir-spec/consensus-formats.html>).

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::SystemTime;

use data_encoding::{BASE64, BASE64_NOPAD, HEXUPPER};
use digest::Digest;
use tearless_dir::Certificate;
use tearless_proto::Target;
use tearless_proto::certified::{KeyList, RelayCertificate};
use tearless_proto::document::{object, time};
use tor_llcrypto::d::{Sha1, Sha256};
use tor_llcrypto::pk::rsa::KeyPair;

use super::Layout;

/// Every relay that exists gets all of these, unless guards are kept apart. None is an exit.
pub(super) const FLAGS: &str = "Fast Guard HSDir Running Stable V2Dir Valid";
pub(super) const FLAGS_OF_GUARDS_ONLY: &str = "Fast Guard Running Stable V2Dir Valid";
pub(super) const FLAGS_OF_NO_GUARDS: &str = "Fast HSDir Running Stable V2Dir Valid";
const CLIENT_PROTOCOLS: &str = "Cons=2 Desc=2 FlowCtrl=1 Link=4 Microdesc=2 Relay=2";
pub(super) const RELAY_PROTOCOLS: &str = "Cons=2 Desc=2 DirCache=2 FlowCtrl=1-2 HSDir=2 HSIntro=4-5 HSRend=2 Link=4-5 LinkAuth=3 Microdesc=2 Relay=2-4";
/// With all relays alike, every position weighs them alike.
const WEIGHTS: &str = "Wbd Wbe Wbg Wbm Wdb Web Wed Wee Weg Wem Wgb Wgd Wgg Wgm Wmb Wmd Wme Wmg Wmm";

/// What the authority keeps of a relay's descriptor.
#[derive(Clone)]
pub(super) struct Listed {
    pub(super) nickname: String,
    pub(super) published: SystemTime,
    pub(super) protocols: String,
    pub(super) flags: &'static str,
    pub(super) bandwidth: u32,
    /// Further lines of its microdescriptor, such as its family and exit policy.
    pub(super) more_lines: String,
    pub(super) target: Target,
    pub(super) certificate: Option<RelayCertificate>,
}

impl Listed {
    /// The digest of its microdescriptor, and the text.
    pub(super) fn microdescriptor(&self) -> ([u8; 32], Arc<[u8]>) {
        let onion_key = BASE64_NOPAD.encode(&self.target.onion_key.unwrap_or_default());
        let identity = BASE64_NOPAD.encode(&self.target.identity().ed25519.unwrap_or_default());
        let more = &self.more_lines;
        let text = format!("onion-key\nntor-onion-key {onion_key}\n{more}id ed25519 {identity}\n");
        (Sha256::digest(&text).into(), text.as_bytes().into())
    }

    fn entry(&self) -> Option<String> {
        let (address, others) = self.target.specifiers.addresses().split_first()?;
        let others: String = others.iter().map(|other| format!("a {other}\n")).collect();
        Some(format!(
            "r {} {} 2038-01-01 00:00:00 {} {} 0\n{others}m {}\ns {}\npr {}\nw Bandwidth={}\n",
            self.nickname,
            BASE64_NOPAD.encode(&self.target.identity().rsa),
            address.ip(),
            address.port(),
            BASE64_NOPAD.encode(&self.microdescriptor().0),
            self.flags,
            self.protocols,
            self.bandwidth,
        ))
    }
}

/// A consensus before it is signed.
pub(super) struct Draft<'a> {
    pub(super) layout: &'a Layout,
    pub(super) valid_after: SystemTime,
    pub(super) previous_shared_random: [u8; 32],
    pub(super) current_shared_random: [u8; 32],
    /// They must be in the order of their RSA identities.
    pub(super) relays: &'a [Listed],
    /// Whether guards have any weight as middles, and so as introduction and rendezvous points.
    pub(super) guards_are_middles: bool,
}

impl Draft<'_> {
    /// The consensus, and the digest by which its key list names it.
    pub(super) fn sign(
        &self,
        certificate: &Certificate,
        key: &KeyPair,
    ) -> Option<(String, [u8; 32])> {
        let interval = self.layout.vote_interval;
        let valid_after = time(self.valid_after);
        let fresh_until = time(self.valid_after + interval);
        let valid_until = time(self.valid_after + 3 * interval);
        let previous = BASE64.encode(&self.previous_shared_random);
        let current = BASE64.encode(&self.current_shared_random);
        let authority = HEXUPPER.encode(&certificate.authority);
        let signing_key = HEXUPPER.encode(&certificate.signing_key);
        let host = self.layout.authority.advertise.ip();
        let port = self.layout.authority.advertise.port();

        // tor works a test network's period out from the interval; others read this parameter.
        let mut params = BTreeMap::from([
            ("cc_alg", 2),
            ("hsdir_interval", i32::try_from(interval.as_secs() * 24 / 60).ok()?),
        ]);
        params.extend(self.layout.params.iter().map(|(name, value)| (name.as_str(), *value)));
        let params: String =
            params.iter().map(|(name, value)| format!(" {name}={value}")).collect();
        let entries: String = self.relays.iter().filter_map(Listed::entry).collect();
        let weight = |name| if name == "Wmg" && !self.guards_are_middles { 0 } else { 10_000 };
        let weights: String =
            WEIGHTS.split(' ').map(|name| format!(" {name}={}", weight(name))).collect();
        // There is no vote, so its digest is that of the entries.
        let vote = HEXUPPER.encode(&Sha1::digest(&entries));

        let signed = format!(
            "network-status-version 3 microdesc\nvote-status consensus\nconsensus-method 35\n\
             valid-after {valid_after}\nfresh-until {fresh_until}\nvalid-until {valid_until}\n\
             voting-delay 2 2\nknown-flags Exit {FLAGS}\n\
             required-client-protocols {CLIENT_PROTOCOLS}\nrequired-relay-protocols {RELAY_PROTOCOLS}\n\
             params{params}\n\
             shared-rand-previous-value 1 {previous}\nshared-rand-current-value 1 {current}\n\
             dir-source auth0 {authority} {host} {host} {port} {port}\ncontact lab\nvote-digest {vote}\n\
             {entries}directory-footer\nbandwidth-weights{weights}\ndirectory-signature "
        );
        let signature = object("SIGNATURE", &key.sign(&Sha256::digest(&signed)).ok()?);
        let text = format!("{signed}sha256 {authority} {signing_key}\n{signature}\n");
        Some((text, KeyList::digest_of(&signed)))
    }
}
