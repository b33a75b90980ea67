//! The fuzzing target for both ends of the control port, the metrics port and granting sockets
//! (`docs/development/fuzzing.md`).

use futures::FutureExt;
use tearless_fuzz::{Harness, scratch, texts};
use tearless_onion::config::DirectoryLock;
use tearless_torrc::key_text::{bare, parse_address};
use tearless_torrc::{HashedPassword, Kind, controller};

use super::authentication::{Cookie, Credentials};
use super::reply::Reply;
use super::session::{Server, Session, Then};
use super::syntax::Command;
use super::*;
use crate::daemon::Daemon;
use crate::running_config::RunningConfig;

const ADDRESS: &str = "pg6mmjiyjmcrsslvykfwnntlaru7p5svn6y2ymmju6nubxndf4pscryd";

#[test]
fn control_withstands_the_kept_inputs() {
    tearless_fuzz::run(
        "control",
        &[
            READER,
            SESSION,
            TEXT,
            client::fuzz::ANSWERS,
            crate::metrics::fuzz::REQUEST,
            crate::grant::fuzz::REQUEST,
            crate::command::fuzz::REQUEST,
            #[cfg(all(target_os = "linux", any(target_arch = "x86_64", target_arch = "aarch64")))]
            crate::process::sandbox::deputy::fuzz::REQUEST,
        ],
    );
}

/// The commands in `first` and then `second`, up to one that is over `limit`.
fn read(first: &[u8], second: &[u8], limit: usize) -> Vec<Vec<u8>> {
    let mut input = tokio::io::AsyncReadExt::chain(first, second);
    let mut reader = reader::Reader::new();
    let next = || reader.next(&mut input, limit).now_or_never()?.ok()?.map(|it| it.to_vec());
    std::iter::from_fn(next).collect()
}

const READER: Harness = Harness {
    check: |mut input| {
        let limit = input.u8().into();
        let cut = input.u8();
        let bytes = input.0;
        let commands = read(input.take(cut.into()), input.0, limit);
        assert!(commands == read(bytes, &[], limit) && bytes.starts_with(&commands.concat()));
        for bytes in commands {
            assert!(bytes.len() <= limit);
            let command = Command::parse(&bytes);
            assert!(!command.data().contains("\n.\n") || bytes.starts_with(b"+"));
            let _secret = syntax::hex_or_quoted(command.arguments);
            let _assignments = configuration::assignments(command.arguments);
        }
    },
    seeds: || texts(["\x7f\x03A \"b\\\"\"\r\n+C\r\n..\r\n.\r\nD e=\"\\n\" f=g h\nI 0a\n"]),
};

/// A controller's commands, to a daemon whose tasks never run: nothing drives its runtime, which
/// has no I/O. So the services and transfers that commands start reach nobody.
const SESSION: Harness = Harness {
    check: |mut input| {
        let [is_locked] = input.flags();
        let home = scratch();
        let torrc = home.path().join("torrc");
        let id = "a".repeat(40);
        let text = format!(
            "DisableNetwork 1\nSocksPort 0\nDirAuthority a orport=1 v3ident={id} 127.0.0.1:2 {id}\n\
             DataDirectory {0}\nClientOnionAuthDir {0}/keys\n",
            home.path().display()
        );
        std::fs::write(&torrc, text).unwrap();
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
        let _entered = runtime.enter();
        let lock = DirectoryLock::take(home.path()).unwrap();
        let config = RunningConfig::from_file(&torrc);
        let daemon = Daemon::new(config, lock, Subscribers::default()).unwrap();
        let credentials = Credentials {
            cookie: is_locked.then(|| (Cookie::generate().into(), torrc)),
            passwords: is_locked
                .then(|| HashedPassword::new(&rand::random::<[u8; 9]>()))
                .into_iter()
                .collect(),
        };
        let (subscription, _events) = daemon.subscribers.subscribe();
        let server = Server::new(daemon.control.clone(), credentials);
        let mut session = Session::new(&server, &subscription);
        let login: &[u8] = if is_locked { b"" } else { b"AUTHENTICATE\r\n" };
        for bytes in read(login, input.0, usize::MAX).iter().take(16) {
            let Some((reply, then)) = answer(&mut session, &Command::parse(bytes)) else {
                continue;
            };
            check_framing(&reply.to_string());
            assert!(!is_locked || !session.is_authenticated(), "a stranger got in");
            if then != Then::Continue {
                break;
            }
        }
    },
    seeds: || {
        let secret = "B".repeat(85) + "A==";
        let key = "B".repeat(42) + "A=";
        let client = "B".repeat(51) + "A";
        let commands = [
            "\x01PROTOCOLINFO 1\nAUTHCHALLENGE SAFECOOKIE 00\nAUTHENTICATE 00".to_owned(),
            "\x01AUTHENTICATE \"a\"".into(),
            "\0USEFEATURE VERBOSE_NAMES\nSETEVENTS EXTENDED SIGNAL\nSIGNAL NEWNYM\nQUIT".into(),
            "\0MAPADDRESS *.a=*.b .=c ::=d\nGETINFO address-mappings/all\nATTACHSTREAM 1 0 HOP=2"
                .into(),
            "\0GETINFO version net/listeners/socks onions/status config-text\nGETINFO ns/id/$a~b"
                .into(),
            "\0GETCONF SocksPortLines __SocksPort HiddenServiceOptions\nSAVECONF FORCE".into(),
            "\0SETCONF SafeSocks=1 SocksTimeout=\"2 minutes\"\nRESETCONF NumCPUs".into(),
            "\0TAKEOWNERSHIP\nDROPOWNERSHIP\nCLOSECIRCUIT 1 IfUnused".into(),
            format!(
                "\0ADD_ONION ED25519-V3:{secret} Port=1,unix:/a Flags=V3Auth ClientAuthV3={client}"
            ),
            format!(
                "\0ADD_ONION NEW:BEST Port=1,[::1]:2 OnionPass=pow MaxStreams=1\nDEL_ONION {ADDRESS}"
            ),
            format!(
                "\0ONION_CLIENT_AUTH_ADD {ADDRESS} x25519:{key} ClientName=a Flags=Permanent\n\
                 ONION_CLIENT_AUTH_VIEW\nONION_CLIENT_AUTH_REMOVE {ADDRESS}"
            ),
            format!(
                "\0HSFETCH {ADDRESS} SERVER=$a\n+HSPOST HSADDRESS={ADDRESS}\nhs-descriptor 3\n."
            ),
            format!("\0HSFETCH {ADDRESS}"),
            format!("\0EXTENDCIRCUIT 0 ${}=a,b purpose=controller", "AB".repeat(20)),
            "\0SETCIRCUITPURPOSE 1 purpose=general\n+POSTDESCRIPTOR cache=no\nrouter a\n.".into(),
            format!("\0ONIONPASS_GRANT 1 1\nONIONPASS_ROTATE {ADDRESS}"),
        ];
        let options =
            add_onion::ARGUMENTS.map(|name| format!("\0ADD_ONION NEW:BEST Port=1 {name}=1"));
        texts(commands.into_iter().chain(options).map(|text| text + "\r\n"))
    },
};

