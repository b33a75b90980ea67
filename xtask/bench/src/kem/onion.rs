//! The paper's Protocols 1 to 3, which differ only in the keys that a node holds: RSA (SO), a
//! post-quantum key (QSO), or both (HSO).
//!
//! A layer is a ciphertext for each of the node's keys, each after its two-byte length, and then
//! the inner layers under AES-256-GCM. The AES key is the XOR of one share from each ciphertext.

use anyhow::{Context, Result};
use aws_lc_rs::aead::{AES_256_GCM, Aad, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use aws_lc_rs::digest::{SHA256, digest};

use super::schemes::KeyPair;

pub(super) type Node<'a> = Vec<&'a dyn KeyPair>;

/// Encrypts `message` so that the nodes of `path`, in order, can each remove one layer.
pub(super) fn wrap(path: &[Node], message: &[u8]) -> Result<Vec<u8>> {
    path.iter().rev().try_fold(message.to_vec(), |inner, node| add_layer(node, inner))
}

fn add_layer(node: &Node, mut inner: Vec<u8>) -> Result<Vec<u8>> {
    let mut layer = Vec::new();
    let mut key = LayerKey::default();
    for pair in node {
        let share = pair.encapsulate()?;
        layer.extend(u16::try_from(share.ciphertext.len())?.to_be_bytes());
        layer.extend(share.ciphertext);
        key.mix(&share.secret);
    }
    let (cipher, nonce) = key.into_cipher()?;
    cipher.seal_in_place_append_tag(nonce, Aad::empty(), &mut inner)?;
    layer.extend(inner);
    Ok(layer)
}

pub(super) fn remove_layer(node: &Node, mut onion: &[u8]) -> Result<Vec<u8>> {
    let mut key = LayerKey::default();
    for pair in node {
        let (length, rest) = onion.split_first_chunk().context("the layer ends in a length")?;
        let (ciphertext, rest) = (rest.split_at_checked(u16::from_be_bytes(*length).into()))
            .context("the layer ends in a ciphertext")?;
        key.mix(&pair.decapsulate(ciphertext)?);
        onion = rest;
    }
    let (cipher, nonce) = key.into_cipher()?;
    let mut inner = onion.to_vec();
    let length = cipher.open_in_place(nonce, Aad::empty(), &mut inner)?.len();
    inner.truncate(length);
    Ok(inner)
}

#[derive(Default)]
struct LayerKey([u8; 32]);

impl LayerKey {
    /// The hash gives every share 256 bits: FrodoKEM-640's secret has only 128.
    fn mix(&mut self, secret: &[u8]) {
        for (byte, share) in self.0.iter_mut().zip(digest(&SHA256, secret).as_ref()) {
            *byte ^= share;
        }
    }

    /// A key encrypts once, so the nonce can be constant.
    fn into_cipher(self) -> Result<(LessSafeKey, Nonce)> {
        let cipher = LessSafeKey::new(UnboundKey::new(&AES_256_GCM, &self.0)?);
        Ok((cipher, Nonce::assume_unique_for_key([0; NONCE_LEN])))
    }
}

#[cfg(test)]
mod tests {
    use super::super::schemes::{ML_KEM_768, RSA_2048, Scheme};
    use super::*;

    #[test]
    fn each_protocol_delivers_its_message_and_no_wrong_key_does() {
        let keys = |scheme: Scheme| [(); 3].map(|()| (scheme.generate)().unwrap());
        let classical = keys(RSA_2048);
        let quantum = keys(ML_KEM_768);
        for protocol in [vec![&classical], vec![&quantum], vec![&classical, &quantum]] {
            let path: [Node; 3] =
                [0, 1, 2].map(|hop| protocol.iter().map(|keys| &*keys[hop]).collect());
            let mut onion = wrap(&path, b"hello").unwrap();
            for (hop, node) in path.iter().enumerate() {
                // One key at a time, so that a hybrid layer is shown to need both.
                for (index, &wrong) in path[(hop + 1) % 3].iter().enumerate() {
                    let mut impostor = node.clone();
                    impostor[index] = wrong;
                    assert!(remove_layer(&impostor, &onion).is_err(), "hop {hop}, key {index}");
                }
                onion = remove_layer(node, &onion).unwrap();
            }
            assert_eq!(onion, b"hello");
        }
    }
}
