//! Onion service descriptors.

use std::time::Duration;

use tearless_proto::onion::{BlindedSecret, Descriptor, DescriptorError, Offer};

use crate::peers::{introduction_point, rng, service_keys, today};

pub fn descriptor(points: u8) -> Descriptor {
    let introduction_points = (1..=points).map(|number| introduction_point(number).0).collect();
    Descriptor {
        revision: 42,
        offer: Offer { sendme_increment: Some(31), cgo: true, post_quantum: false },
        defences: Default::default(),
        introduction_points,
    }
}

pub fn encode(points: u8, keys: &BlindedSecret) -> String {
    descriptor(points).encode(keys, today(), &mut rng(1)).unwrap()
}

#[test]
fn a_descriptor_reads_back_and_its_size_hides_a_few_points() {
    let keys = service_keys(1, 1);
    for points in [0, 3, 20] {
        let decoded = Descriptor::decode(&encode(points, &keys), keys.public(), today());
        assert_eq!(decoded, Ok((descriptor(points), today() + Descriptor::LIFETIME)));
    }
    assert_eq!(encode(1, &keys).len(), encode(6, &keys).len());
}

#[test]
fn a_forged_descriptor_is_refused() {
    let keys = service_keys(1, 1);
    let refusal = |text: &str| Descriptor::decode(text, keys.public(), today()).err();
    let genuine = encode(3, &keys);
    let foreign = encode(3, &service_keys(2, 1));
    let forged = Some(DescriptorError::Forged);

    assert_eq!(refusal(&foreign), forged);
    assert_eq!(refusal(&encode(3, &service_keys(1, 2))), forged, "from another period");
    assert_eq!(refusal(&genuine.replace("revision-counter 42", "revision-counter 43")), forged);
    // The real certificate before a body that someone else signed.
    let body = |text: &str| text.find("revision-counter").unwrap();
    assert_eq!(refusal(&[&genuine[..body(&genuine)], &foreign[body(&foreign)..]].concat()), forged);
    assert_eq!(
        refusal(&(genuine.clone() + "unsigned line\n")),
        Some(DescriptorError::Malformed("signature"))
    );
    assert_eq!(refusal(&"x\n".repeat(30_000)), Some(DescriptorError::TooLarge));

    let late = today() + Duration::from_secs(56 * 3600);
    assert_eq!(
        Descriptor::decode(&genuine, keys.public(), late).err(),
        Some(DescriptorError::Expired)
    );
}

#[test]
fn the_revision_counter_rises_every_second() {
    let keys = service_keys(1, 1);
    let counters: Vec<_> =
        (0..100).map(|seconds| keys.revision(Duration::from_secs(seconds))).collect();
    assert!(counters.is_sorted_by(|earlier, later| earlier < later));
}