/// Skips what would reach outside the scratch directory. A new configuration is judged if it has
/// no paths or listeners, and is never applied.
fn answer(session: &mut Session<'_>, command: &Command<'_>) -> Option<(Reply, Then)> {
    let arguments = String::from_utf8_lossy(command.arguments).to_ascii_uppercase();
    match &*command.keyword {
        "SETCONF" | "RESETCONF" if session.is_authenticated() => {
            use Kind::*;
            let is_scalar = |(key, _): &(String, _)| {
                let kind = controller::kind(key);
                matches!(kind, Some(Flag | AutoFlag | Number | Interval | Milliseconds | Size))
            };
            configuration::assignments(command.arguments)
                .ok()?
                .iter()
                .all(is_scalar)
                .then_some(())?;
            let judge =
                |change| session.context.config.change(change).map_err(configuration::refuse);
            let refusal = configuration::parse_change(command).and_then(judge).err();
            Some((refusal?, Then::Continue))
        }
        "SIGNAL" if arguments.contains("RELOAD") || arguments.contains("HUP") => None,
        "GETINFO" if arguments.contains("PROCESS/USER") => None,
        _ => Some(commands::answer(session, command)),
    }
}

/// Whatever a controller sent, it gets exactly one reply.
fn check_framing(reply: &str) {
    let mut lines = reply.strip_suffix("\r\n").unwrap().split("\r\n");
    assert!(!lines.clone().any(|line| line.contains(char::is_control)), "{reply:?}");
    loop {
        match lines.next().unwrap().strip_prefix(&reply[..3]).unwrap().as_bytes()[0] {
            b'+' => assert!(lines.any(|line| line == ".")),
            b'-' => {}
            last => return assert!(last == b' ' && lines.next().is_none(), "{reply:?}"),
        }
    }
}

/// One text as a consensus, a list of ports, a fingerprint, a hash and an address.
const TEXT: Harness = Harness {
    check: |input| {
        let text = input.text();
        let mut lines = relays::Entry::all_in(&text).flat_map(|entry| entry.lines());
        assert!(lines.all(|line| !line.contains('\n')));
        assert!(files::tcp_ports(&text).count() <= text.lines().count());
        relays::fingerprint(&text);
        if let Ok(hash) = text.parse::<HashedPassword>() {
            assert!(hash.to_string().eq_ignore_ascii_case(&text));
        }
        assert!(
            parse_address(&text).is_none_or(|it| text.to_ascii_lowercase().contains(&bare(it)))
        );
    },
    seeds: || {
        texts([
            format!(
                "\nr a {} 1970-01-01 00:00:00 192.0.2.1 1 0\nm {}\ns Valid\n",
                "A".repeat(27),
                "A".repeat(43)
            ),
            "PORT=127.0.0.1:1\nUNIX_PORT=/a\n".to_owned(),
            format!("${}~a", "AB".repeat(20)),
            format!("16:{}", "60".repeat(29)),
            format!("{ADDRESS}.onion"),
        ])
    },
};
