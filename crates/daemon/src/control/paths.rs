//! The commands that steer circuits, and those that bear on how their paths are chosen
//! (<https://spec.torproject.org/control-spec/commands.html#extendcircuit>).

use tearless_onion::events::Role;
use tearless_onion::inspect::{CircuitInfo, CircuitSteeringError, Inspector};
use tearless_torrc::quote;

use super::relays;
use super::reply::{Code, Reply};
use super::syntax::Command;

/// Far more than a circuit can have. It bounds the searches for nicknames.
const MAX_NAMES: usize = 32;

/// EXTENDCIRCUIT.
pub(super) fn extend(command: &Command<'_>, inspector: &Inspector) -> Result<Reply, Reply> {
    let (word, rest) = circuit_and_rest(command)?;
    // `$FINGERPRINT=NICKNAME` looks like a keyword with its value.
    let path = rest.first().filter(|word| word.starts_with('$') || !word.contains('='));
    let is_reserved = is_for_controller(&rest)?.unwrap_or(false);
    let existing = if word == "0" { None } else { Some(find(word, inspector)?) };
    let names: Vec<_> = path.iter().flat_map(|path| path.split(',')).take(MAX_NAMES).collect();
    let no_such = |name: &str| unknown_entity("No such router", name);
    let find_relay = |name: &&str| relays::named(name, inspector).ok_or_else(|| no_such(name));
    let relays = names.iter().map(find_relay).collect::<Result<Vec<_>, _>>()?;

    let (outcome, failure) = match existing {
        None => (inspector.launch_circuit(&relays, is_reserved), "Couldn't start circuit"),
        Some(_) if relays.is_empty() => {
            return Err(Reply::new(Code::Syntax, "syntax error: path required."));
        }
        Some(circuit) if has_streams(&circuit, inspector) => {
            return Err(Reply::new(Code::Failed, "Couldn't send onion skin: it has streams"));
        }
        Some(CircuitInfo { id, .. }) => {
            (inspector.extend_circuit(id, &relays).map(|()| id), "Couldn't send onion skin")
        }
    };
    let id = outcome.map_err(|error| match error {
        CircuitSteeringError::UnknownCircuit => unknown_entity("Unknown circuit", word),
        CircuitSteeringError::UnknownRelay(place) => no_such(names.get(place).unwrap_or(&"")),
        other => Reply::new(Code::Failed, format!("{failure}: {other}")),
    })?;
    Ok(Reply::new(Code::Ok, format!("EXTENDED {id}")))
}

/// SETCIRCUITPURPOSE.
pub(super) fn set_purpose(command: &Command<'_>, inspector: &Inspector) -> Result<Reply, Reply> {
    let (word, rest) = circuit_and_rest(command)?;
    let circuit = find(word, inspector)?;
    let is_reserved = is_for_controller(&rest)?;
    let is_reserved = is_reserved.ok_or(Reply::new(Code::UnknownEntity, "No purpose given"))?;
    match inspector.reserve_circuit(circuit.id, is_reserved) {
        Ok(()) => Ok(Reply::ok()),
        Err(CircuitSteeringError::UnknownCircuit) => Err(unknown_entity("Unknown circuit", word)),
        Err(error) => {
            Err(Reply::new(Code::Failed, format!("Couldn't change its purpose: {error}")))
        }
    }
}

/// CLOSECIRCUIT.
pub(super) fn close(command: &Command<'_>, inspector: &Inspector) -> Result<Reply, Reply> {
    let (word, flags) = circuit_and_rest(command)?;
    let circuit = find(word, inspector)?;
    let only_if_unused = flags.iter().any(|flag| flag.eq_ignore_ascii_case("IfUnused"));
    if !(only_if_unused && has_streams(&circuit, inspector)) {
        inspector.close_circuit(circuit.id);
    }
    Ok(Reply::ok())
}

/// DROPGUARDS.
pub(super) fn drop_guards(command: &Command<'_>, inspector: &Inspector) -> Result<Reply, Reply> {
    without_arguments(command)?;
    tracing::warn!(
        "DROPGUARDS is dangerous; make sure you understand the risks before using it. Each new \
         guard is one more chance of a hostile one."
    );
    inspector.drop_guards();
    Ok(Reply::ok())
}

/// DROPTIMEOUTS.
pub(super) fn drop_timeouts(command: &Command<'_>, inspector: &Inspector) -> Result<Reply, Reply> {
    without_arguments(command)?;
    inspector.forget_timeouts();
    Ok(Reply::ok())
}

/// POSTDESCRIPTOR, which is always refused. Paths are made only of what the authorities have signed,
/// and of bridges.
pub(super) fn post_descriptor(command: &Command<'_>) -> Result<Reply, Reply> {
    let ([], options) = command.with_options(&["purpose", "cache"])?;
    for (name, value) in options {
        let is_one_of = |known: &[&str]| known.iter().any(|it| it.eq_ignore_ascii_case(value));
        if name == "purpose" && !is_one_of(&["general", "controller", "bridge"]) {
            return Err(unknown_entity("Unknown purpose", value));
        }
        if name == "cache" && !is_one_of(&["yes", "no"]) {
            return Err(unknown_entity("Unknown cache request", value));
        }
    }
    if !command.data().lines().any(|line| line.starts_with("router ")) {
        return Err(Reply::new(Code::InvalidDescriptor, "Couldn't parse router descriptor."));
    }
    Err(Reply::new(
        Code::Failed,
        "Descriptor not added: Tearless uses only the relays of the consensus. To use another as \
         a first hop, give it in a Bridge line",
    ))
}

fn without_arguments(command: &Command<'_>) -> Result<(), Reply> {
    match command.words()?.is_empty() {
        true => Ok(()),
        false => Err(command.misused("Cannot accept more than 0 argument(s)")),
    }
}

fn circuit_and_rest<'a>(command: &Command<'a>) -> Result<(&'a str, Vec<&'a str>), Reply> {
    let words = command.words()?;
    let missing = || command.misused("Need at least 1 argument(s)");
    let (first, rest) = words.split_first().ok_or_else(missing)?;
    Ok((*first, rest.to_vec()))
}

fn find(word: &str, inspector: &Inspector) -> Result<CircuitInfo, Reply> {
    let circuit = inspector.circuits().into_iter().find(|circuit| word.parse() == Ok(circuit.id));
    circuit.ok_or_else(|| unknown_entity("Unknown circuit", word))
}

fn has_streams(circuit: &CircuitInfo, inspector: &Inspector) -> bool {
    circuit.role == Role::ServiceRendezvous
        || inspector.streams().iter().any(|stream| stream.circuit == Some(circuit.id))
}

/// Whether the `purpose` among `words` is `controller` rather than `general`, if there is one.
fn is_for_controller(words: &[&str]) -> Result<Option<bool>, Reply> {
    let mut options = words.iter().filter_map(|word| word.split_once('='));
    match options.find(|(name, _)| name.eq_ignore_ascii_case("purpose")) {
        None => Ok(None),
        Some((_, value)) if value.eq_ignore_ascii_case("general") => Ok(Some(false)),
        Some((_, value)) if value.eq_ignore_ascii_case("controller") => Ok(Some(true)),
        Some((_, value)) => Err(unknown_entity("Unknown purpose", value)),
    }
}

fn unknown_entity(words: &str, name: &str) -> Reply {
    Reply::new(Code::UnknownEntity, format!("{words} {}", quote(name)))
}
