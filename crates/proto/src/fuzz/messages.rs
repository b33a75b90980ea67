//! Fuzzing harnesses for cells, relay messages and circuit handshakes.

use tearless_fuzz::{Harness, Input, chunk};

use super::fixtures::*;
use crate::cell::{Cell, Frame, LinkCommand, PAYLOAD_LEN};
use crate::cipher::{KEY_MATERIAL_LEN, Suite};
use crate::flow::FlowParams;
use crate::handshake::{
    Agreement, ClientHandshake, Features, Handshake, RelayUpgrade, Upgrade, extended_body, ntor_v3,
    parse_extend,
};
use crate::relay::{Answer, Begin, Command, Format, IpPreference, Message, StreamId};
use crate::{LinkSpecifiers, link, onion};

fn start(input: &mut Input<'_>) -> Option<(ClientHandshake, Cell)> {
    let target = target(input);
    let (pending, body) = ClientHandshake::start(&target, &mut rng()).ok()?;
    let fast = target.onion_key.is_none();
    let command = if fast { LinkCommand::CREATE_FAST } else { LinkCommand::CREATE2 };
    Some((pending, Cell::new(command, &body)))
}

fn creates() -> impl Iterator<Item = (u8, Cell)> {
    TARGETS.into_iter().map(|kind| (kind, start(&mut Input(&[kind])).unwrap().1))
}

/// Strips the zeros that pad a cell, which would only slow the search.
fn trimmed(bytes: &[u8]) -> &[u8] {
    &bytes[..bytes.iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1)]
}

pub(super) const FRAMES: Harness = Harness {
    check: |Input(bytes)| {
        let mut rest = bytes;
        let mut written = Vec::new();
        while let Some((frame, tail)) = Frame::split(rest) {
            frame.write(&mut written);
            rest = tail;
        }
        assert_eq!([&written, rest].concat(), bytes);
        if let Some((frame, rest)) = Frame::split_first(bytes) {
            assert!(bytes[..bytes.len() - rest.len()].ends_with(frame.body));
        }
    },
    seeds: || {
        let mut bytes = Vec::new();
        for command in [LinkCommand::VERSIONS, LinkCommand::RELAY, LinkCommand::CERTS] {
            Frame { circuit: 1, command, body: &[0, 5] }.write(&mut bytes);
        }
        vec![bytes, link::Initiator::HELLO.into()]
    },
};

pub(super) const RELAY_CELL: Harness = Harness {
    check: |mut input| {
        let format = input.pick(&[Format::V0, Format::V1]);
        let payload = input.array();
        if let Ok(message) = format.decode(&payload) {
            assert!(message.body.len() <= format.capacity(message.command));
            assert_eq!(format.decode(&format.encode(message, &mut rng())), Ok(message));
        }
    },
    seeds: || {
        let message = Message { command: Command::Data, stream: StreamId::new(1), body: b"data" };
        let seed = |format: Format| {
            [&[format as u8][..], &format.encode(message, &mut rng())[..28]].concat()
        };
        [Format::V0, Format::V1].map(seed).into()
    },
};

pub(super) const STREAM_BODY: Harness = Harness {
    check: |Input(body)| {
        if let Ok(port) = Begin::parse_port(body) {
            let host = &Begin::parse_ipv4(body).map(|ip| ip.to_string()).unwrap_or_default();
            let again = Begin { host, port, preference: IpPreference::Ipv4First }.encode();
            assert_eq!(Begin::parse_port(&again), Ok(port));
            assert_eq!(Begin::parse_ipv4(&again), Begin::parse_ipv4(body));
        }
        for answer in Answer::parse_all(body).unwrap_or_default() {
            assert!(!matches!(answer, Answer::Name(name) if name.contains(char::is_control)));
        }
        assert_eq!(onion::parse_introduce_ack(body).is_ok(), body.len() >= 2);
    },
    seeds: || {
        let begin = Begin { host: "192.0.2.1", port: 80, preference: IpPreference::Ipv6Only };
        let answers = [&[4, 4, 1, 2, 3, 4][..], &[0, 1, b'a'], &[0xf0, 0], &[]].join(&[0; 4][..]);
        vec![begin.encode(), answers, [&[6, 16][..], &[1; 20]].concat()]
    },
};

pub(super) const EXTEND: Harness = Harness {
    check: |mut input| {
        if let Ok(list) = LinkSpecifiers::parse(input.0) {
            assert!(input.0.starts_with(list.as_bytes()));
            assert_eq!(LinkSpecifiers::parse(list.as_bytes()).as_ref(), Ok(&list));
            let ours = LinkSpecifiers::new(list.addresses(), *list.identity());
            assert_eq!(LinkSpecifiers::parse(ours.as_bytes()), Ok(ours));
        }
        if let Ok((next, create)) = parse_extend(input.0) {
            assert!(input.0[next.as_bytes().len()..].starts_with(trimmed(&create.payload)));
        }
        let created = Cell { command: LinkCommand::CREATED2, payload: input.array() };
        if let Ok(body) = extended_body(&created) {
            assert_eq!(chunk(&body[2..]), body);
        }
    },
    seeds: || {
        let extend = |(_, create): (_, Cell)| [specifiers().as_bytes(), &create.payload].concat();
        creates().skip(1).take(2).map(extend).collect()
    },
};

