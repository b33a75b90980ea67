//! Secret groups for the layers that `HSLayer2Nodes` and `HSLayer3Nodes` name
//! (<https://spec.torproject.org/vanguards-spec/>).
//!
//! As with vanguards of our own, naming any relay must rule out exactly one member. Here the members
//! come first, so each relay is given to the member with which it has the best secret score. A new
//! member then takes a fair share of relays from every group, and is one among them. No other relay
//! changes its group, so a peer cannot find the members as the relays that stay.

use std::path::Path;
use std::sync::OnceLock;

use aws_lc_rs::hmac;
use serde::Deserialize;
use serde_json::{Value, json};
use tearless_proto::RelayIdentity;
use tor_llcrypto::pk::rsa::RsaIdentity;
use tor_netdir::Relay;

use crate::state_file::{GuardsError, StateFile};

const FILE_NAME: &str = "tearless-layers.json";

/// The secret that decides the groups. The members outlast a restart, and so must the groups.
#[derive(Default)]
pub(crate) struct NamedGroups(OnceLock<[u8; 32]>);

impl NamedGroups {
    /// Takes the secret from `directory`, or leaves a new one there, unless there is one already.
    pub(crate) fn keep_in(&self, directory: &Path) -> Result<(), GuardsError> {
        if self.0.get().is_some() {
            return Ok(());
        }
        let interpret = |state: &Value| <[u8; 32]>::deserialize(state).ok();
        let path = directory.join(FILE_NAME);
        let (file, kept) = StateFile::open(&path, "vanguards' groups", interpret)?;
        let secret = *self.0.get_or_init(|| kept.unwrap_or_else(rand::random));
        if kept.is_some() { Ok(()) } else { file.write(|| json!(secret)) }
    }

    /// Fails if the secret in `directory` cannot be read, and changes nothing.
    pub(crate) fn check(directory: &Path) -> Result<(), GuardsError> {
        StateFile::read(&directory.join(FILE_NAME)).map(drop)
    }

    /// The one of `members` that naming `relay` rules out.
    pub(crate) fn member_ruled_out_by(
        &self,
        members: &[Relay<'_>],
        relay: &RelayIdentity,
    ) -> Option<RsaIdentity> {
        let key = hmac::Key::new(hmac::HMAC_SHA256, self.0.get_or_init(rand::random));
        let tag = number(hmac::sign(&key, &relay.rsa).as_ref());
        let score = |member: &RsaIdentity| {
            (member.as_bytes() == relay.rsa, mix(tag ^ number(member.as_bytes())))
        };
        members.iter().map(|member| *member.rsa_id()).max_by_key(score)
    }
}

fn number(bytes: &[u8]) -> u64 {
    bytes.first_chunk().map_or(0, |bytes| u64::from_be_bytes(*bytes))
}

/// SplitMix64's finaliser. The secrecy is the tag's; this only makes the scores unrelated, at a cost
/// that a layer of a whole country can bear.
fn mix(value: u64) -> u64 {
    let value = (value ^ (value >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let value = (value ^ (value >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    value ^ (value >> 31)
}
