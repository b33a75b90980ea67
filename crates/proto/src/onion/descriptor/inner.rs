//! A descriptor's innermost layer: what the service offers, and its introduction points
//! (<https://spec.torproject.org/rend-spec/hsdesc-encrypt.html>).

use std::time::SystemTime;

use data_encoding::BASE64;
use tor_llcrypto::pk::ed25519::Keypair;
use tor_llcrypto::pk::keymanip::convert_curve25519_to_ed25519_public;
use tor_protover::{ProtoKind, Protocols};

use super::certificate::CertificateItem;
use super::{Defences, Descriptor, DescriptorError};
use crate::document::{self, Item};
use crate::handshake::Features;
use crate::{Capabilities, KemKey, LinkSpecifiers};

const MAX_INTRODUCTION_POINTS: usize = 20;
const UPGRADE: &str = "pq-upgrade";
const UPGRADE_VERSION: &str = "2";
const INTRODUCTION_POINT: &str = "introduction-point";

/// What a client may ask of a service.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ServiceCapabilities {
    /// The cells between SENDMEs, if it has congestion control.
    pub sendme_increment: Option<u8>,
    /// Whether it has Counter Galois Onion.
    pub cgo: bool,
    /// Whether it has the post-quantum upgrade, which needs both of those.
    pub post_quantum: bool,
}

impl ServiceCapabilities {
    /// Whether a client that takes all of it gets the upgrade.
    pub fn upgrades(self) -> bool {
        self.best() == Features::PostQuantum
    }

    pub(crate) fn best(self) -> Features {
        Features::best(self.sendme_increment.is_some(), self.cgo, self.post_quantum)
    }
}

/// A relay that passes requests on to a service.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct IntroductionPoint {
    /// The relay.
    pub specifiers: LinkSpecifiers,
    /// Its ntor key.
    pub onion_key: [u8; 32],
    /// The key that names the service's circuit at that relay.
    pub auth_key: [u8; 32],
    /// The service's X25519 key for requests through this introduction point.
    pub encryption_key: [u8; 32],
}

pub(super) fn encode(
    descriptor: &Descriptor,
    single_onion: bool,
    signing: &Keypair,
    now: SystemTime,
) -> Result<String, DescriptorError> {
    let Descriptor { offer, kem_key, defences, introduction_points, .. } = descriptor;
    let mut lines = vec!["create2-formats 2".to_owned()];
    lines.extend(single_onion.then(|| "single-onion-service".to_owned()));
    lines.extend(offer.sendme_increment.map(|cells| format!("flow-control 1-2 {cells}")));
    lines.extend(offer.cgo.then(|| "proto Relay=5-6".to_owned()));
    lines.extend(offer.post_quantum.then(|| match kem_key {
        Some(key) => format!("{UPGRADE} {UPGRADE_VERSION} {}", BASE64.encode(key.as_bytes())),
        None => format!("{UPGRADE} {UPGRADE_VERSION}"),
    }));
    lines.extend(defences.encode());
    for point in introduction_points {
        let as_ed25519 = convert_curve25519_to_ed25519_public(&point.encryption_key.into(), 0)
            .ok_or(DescriptorError::Malformed("enc-key"))?;
        lines.extend([
            format!("{INTRODUCTION_POINT} {}", BASE64.encode(point.specifiers.as_bytes())),
            format!("onion-key ntor {}", BASE64.encode(&point.onion_key)),
            CertificateItem::AUTH.issue(point.auth_key, signing, now),
            format!("enc-key ntor {}", BASE64.encode(&point.encryption_key)),
            CertificateItem::ENCRYPTION.issue(as_ed25519.to_bytes(), signing, now),
        ]);
    }
    Ok(lines.join("\n") + "\n")
}

pub(super) fn decode(
    text: &str,
    revision: u64,
    signing_key: &[u8; 32],
    now: SystemTime,
) -> Result<Descriptor, DescriptorError> {
    let items = document::split(text)?;
    let header_len = items.iter().take_while(|item| item.keyword != INTRODUCTION_POINT).count();
    let (header, rest) = items.split_at(header_len);
    document::required(header, "create2-formats", |item| {
        item.arguments().find(|&kind| kind == "2")
    })?;
    if document::optional(header, "intro-auth-required")?.is_some() {
        return Err(DescriptorError::Malformed("intro-auth-required"));
    }
    // As in tor, a bad introduction point costs only itself.
    let points = rest
        .chunk_by(|_, next| next.keyword != INTRODUCTION_POINT)
        .take(MAX_INTRODUCTION_POINTS)
        .filter_map(|items| decode_introduction_point(items, signing_key, now).ok());
    let (offer, kem_key) = decode_offer(header)?;
    let defences = Defences::decode(header)?;
    Ok(Descriptor { revision, offer, kem_key, defences, introduction_points: points.collect() })
}