/// A CREATE cell, or the message that a sound ntor-v3 request is to carry.
pub(super) const CREATE: Harness = Harness {
    check: |mut input| {
        let [is_sealed, is_fast] = input.flags();
        let create = if is_sealed {
            let identity = IDENTITY.ed25519.unwrap();
            let message = input.take(PAYLOAD_LEN - 132);
            let request = ntor_v3::Client::new(&identity, NTOR_KEY.public(), message, &mut rng());
            Cell::new(LinkCommand::CREATE2, &[vec![0, 3], chunk(request.unwrap().1)].concat())
        } else {
            let command = if is_fast { LinkCommand::CREATE_FAST } else { LinkCommand::CREATE2 };
            Cell { command, payload: input.array() }
        };
        if let Ok((agreement, _)) = answer(&create, &FlowParams::default()) {
            assert_is_coherent(&agreement);
        }
    },
    seeds: || {
        let whole = creates().map(|(kind, cell)| {
            [&[if kind == 0 { 2 } else { 0 }], trimmed(&cell.payload)].concat()
        });
        let message = |key: &[u8]| [vec![1], Features::PostQuantum.encode(None, key)].concat();
        whole.chain([message(&[]), message(&KEM_KEY.public().id())]).collect()
    },
};

/// A CREATED cell, or the message that a sound ntor-v3 reply is to carry.
pub(super) const CREATED: Harness = Harness {
    check: |mut input| {
        let Some((pending, create)) = start(&mut input) else { return };
        let wants_upgrade =
            matches!(pending, ClientHandshake::NtorV3 { asked: Features::PostQuantum, .. });
        let [is_sealed] = input.flags();
        let mut reply = input.take(PAYLOAD_LEN).to_vec();
        if is_sealed {
            let identity = IDENTITY.ed25519.unwrap();
            let request = Input(&create.payload[2..]).chunk();
            let sealed = ntor_v3::respond(&identity, &NTOR_KEY, request, |_| Ok(reply), &mut rng());
            reply = sealed.map(|sealed| chunk(sealed.1)).unwrap_or_default();
        }
        if let Ok(agreement) = pending.finish(&reply, &FlowParams::default()) {
            assert_is_coherent(&agreement);
            assert_eq!(agreement.upgrade.is_some(), wants_upgrade);
        }
    },
    seeds: || {
        let both = |(kind, create)| {
            let created = answer(&create, &FlowParams::default()).unwrap().1;
            [[&[kind, 0], trimmed(&created.payload)].concat(), vec![kind, 1, 2, 2, 1, 31, 224, 0]]
        };
        creates().flat_map(both).collect()
    },
};

fn upgrading(role: u8) -> Box<RelayUpgrade> {
    let upgrade = match role % 4 {
        0 => Upgrade::Initiate(None),
        1 => Upgrade::Initiate(Some(KEM_KEY.public().clone())),
        2 => Upgrade::Respond(None),
        _ => Upgrade::Respond(Some(KEM_KEY.clone())),
    };
    let agreement = Agreement {
        handshake: Handshake::NtorV3,
        suite: Suite::Cgo,
        sendme_increment: Some(31),
        material: [0; KEY_MATERIAL_LEN].into(),
        upgrade: Some(upgrade),
    };
    RelayUpgrade::start(&agreement).unwrap()
}

pub(super) const UPGRADE: Harness = Harness {
    check: |mut input| {
        let role = input.u8();
        let command = if role % 4 < 2 { Command::KemKey } else { Command::KemCiphertext };
        let mut upgrading = upgrading(role);
        let mut bodies = input.chunks();
        let waits = |body| matches!(upgrading.receive(command, body), Ok(None));
        assert!(bodies.by_ref().map(waits).take_while(|&waits| waits).count() < 5);
    },
    seeds: || {
        // All zeros is a key, and a ciphertext, that compresses well.
        let seed = |(role, len): (u8, usize)| {
            let whole = vec![0; len];
            let pieces = (0..).zip(whole.chunks(489));
            let bodies = pieces.flat_map(|(number, piece)| chunk([&[number], piece].concat()));
            [role].into_iter().chain(bodies).collect()
        };
        [(0, 1184), (1, 1184), (2, 1088), (3, 2176)].map(seed).into()
    },
};
