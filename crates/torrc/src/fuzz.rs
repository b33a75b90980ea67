//! The fuzzing target for the torrc, the command line and the files that they lead to
//! (`docs/development/fuzzing.md`). Every path that would be read is replaced by one in a scratch
//! directory.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use tearless_fuzz::{Harness, Input, scratch, texts};
use tearless_onion::keys::ClientKey;

use crate::row::{Row, Scope};
use crate::*;

const ADDRESS: &str = "pg6mmjiyjmcrsslvykfwnntlaru7p5svn6y2ymmju6nubxndf4pscryd";

#[test]
fn torrc_withstands_the_kept_inputs() {
    tearless_fuzz::run("torrc", &[SYNTAX, CONFIGURATION, COMMAND_LINE, INCLUDES, KEY_FILE, NAME]);
}

fn parse(bytes: &[u8], report: &mut Report) -> Vec<Entry> {
    syntax::parse(Path::new("torrc"), bytes, report).unwrap_or_default()
}

/// Every value survives being saved.
const SYNTAX: Harness = Harness {
    check: |Input(bytes)| {
        let report = &mut Report::default();
        for Entry { value, .. } in parse(bytes, report) {
            let again = parse(syntax::write("Key", &value).as_bytes(), report);
            assert!(matches!(&again[..], [only] if only.value == value), "{again:?}");
        }
    },
    seeds: || {
        let text = "\u{feff}A b # c\r\n+D e \\\n# f\n g\r/H\nI \"\\x41\\101\\n\\\"\" # é\n\x1a";
        let utf16 = |bytes: fn(u16) -> [u8; 2]| text.encode_utf16().flat_map(bytes).collect();
        vec![text.into(), utf16(u16::to_le_bytes), utf16(u16::to_be_bytes)]
    },
};

/// Judges `entries`, and checks that what SAVECONF would write reads back the same.
fn interpret(mut entries: Vec<Entry>, home: &Path, report: &mut Report) -> Option<Snapshot> {
    entries.retain_mut(|Entry { key, value, .. }| {
        let key = key.strip_prefix(['+', '/']).unwrap_or(key);
        // Unknown names have a harness of their own.
        let Some(row) = table::find(key).or_else(|| table::find_abbreviated(key)) else {
            return false;
        };
        if row.kind == Kind::Path
            && let Some(first) = value.first()
        {
            *value = home.join((first % 4).to_string()).as_os_str().as_bytes().into();
        }
        // Looking a user up may ask a server.
        row.name != "User"
    });
    let is_transient = |entry: &Entry| entry.key.contains("__") || entry.key.starts_with('+');
    let is_saved_whole = !entries.iter().any(is_transient);
    let load = |entries, report: &mut Report| {
        let mut settings = Settings::default();
        settings.overlay(entries, report);
        Snapshot::new(settings, report)
    };
    let snapshot = load(entries, report)?;
    for line in snapshot.settings.all() {
        let lines = controller::get(&snapshot, line.name()).unwrap().concat();
        assert!(lines.is_ascii() && !lines.contains(char::is_control));
    }
    if is_saved_whole {
        let saved = snapshot.settings.to_torrc().join("\n");
        let again = load(parse(saved.as_bytes(), report), report);
        assert_eq!(again.map(|again| again.config).as_ref(), Some(&snapshot.config), "{saved}");
    }
    Some(snapshot)
}

const CONFIGURATION: Harness = Harness {
    check: |Input(bytes)| {
        let report = &mut Report::default();
        interpret(parse(bytes, report), scratch().path(), report);
    },
    seeds: || {
        let service = "HiddenServiceDir a\nHiddenServicePort 80\n";
        let line = |row: &Row| {
            let above = if row.scope == Scope::Service { service } else { "" };
            format!("{above}{} {}\n", row.name, row.default.unwrap_or("1"))
        };
        let all = table::rows().filter(|row| row.kind != Kind::Obsolete).map(line);
        texts(all.chain(include_str!("fuzz.torrc").split("\n\n").map(String::from)))
    },
};

