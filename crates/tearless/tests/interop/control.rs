//! The control port answers as stock tor's does, and each takes the other's hashed passwords.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;
use std::path::{Path, PathBuf};
use std::process::Command;

use tearless_daemon::Controller;
use tearless_lab::{Daemon, Program, Scratch, quote};

use crate::harness::Implementation::{self, Ours, Stock};
use crate::harness::{PATIENCE, eventually};

/// The control port needs no network, so this one's authority never has to exist.
const NO_NETWORK: &str = "DisableNetwork 1\nTestingTorNetwork 1\n\
    DirAuthority absent orport=1 v3ident=aaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaa 127.0.0.1:2 \
    bbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbb";
const PASSWORD: &str = "op\"en sésame";
const LOGIN: &str = r#"AUTHENTICATE "op\"en sésame""#;

/// Each goes on a connection of its own. `|` separates lines.
const BEFORE_LOGIN: &[&str] = &[
    "PROTOCOLINFO 1|PROTOCOLINFO 1",
    "PROTOCOLINFO x",
    "GETINFO version",
    "",
    "+LOADCONF|SocksPort 0|.",
    "AUTHENTICATE",
    "AUTHENTICATE \"wrong\"",
    "AUTHENTICATE wrong",
    "AUTHENTICATE \"a\" b",
    "AUTHENTICATE 6f7022656e2073c3a973616d65",
    "AUTHCHALLENGE OTHER 00",
    "AUTHCHALLENGE SAFECOOKIE",
    "AUTHCHALLENGE SAFECOOKIE zz",
    "AUTHCHALLENGE SAFECOOKIE 00 11",
    "AUTHCHALLENGE safecookie \"n\"|PROTOCOLINFO",
    "AUTHCHALLENGE SAFECOOKIE 00|AUTHENTICATE 00",
];
const AFTER_LOGIN: &[&str] = &[
    "PROTOCOLINFO|PROTOCOLINFO|PROTOCOLINFO x",
    "|NOSUCH|+NOSUCH|QUIT|.",
    "GETINFO|getinfo version process/pid config-file|GETINFO version a b|GETINFO VERSION",
    "GETINFO net/listeners/socks net/listeners/control events/names signal/names features/names",
    "USEFEATURE|USEFEATURE verbose_names EXTENDED_EVENTS|USEFEATURE NOSUCH",
    "SETEVENTS SIGNAL CONF_CHANGED STATUS_SERVER|SETEVENTS EXTENDED err|SETEVENTS X|SETEVENTS",
    "SIGNAL|SIGNAL NOSUCH|SIGNAL ACTIVE ACTIVE|SIGNAL active|SIGNAL CLEARDNSCACHE",
    "AUTHENTICATE \"wrong\"",
    "SIGNAL NEWNYM|SIGNAL HEARTBEAT|TAKEOWNERSHIP|DROPOWNERSHIP|CLOSECIRCUIT|CLOSECIRCUIT 99|CLOSECIRCUIT x",
    "GETINFO uptime process/user process/descriptor-limit traffic/read status/bootstrap-phase dormant",
    "GETINFO circuit-status stream-status entry-guards ns/all address-mappings/all config-can-saveconf",
    "GETINFO onions/current|GETINFO onions/detached|GETINFO fingerprint|GETINFO md/all",
    "GETCONF|GETCONF orport socksport HiddenServiceOptions|GETCONF x y|SETCONF SafeSocks=1|SETCONF x=1",
    "SETCONF SafeSocks=x|SETCONF NumCPUs=x|SETCONF DataDirectory=/x|RESETCONF SafeSocks",
    "ADD_ONION|ADD_ONION NEW:BEST|ADD_ONION NEW Port=1|ADD_ONION NEW:RSA1024 Port=1|ADD_ONION X:Y Port=1",
    "ADD_ONION NEW:BEST Port=0|ADD_ONION NEW:BEST Port=1 X=1|ADD_ONION NEW:BEST Port=1 Flags=X",
    "ADD_ONION NEW:BEST Port=1 MaxStreams=65536|ADD_ONION NEW:BEST Port=1 PoWDefensesEnabled=2",
    "ADD_ONION NEW:BEST Port=1 Flags=NonAnonymous|ADD_ONION NEW:BEST Port=1 Flags=V3Auth",
    "ADD_ONION NEW:BEST Port=1 Flags=V3Auth ClientAuthV3=x|ADD_ONION ED25519-V3:x Port=1",
    "ADD_ONION NEW:BEST Port=1 Flags=V3Auth ClientAuthV3=N2NU7BSRL6YODZCYPN4CREB54TYLKGIE2KYOQWLFYC23ZJVCE5DQ",
    "ADD_ONION NEW:BEST Port=1 ClientAuthV3=N2NU7BSRL6YODZCYPN4CREB54TYLKGIE2KYOQWLFYC23ZJVCE5DQ",
    "ADD_ONION ED25519-V3:<64> Port=1|ADD_ONION ED25519-V3:<64> Port=1|GETINFO onions/current",
    "add_onion new:best port=1,2 flags=discardpk PoWDefensesEnabled=1 PoWQueueRate=1 PoWQueueBurst=2",
    "DEL_ONION|DEL_ONION x|DEL_ONION <id>|HSFETCH|HSFETCH x|HSFETCH <id> SERVER=x",
    "+HSPOST HSADDRESS=<id>|x|.|+HSPOST HSADDRESS=x|x|.|+HSPOST SERVER=x|x|.",
    "ONION_CLIENT_AUTH_ADD|ONION_CLIENT_AUTH_ADD x x25519:<32>|ONION_CLIENT_AUTH_ADD <id> x:<32>",
    "ONION_CLIENT_AUTH_ADD <id> x25519:x|ONION_CLIENT_AUTH_ADD <id> x25519:<32> Flags=Permanent",
    "ONION_CLIENT_AUTH_ADD <id> x25519:<32>|ONION_CLIENT_AUTH_ADD <id> x25519:<32> ClientName=a",
    "ONION_CLIENT_AUTH_VIEW|ONION_CLIENT_AUTH_VIEW <id>|ONION_CLIENT_AUTH_VIEW x",
    "ONION_CLIENT_AUTH_REMOVE <id>|ONION_CLIENT_AUTH_REMOVE <id>|ONION_CLIENT_AUTH_REMOVE x",
];

