//! The script: a client bootstraps, hosts and visits a service, uses an exit, is asked everything,
//! is steered, and is reconfigured. The commands' syntax and authentication are in `control`.

use std::io::{Read, Write};
use std::{fs, thread};

use data_encoding::{BASE64, BASE64_NOPAD, HEXUPPER};
use tearless_lab::{Server, Socket};

use super::session::Session;
use super::transcript::Likeness::{Code, Shape, Text};
use super::transcript::Transcript;
use crate::harness::{PATIENCE, UNHOSTED, dns, echo_server, port_of};

/// What stands in place of the `*` in each of tor's keys that has one. Those that tor's own list
/// spells out are not repeated.
const KEY_ENDINGS: [(&str, &str); 21] = [
    ("config/*", "nosuch"),
    ("consensus/*", "valid-after fresh-until valid-until packages"),
    ("current-time/*", "nosuch"),
    ("desc-annotations/id/*", "<relay0>"),
    ("desc/id/*", "<relay0>"),
    ("desc/name/*", "relay0"),
    ("dir/server/*", "all"),
    ("dir/status/*", "all"),
    ("downloads/*", ""),
    ("extra-info/digest/*", "<relay0>"),
    ("hs/client/desc/id*", "/<onion> /<unhosted> /x"),
    ("hs/service/desc/id/*", "<onion> <unhosted> x"),
    ("ip-to-country/*", "127.0.0.1 192.0.2.1 ::1 ::2 x ipv4-available"),
    ("md/id/*", "<relay0> <nobody>"),
    ("md/name/*", "relay0 nobody"),
    ("net/listeners/*", "socks control or dir extor trans natd dns httptunnel metrics nosuch"),
    ("ns/id/*", "<relay0> $<relay0> <nobody> x"),
    ("ns/name/*", "relay0 nobody"),
    ("ns/purpose/*", "general bridge nosuch"),
    ("stats/ntor/*", ""),
    ("stats/tap/*", ""),
];

/// The keys whose values are the same for any two clients of one network, by how they start.
const SAME_EVERYWHERE: [&str; 17] = [
    "accounting/enabled",
    "address-mappings/config",
    "config-can-saveconf",
    "consensus/",
    "dormant",
    "exit-policy/",
    "features/names",
    "ip-to-country/",
    "md/download-enabled",
    "md/id/",
    "md/name/",
    "network-liveness",
    "process/u",
    "sr/",
    "status/bootstrap-phase",
    "status/circuit-established",
    "status/enough-dir-info",
];

/// The events that no step brings about. Either daemon only has to accept their names.
const NOT_PROVOKED: [&str; 8] = [
    // Only a relay has these.
    "CELL_STATS",
    "CLIENTS_SEEN",
    "DESCCHANGED",
    "STATUS_SERVER",
    // These take a bridge, a wrong clock or a fatal error.
    "NEWDESC",
    "TRANSPORT_LAUNCHED",
    "STATUS_GENERAL",
    "ERR",
];

/// All that stock tor says it has.
pub struct Names {
    keys: Vec<String>,
    events: Vec<String>,
    signals: Vec<String>,
    options: Vec<String>,
}

impl Names {
    pub fn of(stock: &mut Session<'_>) -> Self {
        let mut on_one_line = |key: &str| -> Vec<String> {
            let value = stock.controller.field(&format!("GETINFO {key}"), key);
            value.split(' ').map(String::from).collect()
        };
        let events = on_one_line("events/names");
        let signals = on_one_line("signal/names");
        let mut listed = |key: &str| -> Vec<String> {
            let reply = stock.controller.ask(&format!("GETINFO {key}"));
            let lines = reply.lines().skip(1).take_while(|line| *line != ".");
            lines.filter_map(|line| Some(line.split_once(' ')?.0.to_owned())).collect()
        };
        let keys = listed("info/names").iter().flat_map(|key| samples_of(key)).collect();
        Self { keys, events, signals, options: listed("config/names") }
    }
}

fn samples_of(key: &str) -> Vec<String> {
    let Some(start) = key.strip_suffix('*') else {
        let fill = |key: String, gap| key.replace(gap, "<nobody>");
        return vec![["<fp>", "<sk>", "<desc>"].into_iter().fold(key.to_owned(), fill)];
    };
    let covers = |(known, _): &&(&str, &str)| key.starts_with(known.trim_end_matches('*'));
    let (_, endings) = KEY_ENDINGS.iter().find(covers).unwrap_or_else(|| panic!("{key} is new"));
    endings.split_whitespace().map(|ending| format!("{start}{ending}")).collect()
}

