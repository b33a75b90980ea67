//! The fuzzing harness, the property tests and the examples for a store's URL.

use percent_encoding::{NON_ALPHANUMERIC, percent_encode};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tearless_fuzz::{Harness, texts};

use super::*;

const ONION: &str = "2gzyxa5ihm7nsggfxnu52rck2vv4rvmdlkiu3zzui5du4xyclen53wid.onion";

const URL: Harness = Harness {
    check: |input| check(&String::from_utf8_lossy(input.0)),
    seeds: || {
        texts([
            "redis://user:pass%40word@10.0.0.1:7000/3".into(),
            "rediss://:secret@store.example?ca=/ca.pem&cert=/a&key=/b".into(),
            "valkey://[fd00::1]".into(),
            "unix://secret@/run/socket?db=1".into(),
            format!("{ONION}:1"),
        ])
    },
};

#[test]
fn cluster_withstands_the_kept_inputs() {
    tearless_fuzz::run("cluster", &[URL]);
}

/// What is shown of a URL is one line, and says all but the password.
fn check(text: &str) {
    let Ok(url) = text.parse::<StoreUrl>() else { return };
    assert!(url.tls.is_some() || !url.has_public_address());
    assert!(!matches!(&url.place, Place::Name(name, _) if name.ends_with(".onion")));
    let shown = url.to_string();
    assert!(shown.bytes().all(|byte| byte.is_ascii_graphic()));
    let Some(login) = &url.login else { return assert_eq!(shown, text) };
    assert!(shown.parse::<StoreUrl>().is_err() || shown.len() > MAX_BYTES);
    let (before, after) = shown.rsplit_once(":***@").unwrap();
    if let Ok(other) = format!("{before}:x@{after}").parse::<StoreUrl>() {
        assert!(other.place == url.place && other.tls == url.tls);
        assert!(other.to_string() == shown && other.login.unwrap().user == login.user);
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn any_text_is_refused_or_shown_without_its_password(
        text in r"(redis://|rediss://|unix:|unix://)?([a-c1:@/?&=%.\[\]]|db=|ca=/|10\.0\.0\.1|é){0,12}",
    ) {
        check(&text);
    }

    #[test]
    fn any_password_can_be_written_and_none_is_shown(password in vec(any::<u8>(), 0..40), port in 1u16..) {
        let written = percent_encode(&password, NON_ALPHANUMERIC);
        let url: StoreUrl = format!("redis://me:{written}@10.0.0.1:{port}/2").parse().unwrap();
        prop_assert_eq!(url.to_string(), format!("redis://me:***@10.0.0.1:{port}/2"));
        prop_assert_eq!(&*url.login.unwrap().password, &password);
    }

    #[test]
    fn no_character_of_a_password_moves_the_host(password in "[!-~]{4,20}") {
        let url: StoreUrl = format!("redis://:{password}@localhost").parse().unwrap();
        prop_assert_eq!(url.to_string(), "redis://:***@localhost");
        prop_assert!(url.place == Place::Name("localhost".into(), 6379));
    }
}

#[test]
fn each_form_is_read() {
    let read = |text: &str| text.parse::<StoreUrl>().unwrap();
    assert!(read("redis://[::1]:7/3").place == Place::Address(Ipv6Addr::LOCALHOST.into(), 7));
    assert_eq!(read("redis://[::1]/3").database, 3);
    assert!(read("unix:/a@b").place == Place::Socket("/a@b".into()));
    assert!(read("unix://me:pw@/a%20b?db=4").place == Place::Socket("/a b".into()));
    assert!(read(ONION).is_onion() && read(&format!("redis://pw@{ONION}.:1/2")).is_onion());
    assert!(read("rediss://192.0.2.1").has_public_address());
    let files = ["/a", "/b", "/c"].map(Path::new);
    assert_eq!(read("rediss://store?key=/c&cert=/b&ca=/a").files(), files);
    assert!(read("redis://one@store") != read("redis://two@store"));
    assert!(!format!("{:?}", read("redis://secret@store")).contains("secret"));
}

#[test]
fn each_mistake_is_named() {
    for (text, cause) in [
        ("redis://192.0.2.1", "link the machines"),
        ("redis://[::ffff:192.0.2.1]", "link the machines"),
        ("redis://[2001:db8::1]", "link the machines"),
        ("http://store", "write redis://"),
        ("redis://", "the host"),
        ("redis://10.0.1", "the host"),
        ("redis://::1", "the host"),
        ("redis://store:0", "the port"),
        ("redis://:secret", "%23"),
        ("redis://store/x", "the database"),
        ("redis://store?ca=/a", "with rediss://"),
        ("redis://store?password=secret", "before the host"),
        ("rediss://store?cert=/a", "go together"),
        ("rediss://store?ca=a", "absolute"),
        ("unix://run/socket", "absolute"),
        ("redis://:***@store", "only stands for"),
        ("redis://a b", "%XX"),
        (&format!("redis://{}", &ONION[1..]), "onion address"),
        (&format!("redis://{}", &ONION[..60]), "onion address"),
        (&format!("unix:/{}", "a".repeat(107)), "107 bytes"),
        (&"a".repeat(2049), "longer than"),
    ] {
        let error = text.parse::<StoreUrl>().unwrap_err().to_string();
        assert!(error.contains(cause), "{text}: {error}");
    }
}
