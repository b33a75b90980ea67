//! ONION_CLIENT_AUTH_ADD, _REMOVE and _VIEW
//! (<https://spec.torproject.org/control-spec/commands.html#onion_client_auth_add>).

use data_encoding::BASE64;
use tearless_onion::HsId;
use tearless_onion::keys::ClientKey;
use tearless_torrc::key_text::{bare, parse_address};
use zeroize::Zeroizing;

use super::reply::{Code, Line, Reply, unrecognized};
use super::session::Context;
use super::syntax::{Command, decode_secret};
use crate::keyring::Credential;

pub(super) fn add(command: &Command<'_>, context: &Context) -> Result<Reply, Reply> {
    let ([address, key], options) = command.with_options(&["ClientName", "Flags"])?;
    let address = service(address)?;
    let key = client_key(key)?;
    let mut credential = Credential { key, name: None, is_permanent: false };
    for (name, value) in options {
        if name == "ClientName" {
            credential.name = Some(value.to_owned());
        } else if value.split(',').all(|flag| flag.eq_ignore_ascii_case("Permanent")) {
            credential.is_permanent = true;
        } else {
            return Err(Reply::new(Code::Syntax, format!("Invalid 'Flags' argument: {value:.80}")));
        }
    }
    // A reload must not read the files before this, and apply them after it.
    context.config.exclusively(|| {
        if credential.is_permanent {
            let files = &context.config.get().client_keys;
            files.store(address, credential.key.as_bytes()).map_err(|error| {
                Reply::new(Code::Impossible, format!("Unable to store creds: {error:#}"))
            })?;
        }
        Ok(match context.keyring.set(address, Some(credential)) {
            true => Reply::new(Code::Unneeded, "Client for onion existed and replaced"),
            false => Reply::ok(),
        })
    })
}

pub(super) fn remove(command: &Command<'_>, context: &Context) -> Result<Reply, Reply> {
    let [word] = command.exactly(["one onion address"])?;
    let address = service(word)?;
    context.config.exclusively(|| {
        let removed = context.config.get().client_keys.remove(address);
        let had_file = removed.map_err(|error| Reply::new(Code::Failed, format!("{error:#}")))?;
        Ok(match context.keyring.set(address, None) || had_file {
            true => Reply::ok(),
            false => Reply::new(Code::Unneeded, format!("No credentials for \"{word}\"")),
        })
    })
}

pub(super) fn view(command: &Command<'_>, context: &Context) -> Result<Reply, Reply> {
    let chosen = command.words()?.first().copied().map(service).transpose()?;
    let heading = chosen.map(|address| format!(" {}", bare(address))).unwrap_or_default();
    let describe = |(address, Credential { key, name, is_permanent })| {
        let key = Zeroizing::new(BASE64.encode(key.as_bytes()));
        let name = name.map(|name| format!(" ClientName={name}")).unwrap_or_default();
        let flags = if is_permanent { " Flags=Permanent" } else { "" };
        ["CLIENT ", &bare(address), " x25519:", &key, &name, flags].concat()
    };
    let keys = context.keyring.all().into_iter();
    let keys = keys.filter(|(address, _)| chosen.is_none_or(|chosen| chosen == *address));
    let mut lines: Vec<_> = keys.map(describe).collect();
    lines.sort();
    lines.insert(0, format!("ONION_CLIENT_AUTH_VIEW{heading}"));
    Ok(Reply::ok().after(lines.into_iter().map(Line::Text)))
}

/// The word is not repeated, as it may be a key in the wrong place.
fn service(word: &str) -> Result<HsId, Reply> {
    parse_address(word).ok_or_else(|| Reply::new(Code::Syntax, "Invalid v3 address"))
}

fn client_key(word: &str) -> Result<ClientKey, Reply> {
    let bad = |cause| Reply::new(Code::Syntax, cause);
    let (kind, blob) = word.split_once(':').ok_or_else(|| bad("Invalid key type/blob"))?;
    if !kind.eq_ignore_ascii_case("x25519") {
        return Err(Reply::new(Code::UnknownEntity, unrecognized("key type", kind)));
    }
    let key = decode_secret(blob).ok_or_else(|| bad("Failed to decode x25519 private key"))?;
    if aws_lc_rs::constant_time::verify_slices_are_equal(&*key, &[0; 32]).is_ok() {
        return Err(Reply::new(Code::Impossible, "Invalid private key"));
    }
    Ok(ClientKey::from_bytes(&key))
}
