//! Keyed names, and the sealing of members' records (`docs/spec/cluster.md`).

use aws_lc_rs::aead::{AES_256_GCM, Aad, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use aws_lc_rs::hmac;
use zeroize::Zeroizing;

use super::store::MAX_RECORD_LEN;

const VERSION: u8 = 1;
/// Records are padded to a multiple of this, so that their length says little.
const PADDING_UNIT: usize = 1024;

/// The first `N` bytes, at most 32, of an HMAC-SHA-256 under `secret`.
pub(super) fn derive<const N: usize>(secret: &[u8], label: &str, input: &[u8]) -> [u8; N] {
    let mut mac = hmac::Context::with_key(&hmac::Key::new(hmac::HMAC_SHA256, secret));
    for part in [&b"Tearless cluster v1 "[..], label.as_bytes(), &[0], input] {
        mac.update(part);
    }
    let tag = mac.sign();
    std::array::from_fn(|index| tag.as_ref()[index])
}

/// Seals the records of one time period. The thief of a delegation that has ended knows the
/// cluster's secret, but not this key.
pub(crate) struct RecordKey(LessSafeKey);

impl RecordKey {
    pub(crate) fn new(period_secret: &[u8; 32]) -> Self {
        let key = Zeroizing::new(derive::<32>(period_secret, "record", &[]));
        let key = UnboundKey::new(&AES_256_GCM, &*key).expect("the key has the right length");
        Self(LessSafeKey::new(key))
    }

    pub(crate) fn seal(&self, record: &[u8]) -> Vec<u8> {
        let padded_len = record.len().next_multiple_of(PADDING_UNIT);
        let mut body = Vec::with_capacity(padded_len + AES_256_GCM.tag_len());
        body.extend(record);
        body.resize(padded_len, 0);
        let nonce: [u8; NONCE_LEN] = rand::random();
        let once = Nonce::assume_unique_for_key(nonce);
        let sealed = self.0.seal_in_place_append_tag(once, Aad::from([VERSION]), &mut body);
        sealed.expect("a record is short enough to seal");
        [&[VERSION][..], &nonce, &body].concat()
    }

    /// The record, with its padding.
    pub(crate) fn open(&self, sealed: &[u8]) -> Option<Zeroizing<Vec<u8>>> {
        let rest = sealed.strip_prefix(&[VERSION]).filter(|_| sealed.len() <= MAX_RECORD_LEN)?;
        let (nonce, body) = rest.split_first_chunk()?;
        let mut body = Zeroizing::new(body.to_vec());
        let nonce = Nonce::assume_unique_for_key(*nonce);
        let len = self.0.open_in_place(nonce, Aad::from([VERSION]), &mut body[..]).ok()?.len();
        body.truncate(len);
        Some(body)
    }
}
