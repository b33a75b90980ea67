//! Holds each consensus to the list that the pinned authority signed for it with ML-DSA
//! (`docs/spec/post-quantum-keys.md`).

use std::time::SystemTime;

use tearless_proto::certified::{KeyList, MlDsaId};

use super::DirectoryError;
use crate::view::KemKeys;

/// The pinned key, and the latest list that has been verified under it.
pub(super) struct Pinned {
    pin: MlDsaId,
    latest: Option<KeyList>,
}

impl Pinned {
    pub(super) fn new(pin: MlDsaId) -> Self {
        Self { pin, latest: None }
    }

    pub(super) fn add(&mut self, bytes: &[u8]) -> Result<(), DirectoryError> {
        let list = KeyList::verify(bytes, self.pin).map_err(|_| DirectoryError::Unlisted)?;
        self.latest = Some(list);
        Ok(())
    }

    pub(super) fn list_for(&self, consensus: &[u8; 32]) -> Option<KeyList> {
        self.latest.clone().filter(|list| list.consensus() == consensus)
    }
}

/// The keys in `list` whose certificates do not expire before `until`.
pub(super) fn kem_keys(list: &KeyList, until: SystemTime) -> KemKeys {
    let lasting = list.certificates().filter(|certificate| until < certificate.life().end);
    lasting.map(|certificate| (*certificate.relay(), certificate.onion_key().clone())).collect()
}

#[cfg(test)]
mod tests {
    use std::time::{Duration, UNIX_EPOCH};

    use tearless_proto::certified::{MlDsaSecret, RelayCertificate};
    use tearless_proto::{KemSecret, RelayIdentity};

    use super::*;

    #[test]
    fn an_expired_certificate_gives_no_key() {
        let key = MlDsaSecret::from_seed(&[1; 32]);
        let kem = KemSecret::generate();
        let relay = RelayIdentity { rsa: [2; 20], ed25519: Some([3; 32]) };
        let at = |seconds| UNIX_EPOCH + Duration::from_secs(seconds);
        let certificate = RelayCertificate::sign(&relay, kem.public(), at(0)..at(10), "", &key);
        let list = KeyList::sign([0; 32], &[certificate.unwrap()], &key).unwrap();
        assert_eq!(kem_keys(&list, at(9)).get(&relay), Some(kem.public()));
        assert!(kem_keys(&list, at(10)).is_empty());
    }
}
