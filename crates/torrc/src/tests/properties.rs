//! What must hold for any input. The seed is fixed, so a failure repeats.

use std::os::unix::ffi::OsStrExt;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;

use super::{AUTHORITY, accepted, load};

const KEYS: &str = "SocksPort +SocksPort /SocksPort SocksPolicy Log DirAuthority FallbackDir \
    HiddenServiceDir HiddenServicePort LongLivedPorts SocksTimeout MaxMemInQueues PidFile + / é \
    ORPort Address ExitPolicy Nickname ContactInfo BandwidthRate BandwidthBurst ControlPort \
    ControlSocket HashedControlPassword CookieAuthFile";
const FRAGMENTS: &[&str] = &[
    " ",
    " ",
    "\t",
    "\"",
    "\\",
    "\\\n",
    "#",
    ":",
    "[",
    "]",
    "/",
    ",",
    "=",
    "-",
    "*",
    ".",
    "0",
    "80",
    "99999999999999999999",
    "unix:",
    "auto",
    "::1",
    "127.0.0.1",
    "accept",
    "notice",
    "file",
    "No",
    "orport=",
    "\\x",
    "weeks",
    "é",
    "“",
    "\u{a0}",
    "\x1b",
];
const CLEAN: [(&str, &str); 6] = [
    ("DataDirectory", "/données/tor"),
    ("SocksPort", "9150 IsolateDestAddr"),
    ("Log", "warn stderr"),
    ("HiddenServiceDir", "/srv/site"),
    ("HiddenServicePort", "80 127.0.0.1:8080"),
    ("MaxCircuitDirtiness", "2 minutes"),
];

fn line() -> impl Strategy<Value = String> {
    let keys: Vec<_> = KEYS.split_whitespace().collect();
    (select(keys), vec(select(FRAGMENTS), 0..6))
        .prop_map(|(key, value)| format!("{key} {}", value.concat()))
}

/// One of the ways to write a line that must not change its meaning.
fn restyle((key, value): (&str, &str), style: u8) -> String {
    let has = |bit: u8| style & (1 << bit) != 0;
    let key = if has(0) { key.to_uppercase() } else { key.to_lowercase() };
    let value = if has(1) { value.replace(' ', "\t ") } else { value.to_owned() };
    let value = match (has(2), has(3)) {
        (true, true) => format!("\"{value}\" # comment"),
        (true, false) => format!("{value}# comment"),
        (false, true) => format!("\\\n# comment\n  {}", value.replace(' ', " \\\n")),
        (false, false) => format!("{value}  "),
    };
    format!(
        "{}{key}{}{value}\n",
        if has(4) { "\n \t" } else { "" },
        if has(5) { '\t' } else { ' ' }
    )
}

proptest! {
    #![proptest_config(super::seeded())]

    #[test]
    fn jumbled_lines_are_accepted_or_refused_by_line_in_plain_text(lines in vec(line(), 1..12)) {
        let (config, report) = load(lines.join("\n"));
        prop_assert_eq!(config.is_some(), report.errors().is_empty());
        for error in report.errors() {
            prop_assert!(error.contains("torrc line ") && !error.contains(char::is_control), "{error}");
        }
    }

    #[test]
    fn a_damaged_byte_is_accepted_or_refused_by_file(at in 0..AUTHORITY.len(), byte: u8) {
        let mut torrc = AUTHORITY.as_bytes().to_vec();
        torrc[at] = byte;
        let (config, report) = load(torrc);
        prop_assert!(config.is_some() || report.errors()[0].contains("torrc"));
    }

    #[test]
    fn any_path_survives_quoting(name in vec((1..=255u8, any::<bool>()), 1..20)) {
        let escape = |&(byte, octal): &(u8, bool)| {
            if octal { format!("\\{byte:03o}") } else { [byte].escape_ascii().to_string() }
        };
        // A slash could form `//` or `/./`, which are tidied away.
        let name: Vec<_> = name.into_iter().filter(|&(byte, _)| byte != b'/').collect();
        let quoted: String = name.iter().map(escape).collect();
        let path = accepted(format!("DataDirectory \"/<{quoted}>\"")).data_directory;
        let bytes: Vec<u8> = name.iter().map(|&(byte, _)| byte).collect();
        prop_assert_eq!(path.as_os_str().as_bytes(), [b"/<", &bytes[..], b">"].concat());
    }

    #[test]
    fn style_and_encoding_change_nothing(
        styles: [u8; 6],
        line_end in select(&["\n", "\r\n", "\r"][..]),
        is_marked: bool,
        utf16: bool,
    ) {
        let clean = CLEAN.map(|(key, value)| format!("{key} {value}\n")).concat();
        let text: String = CLEAN.into_iter().zip(styles).map(|(line, style)| restyle(line, style)).collect();
        let mark = if is_marked || utf16 { "\u{feff}" } else { "" };
        let text = format!("{mark}{}", text.replace('\n', line_end));
        let saved = if utf16 { text.encode_utf16().flat_map(u16::to_le_bytes).collect() } else { text.into_bytes() };
        prop_assert_eq!(accepted(saved), accepted(clean));
    }
}
