//! Onion service descriptors: who can read one, who cannot forge one, and what its size hides.

use std::time::Duration;

use tearless_pass::{KeyRing, Policy, ServiceId};
use tearless_proto::onion::{
    BlindedSecret, ClientKey, ClientPublicKey, Descriptor, DescriptorError, PowParams, Publication,
    Seed, ServiceCapabilities,
};
use tearless_proto::{KemSecret, LinkSpecifiers};

use crate::peers::{introduction_point, rng, service_keys, today};

pub fn descriptor(points: u8) -> Descriptor {
    let introduction_points = (1..=points).map(|number| introduction_point(number).0).collect();
    Descriptor {
        revision: 42,
        offer: ServiceCapabilities { sendme_increment: Some(31), cgo: true, post_quantum: false },
        kem_key: None,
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

fn encode_for(
    clients: &[ClientPublicKey],
    descriptor: &Descriptor,
) -> Result<String, DescriptorError> {
    let publication = Publication { clients: Some(clients), single_onion: true };
    descriptor.encode_as(publication, &service_keys(1, 1), today(), &mut rng(1))
}

#[test]
fn only_authorised_clients_can_read_a_private_descriptor() {
    let keys = service_keys(1, 1);
    let random = &mut rng(2);
    let [alice, bob, stranger] = [(); 3].map(|()| ClientKey::generate(random));
    let read = |key, text: &str| {
        Descriptor::decode_with(key, text, keys.public(), today()).map(|decoded| decoded.0)
    };
    let private = encode_for(&[alice.public(), bob.public()], &descriptor(3)).unwrap();
    assert_eq!(read(Some(&alice), &private), Ok(descriptor(3)));
    assert_eq!(read(Some(&bob), &private), Ok(descriptor(3)));
    assert_eq!(read(Some(&stranger), &private), Err(DescriptorError::WrongKey));
    assert_eq!(read(None, &private), Err(DescriptorError::Restricted));

    let closed = encode_for(&[], &descriptor(3)).unwrap();
    let public = encode(3, &keys);
    assert_eq!(read(Some(&alice), &closed), Err(DescriptorError::WrongKey));
    assert_eq!(read(None, &closed), Err(DescriptorError::Restricted));
    assert_eq!(read(Some(&stranger), &public), Ok(descriptor(3)));
    assert_eq!([private.len(), closed.len()], [public.len(); 2]);
}

#[test]
fn a_client_key_whose_entry_anyone_could_read_is_refused() {
    let one = std::array::from_fn(|index| u8::from(index == 0));
    assert_eq!([[0; 32], one].map(ClientPublicKey::from_bytes), [None; 2]);
}

#[test]
fn the_ml_kem_key_hides_in_the_padding_and_gives_way_to_authorised_clients() {
    let keys = service_keys(1, 1);
    let client = ClientKey::generate(&mut rng(2));
    let mut upgraded = descriptor(3);
    upgraded.offer.post_quantum = true;
    upgraded.kem_key = Some(KemSecret::generate().public().clone());
    assert_eq!(upgraded.encode(&keys, today(), &mut rng(1)).unwrap().len(), encode(3, &keys).len());

    let read_by_one_of = |clients| {
        let text = encode_for(&vec![client.public(); clients], &upgraded).unwrap();
        Descriptor::decode_with(Some(&client), &text, keys.public(), today()).unwrap().0
    };
    assert_eq!(read_by_one_of(16), upgraded);
    let crowded = read_by_one_of(Descriptor::room_for_clients(3));
    assert_eq!(crowded, Descriptor { kem_key: None, ..upgraded.clone() });
}

#[test]
fn the_promised_number_of_clients_fits_beside_the_longest_lines() {
    let client = ClientKey::generate(&mut rng(2)).public();
    let mut ring = KeyRing::new(ServiceId([1; 32]), Policy::default());
    (0..2).for_each(|seed| ring.rotate(today(), &mut rng(seed)));
    for points in [1, 3, 10, 20] {
        let mut descriptor = Descriptor { revision: u64::MAX, ..descriptor(points) };
        descriptor.offer.post_quantum = true;
        descriptor.kem_key = Some(KemSecret::generate().public().clone());
        descriptor.defences.pow =
            Some(PowParams { seed: Seed([1; 32]), suggested_effort: u32::MAX, expires: today() });
        descriptor.defences.pass_keys = ring.published(today());
        for point in &mut descriptor.introduction_points {
            let addresses = [point.specifiers.addresses()[0], "[2001:db8::1]:443".parse().unwrap()];
            point.specifiers = LinkSpecifiers::new(&addresses, *point.specifiers.identity());
        }
        let room = Descriptor::room_for_clients(points.into());
        assert!(room >= 32 && encode_for(&vec![client; room], &descriptor).is_ok(), "{points}");
        assert_eq!(
            encode_for(&vec![client; room + 96], &descriptor),
            Err(DescriptorError::TooLarge)
        );
    }
}