fn decode_offer(
    header: &[Item<'_>],
) -> Result<(ServiceCapabilities, Option<KemKey>), DescriptorError> {
    let mut offer = ServiceCapabilities::default();
    if let Some(item) = document::optional(header, "flow-control")? {
        let versions = item.arguments().next().unwrap_or_default();
        let versions = Protocols::from_kind_and_versions(ProtoKind::FlowCtrl, versions).ok();
        let increment = item.parsed::<u8>(1).filter(|&cells| cells != 0);
        let (Some(versions), Some(increment)) = (versions, increment) else {
            return Err(DescriptorError::Malformed("flow-control"));
        };
        let offered = Capabilities::from(&versions).congestion_control;
        offer.sendme_increment = offered.then_some(increment);
    }
    if let Some(item) = document::optional(header, "proto")? {
        let protocols = item.arguments().collect::<Vec<_>>().join(" ").parse::<Protocols>();
        let protocols = protocols.map_err(|_| DescriptorError::Malformed("proto"))?;
        offer.cgo = Capabilities::from(&protocols).cgo;
    }
    let of_our_version =
        header.iter().filter(|item| item.arguments().next() == Some(UPGRADE_VERSION));
    let upgrade = document::optional(of_our_version, UPGRADE)?;
    offer.post_quantum = upgrade.is_some();
    // A broken key voids the descriptor, since it must never be a way to a classical connection.
    let kem_key = upgrade.filter(|item| item.arguments().nth(1).is_some()).map(|item| {
        let key = item.decoded::<Vec<u8>>(1).and_then(|bytes| KemKey::parse(&bytes).ok());
        key.ok_or(DescriptorError::Malformed(UPGRADE))
    });
    Ok((offer, kem_key.transpose()?))
}

fn decode_introduction_point(
    items: &[Item<'_>],
    signing_key: &[u8; 32],
    now: SystemTime,
) -> Result<IntroductionPoint, DescriptorError> {
    let ntor_key = |keyword| {
        let of_ntor = items.iter().filter(|item| item.arguments().next() == Some("ntor"));
        document::required(of_ntor, keyword, |item| item.decoded(1))
    };
    CertificateItem::ENCRYPTION.check(items, signing_key, now)?;
    Ok(IntroductionPoint {
        specifiers: document::required(items, INTRODUCTION_POINT, |item| {
            LinkSpecifiers::parse(&item.decoded::<Vec<u8>>(0)?).ok()
        })?,
        onion_key: ntor_key("onion-key")?,
        auth_key: CertificateItem::AUTH.check(items, signing_key, now)?.key,
        encryption_key: ntor_key("enc-key")?,
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::RelayIdentity;

    /// A service signs whatever it likes, so this layer is hostile input too.
    fn decode_edited(
        edit: impl FnOnce(String) -> String,
    ) -> Result<(ServiceCapabilities, usize), DescriptorError> {
        let signing = Keypair::from_bytes(&[1; 32]);
        let now = SystemTime::UNIX_EPOCH;
        let identity = RelayIdentity { rsa: [1; 20], ed25519: None };
        let specifiers = LinkSpecifiers::new(&[([192, 0, 2, 1], 1).into()], identity);
        let mut base_point = [0; 32];
        base_point[0] = 9;
        let point = IntroductionPoint {
            specifiers,
            onion_key: [2; 32],
            auth_key: [3; 32],
            encryption_key: base_point,
        };
        let offer =
            ServiceCapabilities { sendme_increment: Some(31), cgo: true, post_quantum: true };
        let defences = Defences::default();
        let introduction_points = vec![point; 2];
        let kem_key = KemKey::parse(&[0; 1184]).ok();
        let descriptor = Descriptor { revision: 0, offer, kem_key, defences, introduction_points };
        let text = edit(encode(&descriptor, false, &signing, now)?);
        decode(&text, 0, signing.verifying_key().as_bytes(), now)
            .map(|descriptor| (descriptor.offer, descriptor.introduction_points.len()))
    }

    #[test]
    fn unknown_lines_are_skipped_and_a_bad_point_costs_only_itself() {
        let (offer, points) = decode_edited(|text| text).unwrap();
        assert_eq!((offer.best(), points), (Features::PostQuantum, 2));
        for other_version in ["pq-upgrade 1", "pq-upgrade 22"] {
            let other = decode_edited(|text| text.replace("pq-upgrade 2", other_version));
            assert_eq!(other.unwrap().0.best(), Features::Cgo);
        }
        let unknown =
            |text: String| text.replace("\nonion-key", "\nnew 1\nonion-key other x\nonion-key");
        assert_eq!(decode_edited(unknown), Ok((offer, 2)));
        assert_eq!(
            decode_edited(|text| text.replacen("enc-key ntor ", "enc-key ntor !", 1)),
            Ok((offer, 1))
        );
        let older = decode_edited(|text| text.replace("flow-control 1-2", "flow-control 1"));
        assert_eq!(older.unwrap().0.best(), Features::Plain);
    }

    #[test]
    fn a_broken_or_second_key_voids_the_descriptor_and_a_missing_one_keeps_the_upgrade() {
        let edited = |to| decode_edited(|text| text.replace("pq-upgrade 2 AAAA", to));
        for broken in ["pq-upgrade 2 ", "pq-upgrade 2 !AAA", "pq-upgrade 2\npq-upgrade 2 AAAA"] {
            assert_eq!(edited(broken), Err(DescriptorError::Malformed(UPGRADE)), "{broken}");
        }
        assert!(edited("pq-upgrade 2\nunknown ").unwrap().0.upgrades());
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn no_edit_adds_a_point(at: prop::sample::Index, insert in "(-----(BEGIN|END) |[\n 0é=]|introduction-point){1,3}") {
            let result = decode_edited(|mut text| {
                text.insert_str(at.index(text.len()), &insert);
                text
            });
            prop_assert!(result.map_or(0, |(_, points)| points) <= 2);
        }
    }
}
