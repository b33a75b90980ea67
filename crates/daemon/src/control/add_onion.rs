//! ADD_ONION and DEL_ONION (<https://spec.torproject.org/control-spec/commands.html#add_onion>).
//!
//! Most arguments are a service's torrc options under shorter names, and are judged as those are.

use data_encoding::BASE64;
use tearless_onion::HostError;
use tearless_onion::keys::{ClientPublicKey, IdentityKey};
use tearless_onion::service::Identity;
use tearless_torrc::key_text::{bare, parse_address};
use tearless_torrc::{controller, key_text};
use zeroize::Zeroizing;

use super::reply::{Code, Line, Reply};
use super::session::Context;
use super::syntax::{Command, Options, decode_secret};
use crate::services::{Hosted, Owner};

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

/// The service belongs to `owner`, unless it is detached.
pub(super) fn add(command: &Command<'_>, context: &Context, owner: Owner) -> Result<Reply, Reply> {
    let ([key], options) = command.with_options(&ARGUMENTS)?;
    let flags = flags(&options)?;
    let has = |flag| flags.contains(&flag);
    let mut config = settings(&options, command)?.service_config();
    config.max_streams_close_circuit = has("MaxStreamsCloseCircuit");
    config.authorized_clients = authorized_clients(&options, has("V3Auth"))?;
    let is_single_onion = context.config.get().single_onion;
    if has("NonAnonymous") != is_single_onion {
        let mode = if is_single_onion { "non-anonymous" } else { "anonymous" };
        return Err(bad(format!("Tor is in {mode} hidden service mode")));
    }
    let given = given_key(key)?;
    let shows_key = given.is_none() && !has("DiscardPK");
    let key = given.unwrap_or_else(IdentityKey::generate);
    config.identity = Identity::Ephemeral(key.clone());

    let owner = if has("Detach") { Owner::Detached } else { owner };
    let address = context.services.add(config, owner).map_err(|error| match error {
        HostError::AddressInUse => Reply::new(Code::Unspecified, "Onion address collision"),
        other => Reply::new(Code::Failed, format!("Failed to add Onion Service: {other}")),
    })?;

    let mut lines = vec![format!("ServiceID={}", bare(address))];
    if shows_key {
        let encoded = Zeroizing::new(BASE64.encode(key.expanded()));
        lines.push(["PrivateKey=", KEY_TYPE, ":", &encoded].concat());
    }
    lines.extend(values(&options, "ClientAuthV3").map(|key| format!("ClientAuthV3={key}")));
    Ok(Reply::ok().after(lines.into_iter().map(Line::Text)))
}

/// Only a service of `owner`, or a detached one, can be removed.
pub(super) fn delete(
    command: &Command<'_>,
    context: &Context,
    owner: Owner,
) -> Result<Reply, Reply> {
    let [id] = command.exactly(["one service id"])?;
    let address = parse_address(id).ok_or_else(|| bad("Malformed Onion Service id"))?;
    let is_meant = |hosted: &Hosted| {
        hosted.service.address() == address && [owner, Owner::Detached].contains(&hosted.owner)
    };
    if context.services.remove("a controller has removed it", is_meant) {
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

/// Reads the arguments that are torrc options.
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
        // Each is first judged alone, so that the reply can name it as tor does. `OnionPass` cannot
        // be, since `application` is valid only beside `ExportCircuitID`.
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
fn authorized_clients(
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

/// `None` if the controller asks for a new key.
fn given_key(word: &str) -> Result<Option<IdentityKey>, Reply> {
    let (kind, blob) = word.split_once(':').ok_or_else(|| bad("Invalid key type/blob"))?;
    let is = |text: &str, name| text.eq_ignore_ascii_case(name);
    if is(kind, "NEW") && (is(blob, "BEST") || is(blob, KEY_TYPE)) {
        return Ok(None);
    }
    if !is(kind, KEY_TYPE) {
        return Err(Reply::new(Code::BadArgument, "Invalid key type"));
    }
    let expanded = decode_secret(blob).ok_or_else(|| bad("Failed to decode ED25519-V3 key"))?;
    let degenerate = || Reply::new(Code::Failed, "Failed to generate onion address");
    IdentityKey::from_expanded(&expanded).ok_or_else(degenerate).map(Some)
}