pub fn run(mut session: Session<'_>, names: &Names) -> Transcript {
    let session = &mut session;
    let echo = echo_server();
    name_relays(session);
    subscribe(session, names);
    bootstrap(session);
    let _open_streams = [host_and_visit(session, &echo), use_an_exit(session, &echo)];
    ask_everything(session, names);
    move_descriptors(session);
    steer(session);
    map_and_resolve(session);
    configure(session, names);
    signal(session, names);
    session.send_all(Text, "DEL_ONION <onion>|DROPGUARDS");
    session.expect(Code, "WARN");
    session.send_all(Text, "TAKEOWNERSHIP|DROPOWNERSHIP|QUIT");

    for event in names.events.iter().filter(|event| !NOT_PROVOKED.contains(&event.as_str())) {
        assert!(session.transcript.has_step(&format!("650 {event}")), "no step awaits {event}");
    }
    std::mem::take(&mut session.transcript)
}

fn name_relays(session: &mut Session<'_>) {
    let consensus = session.scene.network.consensus().unwrap();
    for entry in consensus.values("r") {
        let words: Vec<_> = entry.split(' ').collect();
        let identity = BASE64_NOPAD.decode(words[1].as_bytes()).unwrap();
        session.define(words[0], HEXUPPER.encode(&identity));
    }
    session.define("nobody", "AB".repeat(20));
    session.define("unhosted", UNHOSTED.trim_end_matches(".onion"));
}

fn subscribe(session: &mut Session<'_>, names: &Names) {
    let mut accepted = Vec::new();
    for event in &names.events {
        let is_known = session.send(Text, &format!("SETEVENTS {event}")).starts_with("250");
        accepted.extend((is_known && !["DEBUG", "INFO"].contains(&&**event)).then_some(&**event));
    }
    session.define("events", accepted.join(" "));
    session.send_all(Text, "SETEVENTS <events>|USEFEATURE VERBOSE_NAMES EXTENDED_EVENTS");
    session.send(Code, "PROTOCOLINFO 1");
}

fn bootstrap(session: &mut Session<'_>) {
    session.send_all(Text, "GETINFO status/bootstrap-phase|SETCONF DisableNetwork=0");
    session.expect(Text, "STATUS_CLIENT NOTICE BOOTSTRAP PROGRESS=100");
    session.expect_all(
        "CONF_CHANGED DisableNetwork=0|BW|NETWORK_LIVENESS UP|GUARD ENTRY NEW|NEWCONSENSUS|NS|\
         ORCONN LAUNCHED|ORCONN CONNECTED|STATUS_CLIENT CONSENSUS_ARRIVED|\
         STATUS_CLIENT ENOUGH_DIR_INFO|STATUS_CLIENT CIRCUIT_ESTABLISHED|\
         CIRC LAUNCHED|CIRC EXTENDED|CIRC BUILT",
    );
    session.expect_of_tor("CONN_BW TYPE=OR");
    session.expect(Code, "NOTICE Bootstrapped 100%");
}

fn exchange_data(mut stream: &Socket) {
    stream.write_all(b"ping").unwrap();
    stream.read_exact(&mut [0; 4]).unwrap();
}

/// The word at this place in a reply or an event, where the code is the first.
fn word(message: &str, place: usize) -> &str {
    message.split_whitespace().nth(place).unwrap_or("0")
}

fn host_and_visit(session: &mut Session<'_>, echo: &Server) -> Socket {
    session.define("echo", port_of(echo.endpoint()));
    let reply = session.send(Code, "ADD_ONION NEW:BEST Port=7,<echo>");
    let id = reply.split(['=', '\n']).nth(1).unwrap();
    session.define("onion", id);
    session.expect_all("HS_DESC CREATED <onion>|HS_DESC UPLOAD <onion>|HS_DESC UPLOADED <onion>");
    let socks = session.socks().with_credentials("user", "password");
    let stream = socks.connect_within(PATIENCE, &format!("{id}.onion"), 7).unwrap();
    exchange_data(&stream);
    session.expect_all(
        "STREAM NEW <onion>.onion:7|STREAM SENTCONNECT <onion>.onion:7|\
         STREAM SUCCEEDED <onion>.onion:7|STREAM_BW|CIRC_BW|\
         HS_DESC REQUESTED <onion>|HS_DESC RECEIVED <onion>|\
         CIRC PURPOSE=HS_SERVICE_INTRO BUILT|CIRC PURPOSE=HS_SERVICE_HSDIR BUILT|\
         CIRC PURPOSE=HS_SERVICE_REND BUILT|CIRC PURPOSE=HS_CLIENT_HSDIR BUILT|\
         CIRC_MINOR PURPOSE_CHANGED HS_STATE=HSSI_ESTABLISHED|\
         CIRC_MINOR PURPOSE_CHANGED HS_STATE=HSSR_JOINED|\
         CIRC_MINOR PURPOSE_CHANGED HS_STATE=HSCI_INTRO_SENT|\
         CIRC_MINOR PURPOSE_CHANGED HS_STATE=HSCR_JOINED",
    );
    // The fields of these two are allowed to differ, but not whether they come.
    session.expect(Code, "CIRC_MINOR HS_STATE=HSCI_INTRO_SENT");
    session.expect(Code, "CIRC_MINOR HS_STATE=HSCR_JOINED");
    stream
}

