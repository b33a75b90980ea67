//! What must hold for any input. The seed is fixed, so a failure repeats.

use data_encoding::HEXLOWER;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;
use tearless_torrc::Listen;

use super::reply::{Code, Line, Reply};
use super::*;

const FRAGMENTS: &str = "AUTHENTICATE |AUTHCHALLENGE |SAFECOOKIE |PROTOCOLINFO |GETINFO |SIGNAL \
    |SETEVENTS |ONIONPASS_GRANT |ONIONPASS_ROTATE |version|+|.|\"|\\| |7 |00|é|\0|\r|\n|\r\n|\r\n";

const KEYWORDS: [&str; 5] = [
    "ADD_ONION",
    "ADD_ONION NEW:BEST Flags=Detach Port=80",
    "ONION_CLIENT_AUTH_ADD",
    "HSFETCH",
    "CLOSECIRCUIT",
];
const ARGUMENTS: &str = "# |x25519:|ED25519-V3:| Port=| Flags=| SERVER=| ClientAuthV3=| OnionPass=\
    | MaxStreams=|V3Auth|pow|unix:|80|,|=|:|$|~|\"|é|\0| |AAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAE";

fn jumble() -> impl Strategy<Value = String> {
    vec(select(FRAGMENTS.split('|').collect::<Vec<_>>()), 0..24).prop_map(|parts| parts.concat())
}

fn block_on<T>(future: impl Future<Output = T>) -> T {
    tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap().block_on(future)
}

#[test]
fn the_hash_in_the_specification_matches_its_password_alone() {
    let text = "16:660537E3E1CD49996044A3BF558097A981F539FEA2F9DA662B4626C1C2";
    let hash: HashedPassword = text.parse().unwrap();
    assert!(hash.matches(b"foo") && !hash.matches(b"fo") && !hash.matches(b""));
    assert_eq!((hash.to_string(), format!("{hash:?}").contains("66")), (text.into(), false));
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 100,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn a_jumble_gets_whole_lines_back_and_no_passes_without_a_login(text in jumble()) {
        let (stranger, granted, member) = block_on(async {
            let server = TestServer::locked();
            let stranger = server.say(&format!("{text}\nONIONPASS_GRANT 7 1\n")).await;
            (stranger, server.issuers.done(), server.say(&format!("{LOGIN}{text}")).await)
        });
        prop_assert!(granted.is_empty());
        for line in stranger.split_terminator("\r\n").chain(member.split_terminator("\r\n")) {
            prop_assert!(line[..3].parse::<u16>().is_ok() && !line.contains(char::is_control));
        }
    }

    #[test]
    fn any_arguments_get_one_reply_and_a_refusal_adds_nothing(
        keyword in select(&KEYWORDS[..]),
        words in vec(select(ARGUMENTS.split('|').collect::<Vec<_>>()), 0..8),
    ) {
        let command = format!("{keyword} {}", words.concat().replace('#', ADDRESS));
        let (codes, added) = block_on(async {
            let server = TestServer::open();
            let codes = server.codes(&format!("{LOGIN}{command}\n")).await;
            let daemon = &server.daemon;
            (codes, daemon.services.all().len() + daemon.keyring.all().len())
        });
        prop_assert!(codes.len() == 7 && (codes == "250 250" || added == 0), "{}", codes);
    }

    #[test]
    fn data_survives_stuffing(lines in vec("[.a]{0,3}", 0..5)) {
        let wire = Reply::ok().after([Line::Data(String::new(), lines.clone())]).to_string();
        let data = syntax::Command::parse(wire.as_bytes()).data();
        prop_assert_eq!(data.lines().collect::<Vec<_>>(), lines);
    }

    #[test]
    fn commands_are_the_same_however_the_bytes_arrive(
        commands in vec("[a-z .]{0,9}\r?\n|\\+[a-z]\r\n([a-z]{0,3}\r\n|\\.\\.\n){0,3}\\.\r?\n", 0..8),
        step in 1..40usize,
    ) {
        let read = block_on(async {
            let (mut output, mut input) = tokio::io::duplex(step);
            let bytes = commands.concat();
            tokio::spawn(async move { output.write_all(bytes.as_bytes()).await });
            let mut reader = reader::Reader::new();
            let mut read = Vec::new();
            while let Ok(command) = reader.next(&mut input, 64).await {
                read.push(String::from_utf8(command.unwrap().to_vec()).unwrap());
            }
            read
        });
        prop_assert_eq!(read, commands);
    }

    #[test]
    fn any_secret_survives_hex_and_quotes_and_no_part_of_a_string_passes(secret: Vec<u8>) {
        let escaped = secret.iter().flat_map(|&byte| {
            (byte % 2 == 0).then_some(b'\\').into_iter().chain([byte])
        });
        let quoted = [b"\"", &escaped.collect::<Vec<_>>()[..], b"\""].concat();
        for text in [HEXLOWER.encode(&secret).as_bytes(), &quoted] {
            prop_assert_eq!(&*syntax::hex_or_quoted(text).unwrap(), &secret);
        }
        prop_assert!((1..quoted.len()).all(|end| syntax::hex_or_quoted(&quoted[..end]).is_err()));
    }

    #[test]
    fn any_path_is_quoted_as_a_c_string(path in vec(1..=255u8, 0..40)) {
        let quoted = syntax::quoted(&path);
        prop_assert_eq!(tearless_torrc::unquote(quoted.as_bytes()), Ok((path, &b""[..])));
    }

    #[test]
    fn no_text_adds_a_line_or_ends_the_data(text in "[.a\r\n]{0,4}") {
        let lines = [Line::Text(text.clone()), Line::Data(text.clone(), vec![text.clone()])];
        let wire = Reply::new(Code::Ok, text).after(lines).to_string();
        let counts = ["\r", "\n", "\n.\r\n"].map(|part| wire.matches(part).count());
        prop_assert_eq!(counts, [5, 5, 1]);
    }

    #[test]
    fn a_hash_is_read_only_in_full(text in "(16:)?[0-9A-F]{56,60}é?") {
        let read = text.parse::<HashedPassword>().ok().map(|hash| hash.to_string());
        let is_whole = text.len() == 61 && text.starts_with("16:") && text.is_ascii();
        prop_assert_eq!(read, is_whole.then_some(text));
    }

    #[test]
    fn our_controller_sees_success_only_in_a_last_line_with_250(text in "((250|55|2)[- é]?a?\r?\n?){0,4}") {
        if super::super::client::read_reply(text.as_bytes()).is_ok() {
            prop_assert!(text.lines().any(|line| line.starts_with("250 ")));
        }
    }

    #[test]
    fn a_list_of_ports_gives_its_addresses_back(ip: std::net::IpAddr, port: u16) {
        let listeners = [Listen::Unix("/PORT=1".into()), Listen::Tcp((ip, port).into())];
        let list = String::from_utf8(files::list_ports(&listeners)).unwrap();
        prop_assert!(files::tcp_ports(&list).eq([(ip, port).into()]));
    }
}
