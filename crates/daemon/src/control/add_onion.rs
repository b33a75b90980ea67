//! ADD_ONION and DEL_ONION (control-spec, sections 3.27 and 3.28).
//!
//! Most arguments are a service's torrc options under shorter names, and are judged as those are.

use data_encoding::{BASE64, BASE64_NOPAD};
use tearless_dir::key_file;
use tearless_proto::onion::ClientPublicKey;
use tearless_service::{OpenError, Service};
use tearless_torrc::{controller, key_text};
use zeroize::Zeroizing;

use super::commands::Session;
use super::reply::{Code, Line, Reply};
use super::syntax::{Command, Options};
use super::{bare, parse_address};
use crate::daemon::services::{Collision, Entry, Owner};
use crate::roles;

const KEY_TYPE: &str = "ED25519-V3";

pub(super) const ARGUMENTS: [&str; 14] = [
    "Flags",
    "ClientAuthV3",
    "Port",
    "MaxStreams",
    "PoWDefensesEnabled",
    "PoWQueueRate",
    "PoWQueueBurst",
    "ExportCircuitID",
    "OnionPass",
    "OnionPassPrice",
    "OnionPassPerCircuit",
    "OnionPassPerHour",
    "OnionPassPerKey",
    "OnionPassKeyPeriod",
];
pub(super) const FLAGS: [&str; 5] =
    ["DiscardPK", "Detach", "MaxStreamsCloseCircuit", "V3Auth", "NonAnonymous"];

pub(super) fn add(session: &mut Session<'_>, command: &Command<'_>) -> Result<Reply, Reply> {
    let daemon = &session.server.daemon;
    let ([key], options) = command.with_options(&ARGUMENTS)?;
    let flags = flags(&options)?;
    let running = daemon.current.config();
    let has = |flag| flags.contains(&flag);
    let mut wanted = settings(&options, command)?;
    wanted.options.max_streams_close_circuit = has("MaxStreamsCloseCircuit");
    wanted.authorized_clients = audience(&options, has("V3Auth"))?;
    if has("NonAnonymous") != running.single_onion {
        let mode = if running.single_onion { "non-anonymous" } else { "anonymous" };
        return Err(bad(format!("Tor is in {mode} hidden service mode")));
    }
    let (secret, is_new) = secret_key(key)?;

    let config = tearless_service::Config { directory: None, ..roles::service(&running, &wanted) };
    let service = Service::ephemeral(&secret, config.clone(), daemon.network.clone());
    let service = service.map_err(|error| match error {
        OpenError::NoKey => Reply::new(Code::Failed, "Failed to generate onion address"),
        other => Reply::new(Code::Failed, format!("Failed to add Onion Service: {other}")),
    })?;
    let mut lines = vec![format!("ServiceID={}", bare(service.address()))];
    let owner = if has("Detach") { Owner::Detached } else { session.owner };
    let added = daemon.services.add(Entry::new(service, owner, config));
    added.map_err(|Collision| Reply::new(Code::Unspecified, "Onion address collision"))?;

    if is_new && !has("DiscardPK") {
        let encoded = Zeroizing::new(BASE64.encode(&*secret));
        lines.push(["PrivateKey=", KEY_TYPE, ":", &encoded].concat());
    }
    lines.extend(values(&options, "ClientAuthV3").map(|key| format!("ClientAuthV3={key}")));
    Ok(Reply::ok().after(lines.into_iter().map(Line::Text)))
}

pub(super) fn delete(session: &mut Session<'_>, command: &Command<'_>) -> Result<Reply, Reply> {
    let [id] = command.exactly(["one service id"])?;
    let address = parse_address(id).ok_or_else(|| bad("Malformed Onion Service id"))?;
    let may_remove = |owner| owner == session.owner || owner == Owner::Detached;
    if session.server.daemon.services.remove(|owner, other| other == address && may_remove(owner)) {
        Ok(Reply::ok())
    } else {
        Err(Reply::new(Code::UnknownEntity, "Unknown Onion Service id"))
    }
}