fn use_an_exit(session: &mut Session<'_>, echo: &Server) -> Socket {
    let port = port_of(echo.endpoint());
    let stream = session.socks().connect_within(PATIENCE, dns::LOOPBACK_NAME, port).unwrap();
    exchange_data(&stream);
    session.expect_all(
        "STREAM NEW here.example:<echo>|STREAM SENTCONNECT here.example:<echo>|\
         STREAM REMAP 127.0.0.1:<echo>|STREAM SUCCEEDED 127.0.0.1:<echo>",
    );
    assert!(session.socks().connect("nowhere.example", port).is_err());
    session.expect_all("STREAM FAILED nowhere.example:<echo>|STREAM CLOSED nowhere.example:<echo>");
    stream
}

fn ask_everything(session: &mut Session<'_>, names: &Names) {
    for key in &names.keys {
        let is_same = SAME_EVERYWHERE.iter().any(|start| key.starts_with(start));
        session.send(if is_same { Text } else { Shape }, &format!("GETINFO {key}"));
    }
    // These are in tor's table, though not in its list.
    session.send_all(Shape, "GETINFO fingerprint|GETINFO helper-nodes|GETINFO network-status");
}

fn move_descriptors(session: &mut Session<'_>) {
    let content = session.expect(Code, "HS_DESC_CONTENT <onion> hs-descriptor");
    let lines = content.lines().skip(1).take_while(|line| *line != ".");
    session.define("descriptor", lines.collect::<Vec<_>>().join("\r\n"));
    session.send(Text, "+HSPOST HSADDRESS=<onion> SERVER=<relay0>\r\n<descriptor>\r\n.");
    session.send(Text, "HSFETCH <unhosted> SERVER=<relay0>");
    session.expect_all("HS_DESC FAILED <unhosted> REASON=NOT_FOUND|HS_DESC_CONTENT <unhosted>");
    session.send(Code, "+POSTDESCRIPTOR\r\nno descriptor\r\n.");

    session.define("key", BASE64.encode(&[0x48; 32]));
    session.send_all(
        Text,
        "ONION_CLIENT_AUTH_ADD <unhosted> x25519:<key>|ONION_CLIENT_AUTH_VIEW <unhosted>|\
         ONION_CLIENT_AUTH_REMOVE <unhosted>",
    );
}

