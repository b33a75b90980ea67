//! The vectors in `docs/spec/onion-pass.md`, and one of RFC 9497's for the layer below.

use std::convert::Infallible;

use rand::{TryCryptoRng, TryRng};
use tearless_pass::{Batch, KeyRing, Policy, Reply, Request, ServiceId};
use voprf::{BlindedElement, Ristretto255, VoprfServer};

use crate::parties::hour;

/// Yields the bytes 0, 1, 2, … and starts again after 250, so any implementation can replay it.
struct Counter(u8);

impl TryCryptoRng for Counter {}

impl TryRng for Counter {
    type Error = Infallible;

    fn try_next_u32(&mut self) -> Result<u32, Infallible> {
        rand::rand_core::utils::next_word_via_fill(self)
    }

    fn try_next_u64(&mut self) -> Result<u64, Infallible> {
        rand::rand_core::utils::next_word_via_fill(self)
    }

    fn try_fill_bytes(&mut self, bytes: &mut [u8]) -> Result<(), Infallible> {
        for byte in bytes {
            *byte = self.0;
            self.0 = (self.0 + 1) % 251;
        }
        Ok(())
    }
}

#[test]
fn a_whole_exchange_matches_the_specification() {
    let service = ServiceId([0xaa; 32]);
    let now = hour(0);
    let rng = &mut Counter(0);
    let mut ring = KeyRing::new(service, Policy::default());
    ring.maintain(now, rng);
    let keys = ring.published(now);
    let batch = Batch::new(service, &keys, 2, now, rng).unwrap();
    let request = batch.request().with_answer([0xbb; 32]);
    let evaluations = ring.issue(&request, now, rng).unwrap();
    let passes = batch.finish(&evaluations).unwrap().passes;
    let mut enquiry = Request::enquiry(request.key(), 2);
    enquiry.push_approval = true;

    let mut actual = vec![
        keys.encode().concat(),
        hex::encode(enquiry.encode().concat()),
        hex::encode(Reply::Price { effort: 300, quote: [0xcc; 32] }.encode().concat()),
        hex::encode(request.encode().concat()),
        hex::encode(request.digest()),
        hex::encode(Reply::Issued(evaluations).encode().concat()),
    ];
    let covered: &[&[u8]] = &[&[1; 55], &[2; 32], &[3; 296]];
    actual.extend(passes.into_iter().map(|pass| hex::encode(pass.present(covered))));
    assert_eq!(actual, EXPECTED);
}

const EXPECTED: [&str; 8] = [
    "v2 VicyiTkihIAiVlAcl1DqmEt1WPUP8PYuVTbzKwGVYE0 1801209600",
    "000c0000010181c683b73a76ebb90200",
    "00250000020000012ccccccccccccccccccccccccccccccccccccccccccccccccccccccccccccccccc",
    "006c0000020081c683b73a76ebb902cef9db2bd4552c489f01481e13100f2375bbddaa01a2cdc03d948da86f\
     05092ebcb613ca08c1fde85a2b8e0af1a8ae796a6c806a1744c5aa929cd0effe75ac2020bbbbbbbbbbbbbbbb\
     bbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbb",
    "cdece04d554f8cb0355f893a6a03ce331c87a77dafc1e9cb15b10e56fffe5e51",
    "00820000010264d2547a1b97a72d1b6a38dbc04f01102a41f082ff3dbb41d2237de8d34c7957f025992867c0\
     0b57c9da480d87833b746084b4d74be5e7aa1d5e917449345e6b8e5b0a9ff00045436e55d26b4f7076c252e0\
     d187301415a0804a4d7ca01c9909c46d52d2f6e2cc4dce554a0b04a0e6932575ae69e625c33cca6a71003b22\
     7103",
    "81c683b73a76ebb9202122232425262728292a2b2c2d2e2f303132333435363738393a3b3c3d3e3fb512d917\
     3ee007b6764fda865e5db8d5e4dc69e96bf3263c458f85acf2a9d96b",
    "81c683b73a76ebb9808182838485868788898a8b8c8d8e8f909192939495969798999a9b9c9d9e9fcfa52a72\
     87737b4e0303cbe83aee106d3e163089204ec485a55855fcc9475a22",
];

/// Appendix A.1.2.2.
#[test]
fn the_voprf_is_that_of_rfc_9497() {
    let server = VoprfServer::<Ristretto255>::new_from_seed(&[0xa3; 32], b"test key").unwrap();
    let blinded = hex::decode("cc0b2a350101881d8a4cba4c80241d74fb7dcbfde4a61fde2f91443c2bf9ef0c");
    let blinded = BlindedElement::deserialize(&blinded.unwrap()).unwrap();
    assert_eq!(
        hex::encode(server.get_public_key().compress().as_bytes()),
        "c803e2cc6b05fc15064549b5920659ca4a77b2cca6f04f6b357009335476ad4e"
    );
    let evaluated = server.blind_evaluate(&mut rand_core::OsRng, &blinded).message;
    assert_eq!(
        hex::encode(evaluated.serialize()),
        "60a59a57208d48aca71e9e850d22674b611f752bed48b36f7a91b372bd7ad468"
    );
    assert_eq!(
        hex::encode(server.evaluate(&[0x5a; 17]).unwrap()),
        "8a9a2f3c7f085b65933594309041fc1898d42d0858e59f90814ae90571a6df60\
         356f4610bf816f27afdd84f47719e480906d27ecd994985890e5f539e7ea74b6"
    );
}