fn bad(cause: impl Into<String>) -> Reply {
    Reply::new(Code::Syntax, cause)
}

fn values<'a>(options: &Options<'a>, wanted: &str) -> impl Iterator<Item = &'a str> {
    options.iter().filter(move |(name, _)| *name == wanted).map(|(_, value)| *value)
}

fn flags(options: &Options<'_>) -> Result<Vec<&'static str>, Reply> {
    let find = |word: &str| {
        let flag = FLAGS.into_iter().find(|flag| flag.eq_ignore_ascii_case(word));
        flag.ok_or_else(|| bad(format!("Invalid 'Flags' argument: {word:.80}")))
    };
    values(options, "Flags").flat_map(|list| list.split(',')).map(find).collect()
}

fn settings(
    options: &Options<'_>,
    command: &Command<'_>,
) -> Result<tearless_torrc::Service, Reply> {
    let mut lines = Vec::new();
    for &(argument, value) in options {
        let is_port = argument == "Port";
        let value = if is_port { value.replacen(',', " ", 1) } else { value.into() }.into_bytes();
        let line = controller::setting(&format!("HiddenService{argument}"), value);
        let Some(line) = line else { continue };
        // Alone, `application` would be refused for want of another argument.
        if argument != "OnionPass" && controller::service(std::slice::from_ref(&line)).is_err() {
            return Err(bad(format!(
                "Invalid {}",
                if is_port { "VIRTPORT/TARGET" } else { argument }
            )));
        }
        lines.push(line);
    }
    let service = controller::service(&lines).map_err(|cause| command.misused(&cause))?;
    if service.ports.is_empty() { Err(bad("Missing 'Port' argument")) } else { Ok(service) }
}

/// Keys without the flag, or the flag without keys, must not make a public service.
fn audience(
    options: &Options<'_>,
    is_private: bool,
) -> Result<Option<Vec<ClientPublicKey>>, Reply> {
    let parse = |key| {
        let parsed = key_text::parse_public(format!("descriptor:x25519:{key}").as_bytes());
        parsed.map_err(|_| bad("Cannot decode v3 client auth key"))
    };
    let keys: Vec<_> = values(options, "ClientAuthV3").map(parse).collect::<Result<_, _>>()?;
    match (is_private, keys.is_empty()) {
        (false, false) => Err(bad("No auth type specified")),
        (true, true) => Err(bad("No auth clients specified")),
        _ => Ok(is_private.then_some(keys)),
    }
}

/// The expanded key, and whether it is new.
fn secret_key(word: &str) -> Result<(Zeroizing<[u8; 64]>, bool), Reply> {
    let (kind, blob) = word.split_once(':').ok_or_else(|| bad("Invalid key type/blob"))?;
    let is = |text: &str, name| text.eq_ignore_ascii_case(name);
    if is(kind, "NEW") && (is(blob, "BEST") || is(blob, KEY_TYPE)) {
        let file = key_file::generate_ed25519(&mut tearless_host::key_rng());
        let mut key = Zeroizing::new([0; 64]);
        key.copy_from_slice(&file[file.len() - 64..]);
        Ok((key, true))
    } else if is(kind, KEY_TYPE) {
        let key = decode_secret(blob).ok_or_else(|| bad("Failed to decode ED25519-V3 key"))?;
        Ok((key, false))
    } else {
        Err(Reply::new(Code::BadArgument, "Invalid key type"))
    }
}

/// Base64, padded or not.
pub(super) fn decode_secret<const N: usize>(text: &str) -> Option<Zeroizing<[u8; N]>> {
    let text = text.trim_end_matches('=').as_bytes();
    let mut key = Zeroizing::new([0; N]);
    let fits = BASE64_NOPAD.decode_len(text.len()) == Ok(N);
    (fits && BASE64_NOPAD.decode_mut(text, &mut *key).is_ok()).then_some(key)
}