/// Builds a circuit hop by hop, and sends a stream through it to another place than it asked for.
fn steer(session: &mut Session<'_>) {
    let reply = session.send(Shape, "EXTENDCIRCUIT 0 <relay0>,relay1 purpose=controller");
    session.define("circuit", word(&reply, 2));
    session.expect(Shape, "CIRC <circuit> BUILT PURPOSE=CONTROLLER");
    session.controller.events.clear();
    session.send(Shape, "EXTENDCIRCUIT <circuit> $<exit0>");
    session.expect(Shape, "CIRC <circuit> BUILT PURPOSE=CONTROLLER");
    session.send_all(Shape, "EXTENDCIRCUIT 0|SETCONF __LeaveStreamsUnattached=1");

    let socks = session.socks();
    let application = thread::spawn(move || socks.connect("steered.example", 9));
    let new = session.expect(Shape, "STREAM NEW steered.example:9");
    session.define("stream", word(&new, 2));
    session.expect(Shape, "STREAM CONTROLLER_WAIT steered.example:9");
    session.send_all(Text, "REDIRECTSTREAM <stream> 127.0.0.1 <echo>|ATTACHSTREAM <stream> 99999");
    session.send(Text, "ATTACHSTREAM <stream> <circuit>");
    session.expect(Shape, "STREAM <stream> SUCCEEDED <circuit> 127.0.0.1:<echo>");
    let _held_open = application.join().unwrap();
    session.send_all(
        Text,
        "ATTACHSTREAM <stream> 0|CLOSECIRCUIT <circuit> IfUnused|CLOSESTREAM <stream> 6|\
         RESETCONF __LeaveStreamsUnattached",
    );
    session.expect(Shape, "STREAM <stream> CLOSED <circuit> 127.0.0.1:<echo>");
    session.send(Text, "SETCIRCUITPURPOSE <circuit> purpose=general");
    session.expect(Shape, "CIRC_MINOR <circuit> PURPOSE_CHANGED OLD_PURPOSE=CONTROLLER");
    session.send_all(Text, "SETCIRCUITPURPOSE <circuit> purpose=x|CLOSECIRCUIT <circuit>");
    session.expect(Shape, "CIRC <circuit> CLOSED REASON=REQUESTED");
    session.send_all(
        Text,
        "EXTENDCIRCUIT|EXTENDCIRCUIT 99999 relay0|EXTENDCIRCUIT 0 nobody|\
         EXTENDCIRCUIT 0 relay0 purpose=x|SETCIRCUITPURPOSE 99999 purpose=general|\
         ATTACHSTREAM|ATTACHSTREAM 99999 0|REDIRECTSTREAM 99999 a|CLOSESTREAM 99999 1|\
         CLOSESTREAM 1|SETROUTERPURPOSE relay0 general|DROPTIMEOUTS",
    );
    session.expect(Shape, "BUILDTIMEOUT_SET RESET");
}

fn map_and_resolve(session: &mut Session<'_>) {
    session.send_all(Text, "MAPADDRESS 192.0.2.1=one.example|MAPADDRESS|MAPADDRESS a.example");
    session.expect(Text, "ADDRMAP 192.0.2.1 one.example");
    session.send(Text, "GETINFO address-mappings/control");
    session.send(Code, "MAPADDRESS 0.0.0.0=two.example");
    session.send(Text, "RESOLVE listed.example");
    session.expect_all(
        "STREAM NEWRESOLVE listed.example:0|STREAM SENTRESOLVE listed.example:0|\
         ADDRMAP listed.example 192.0.2.7",
    );
    session.controller.events.clear();
    session.send(Text, "RESOLVE mode=reverse 192.0.2.7");
    session.expect(Shape, "ADDRMAP 192.0.2.7 listed.example");
    session.send(Text, "RESOLVE nowhere.example");
    session.expect(Shape, "ADDRMAP nowhere.example <error>");
}

fn configure(session: &mut Session<'_>, names: &Names) {
    for option in &names.options {
        session.send(Code, &format!("GETCONF {option}"));
    }
    session.send_all(Text, "SETCONF SocksTimeout=100|GETCONF SocksTimeout|RESETCONF SocksTimeout");
    session.expect(Text, "CONF_CHANGED SocksTimeout=100");
    session.send_all(Text, "SETCONF SocksTimeout=x|SETCONF Nosuch=1|SETCONF DataDirectory=/x");

    let torrc = fs::read_to_string(session.home.join("torrc")).unwrap();
    session.define("torrc", torrc.replace("DisableNetwork 1", "SafeSocks 1").trim_end());
    session.send(Text, "+LOADCONF\r\n<torrc>\r\n.");
    session.send(Text, "+LOADCONF\r\n<torrc>\r\nNosuch 1\r\n.");
    session.send_all(Text, "GETCONF SafeSocks DisableNetwork|SAVECONF|SAVECONF FORCE");
}

fn signal(session: &mut Session<'_>, names: &Names) {
    let ends_it = ["SHUTDOWN", "HALT", "TERM", "INT"];
    for name in names.signals.iter().filter(|name| !ends_it.contains(&name.as_str())) {
        session.send(Text, &format!("SIGNAL {name}"));
    }
    session.expect_all("SIGNAL RELOAD|SIGNAL DUMP|SIGNAL DEBUG|SIGNAL NEWNYM|SIGNAL HEARTBEAT");
    session.send_all(Text, "GETINFO dormant|SIGNAL ACTIVE|SETEVENTS <events> DEBUG INFO");
    drop(session.socks().proxy().connect());
    session.send(Text, "SIGNAL RELOAD");
    session.expect(Code, "INFO");
    session.expect(Code, "DEBUG");
    session.send(Text, "SETEVENTS <events>");
}