/// Fills in an address, and keys of 32 and 64 bytes.
fn expand(dialogue: &str) -> String {
    let address = "pg6mmjiyjmcrsslvykfwnntlaru7p5svn6y2ymmju6nubxndf4pscryd";
    let key = |length| data_encoding::BASE64.encode(&vec![0x48; length]);
    dialogue.replace("<id>", address).replace("<32>", &key(32)).replace("<64>", &key(64))
}

fn hash_by(implementation: Implementation) -> String {
    let program = implementation.program();
    let executable = match &program {
        Program::Stock(stock) => stock.tor(),
        Program::Tearless(path) => path,
    };
    let output = Command::new(executable).args(["--quiet", "--hash-password", PASSWORD]).output();
    String::from_utf8(output.unwrap().stdout).unwrap().trim_end().to_owned()
}

struct ControlPort {
    daemon: Daemon,
    address: String,
    torrc: PathBuf,
}

impl ControlPort {
    fn open(implementation: Implementation, hash: &str, home: &Path) -> Self {
        let list = home.join("ports");
        let lines = [
            "ControlPort auto".into(),
            format!("ControlPortWriteToFile {}", quote(&list)),
            "CookieAuthentication 1".into(),
            format!("HashedControlPassword {hash}"),
        ];
        let mut daemon =
            Daemon::spawn(&implementation.program(), NO_NETWORK, home, &lines).unwrap();
        let ready =
            if implementation == Ours { "DisableNetwork is set" } else { "Bootstrapped 0%" };
        daemon.wait_for_log(ready, PATIENCE).unwrap();
        eventually(|| fs::read_to_string(&list).is_ok_and(|text| text.ends_with('\n')));
        let address = fs::read_to_string(list).unwrap().trim_end().replace("PORT=", "");
        Self { daemon, address, torrc: home.join("torrc") }
    }

    /// The code and separator of each line that comes back. A final QUIT is answered only if the
    /// connection is still open.
    fn codes(&self, dialogue: &str) -> Vec<String> {
        let mut stream = TcpStream::connect(&self.address).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        stream.write_all(format!("{dialogue}|QUIT|").replace('|', "\r\n").as_bytes()).unwrap();
        let lines = BufReader::new(stream).lines().map_while(Result::ok);
        lines.map(|line| line.chars().take(4).collect()).collect()
    }
}

#[test]
fn the_same_dialogues_get_the_same_codes_behind_each_others_password_hashes() {
    let scratch = Scratch::new().unwrap();
    let stock = ControlPort::open(Stock, &hash_by(Ours), &scratch.path().join("stock"));
    let ours = ControlPort::open(Ours, &hash_by(Stock), &scratch.path().join("ours"));

    let after_login = AFTER_LOGIN.iter().map(|lines| format!("{LOGIN}|{}", expand(lines)));
    let dialogues = BEFORE_LOGIN.iter().map(|&lines| lines.to_owned()).chain(after_login);
    let compare = |dialogue: String| {
        let ours = ours.codes(&dialogue);
        let stock = stock.codes(&dialogue);
        (ours != stock).then(|| format!("{dialogue}\n ours: {ours:?}\nstock: {stock:?}\n"))
    };
    let differences: String = dialogues.filter_map(compare).collect();
    assert!(differences.is_empty(), "{differences}");

    for (mut port, refusal) in [(stock, "(510)"), (ours, "(55")] {
        assert_eq!(port.codes(LOGIN), ["250 ", "250 "]);
        // Our controller gets in by safe cookie. Neither daemon has a visitor to give passes to.
        let controller = Controller::connect(Some(&port.torrc), Some("/dev/null".as_ref()));
        let error = controller.unwrap().grant_passes(1, 1).unwrap_err().to_string();
        assert!(error.contains(refusal), "{error}");

        assert_eq!(port.codes(&format!("{LOGIN}|SIGNAL HALT"))[..2], ["250 ", "250 "]);
        assert!(port.daemon.wait(PATIENCE).unwrap().success());
        assert!(!port.torrc.with_file_name("ports").exists());
    }
}
