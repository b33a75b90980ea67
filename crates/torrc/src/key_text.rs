//! Onion addresses and client authorisation keys as tor's files spell them
//! (<https://spec.torproject.org/rend-spec/restricted-discovery.html>).
//!
//! No error repeats its input, which may be a secret.

use data_encoding::BASE32_NOPAD;
use safelog::DisplayRedacted;
use tearless_onion::HsId;
use tearless_onion::keys::{ClientKey, ClientPublicKey};
use zeroize::Zeroizing;

use crate::text;

const PREFIX: &str = "descriptor:x25519:";

/// The contents of an `authorized_clients/NAME.auth` file.
pub fn public_line(key: &ClientPublicKey) -> String {
    format!("{PREFIX}{}", BASE32_NOPAD.encode(key.as_bytes()))
}

/// The contents of a `NAME.auth_private` file.
pub fn private_line(address: HsId, secret: &[u8; 32]) -> Zeroizing<String> {
    let mut key = Zeroizing::new(BASE32_NOPAD.encode(secret));
    key.make_ascii_lowercase();
    Zeroizing::new([&bare(address), ":", PREFIX, &key].concat())
}

/// Reads what [`public_line`] writes.
pub fn parse_public(file: &[u8]) -> Result<ClientPublicKey, &'static str> {
    let line = only_line(file)?;
    if line.split(':').count() == 4 {
        return Err("it holds a visitor's secret key, not the public one");
    }
    ClientPublicKey::from_bytes(*key(&line)?).ok_or("its key is one that anyone could use")
}

/// Reads what [`private_line`] writes.
pub fn parse_private(file: &[u8]) -> Result<(HsId, ClientKey), &'static str> {
    let line = only_line(file)?;
    if line.starts_with(PREFIX) {
        return Err("the onion address and a colon must come first");
    }
    let (address, rest) = line.split_once(':').ok_or("it is not ADDRESS:descriptor:x25519:KEY")?;
    let address = parse_address(address).ok_or("it does not start with an onion address")?;
    Ok((address, ClientKey::from_bytes(&*key(rest)?)))
}

fn only_line(file: &[u8]) -> Result<Zeroizing<String>, &'static str> {
    let text = text::decode(file).map_err(|_| {
        "it has NUL bytes, so it is damaged, or is UTF-16 without a byte order mark; save it as UTF-8"
    })?;
    let text = Zeroizing::new(text.into_owned());
    if text.contains(text::UNDECODABLE) {
        return Err("it has bytes that are not UTF-8; save it as UTF-8");
    }
    let mut lines = text::lines(&text).map(str::trim).filter(|line| !line.is_empty());
    let line = lines.next().ok_or("it is empty")?;
    if lines.next().is_some() {
        return Err("it has several lines, and a file holds one key");
    }
    Ok(Zeroizing::new(line.to_owned()))
}

fn key(text: &str) -> Result<Zeroizing<[u8; 32]>, &'static str> {
    const NOT_A_KEY: &str = "its key is not 52 characters of base32";
    let text = text.strip_prefix(PREFIX).ok_or("descriptor:x25519: must come before the key")?;
    let upper = Zeroizing::new(text.trim_end_matches('=').to_ascii_uppercase());
    let bytes = Zeroizing::new(BASE32_NOPAD.decode(upper.as_bytes()).map_err(|_| NOT_A_KEY)?);
    bytes[..].try_into().map(Zeroizing::new).map_err(|_| NOT_A_KEY)
}

/// Reads an onion address, with or without `.onion`, in any letter case.
pub fn parse_address(text: &str) -> Option<HsId> {
    let text = text.to_ascii_lowercase();
    format!("{}.onion", text.strip_suffix(".onion").unwrap_or(&text)).parse().ok()
}

/// Writes an onion address without `.onion`, as in all of tor's commands and events.
pub fn bare(address: HsId) -> String {
    address.display_unredacted().to_string().trim_end_matches(".onion").to_owned()
}