/// Arguments with NUL between them.
const COMMAND_LINE: Harness = Harness {
    check: |Input(bytes)| {
        let arguments = bytes.split(|&byte| byte == 0).map(|it| OsStr::from_bytes(it).to_owned());
        let report = &mut Report::default();
        let entries = CommandLine::parse(arguments, report).sources.command_line;
        interpret(entries, scratch().path(), report);
    },
    seeds: || {
        let lines = [
            "-f a --defaults-torrc b --verify-config --hush --ignore-missing-torrc",
            "--SocksPort 1 +SocksPort 2 /Log -PidFile a",
            "--quiet --hash-password a",
            "--keygen a",
            "--dump-config full --list-modules",
        ];
        texts(lines.map(|line| line.replace(' ', "\0")))
    },
};

/// Each line is the digit of a file, and a pattern that this file includes.
const INCLUDES: Harness = Harness {
    check: |input| {
        const FILES: [&str; 5] = ["a", "b", "é", "d/a", "d/.b"];
        let home = scratch();
        let mut files = FILES.map(|_| "Key value\n".to_owned());
        // Without a dot, no pattern leads out of the directory.
        for line in input.text().replace('.', "").lines().take(6) {
            let mut chars = line.chars();
            let index = chars.next().map_or(0, |digit| digit as usize % FILES.len());
            let pattern = format!("{}/{}", home.path().display(), chars.as_str());
            files[index] += &(syntax::write("%include", pattern.as_bytes()) + "\n");
        }
        fs::create_dir(home.path().join("d")).unwrap();
        for (name, file) in FILES.iter().zip(&files) {
            fs::write(home.path().join(name), file).unwrap();
        }
        let first = home.path().join("a");
        let report = &mut Report::default();
        let entries = include::expand(&first, files[0].as_bytes(), report);
        assert!(entries.iter().all(|entry| entry.key == "Key"));
    },
    seeds: || texts(["2b\n3d\n", "2d/*\n0?\n", "2\\*[a]**\n"]),
};

/// One text as a client's public key, as its secret key, and as `ob_config`.
const KEY_FILE: Harness = Harness {
    check: |Input(file)| {
        let public = key_text::parse_public(file).ok();
        if let Some(key) = &public {
            assert_eq!(key_text::parse_public(key_text::public_line(key).as_bytes()), Ok(*key));
        }
        if let Ok((address, key)) = key_text::parse_private(file) {
            let line = key_text::private_line(address, key.as_bytes());
            assert_eq!(key_text::parse_private(line.as_bytes()), Ok((address, key)));
        }
        let home = scratch();
        for name in ["0/authorized_clients/a.auth", "1/ob_config", "2/a.auth_private"] {
            let path = home.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, file).unwrap();
        }
        let load = |torrc: &str| {
            let report = &mut Report::default();
            interpret(parse(torrc.as_bytes(), report), home.path(), report)
        };
        load("HiddenServiceDir 1\nHiddenServicePort 1\nHiddenServiceOnionbalanceInstance 1");
        // No slip in the file may open the service.
        let snapshot =
            load("HiddenServiceDir 0\nHiddenServicePort 1\nClientOnionAuthDir 2").unwrap();
        let clients = snapshot.config.services[0].authorized_clients.as_deref();
        assert_eq!(clients, Some(public.as_slice()));
    },
    seeds: || {
        let key = ClientKey::from_bytes(&[1; 32]);
        let private =
            key_text::private_line(key_text::parse_address(ADDRESS).unwrap(), key.as_bytes());
        let frontend = format!("MasterOnionAddress {ADDRESS}.onion\n");
        texts([&key_text::public_line(&key.public()), &*private, &frontend])
    },
};

/// The search for a likely name is slow, and would hold up the other harnesses.
const NAME: Harness = Harness {
    check: |input| {
        assert!(!table::UnknownKey(&input.text()).to_string().contains(char::is_control))
    },
    seeds: || texts(["SockPort", "Log=1"]),
};
