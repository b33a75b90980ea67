//! Hostile and unusual answers from a directory cache.

use tempfile::TempDir;
use tor_checkable::ExternallySigned;

use super::*;

const NOW: SystemTime = SystemTime::UNIX_EPOCH;

/// A microdescriptor that has no TAP key.
fn microdescriptor() -> String {
    let key = BASE64_NOPAD.encode(&[9; 32]);
    format!("onion-key\nntor-onion-key {key}\nid ed25519 {key}\n")
}

/// A directory that has accepted a consensus of method 36, which lists that one.
fn directory(home: &TempDir) -> Directory {
    let id = "01".repeat(20);
    let relay = BASE64_NOPAD.encode(&[1; 20]);
    let digest = BASE64_NOPAD.encode(&microdescriptors::digest_of(microdescriptor().as_bytes()));
    let signature = tearless_proto::document::object("SIGNATURE", &[0; 3]);
    let lines = [
        "network-status-version 3 microdesc\nvote-status consensus\nconsensus-method 36",
        "valid-after 1970-01-03 00:00:00\nfresh-until 1970-01-03 01:00:00",
        "valid-until 1970-01-03 03:00:00\nvoting-delay 2 2\nknown-flags Valid",
        &format!("dir-source a {id} a 192.0.2.1 1 1\ncontact a\nvote-digest {id}"),
        &format!("r a {relay} 1970-01-03 00:00:00 192.0.2.1 1 0\nm {digest}\ns Valid\npr Link=5"),
        "directory-footer\nbandwidth-weights Wbd=1",
        &format!("directory-signature sha256 {id} {id}\n{signature}\n"),
    ];
    let (_, _, consensus) = MdConsensus::parse(&lines.join("\n")).unwrap();
    let mut directory = Directory::open(
        &Authorities::public(),
        DirectoryUse::Client,
        home.path(),
        NOW,
        &mut rand::rng(),
    );
    directory.start_view(consensus.dangerously_assume_timely().dangerously_assume_wellsigned());
    directory
}

fn request_for(directory: &Directory, kind: RequestKind) -> Option<Request> {
    directory.requests(NOW).into_iter().find(|request| request.kind == kind)
}

/// Answers the request for the microdescriptor, which must still be wanted.
fn serve(directory: &mut Directory, text: String) -> Result<(), DirectoryError> {
    let request = request_for(directory, RequestKind::Microdescriptors).unwrap();
    directory.receive(&request, text.into(), NOW, &mut rand::rng())
}

#[test]
fn a_microdescriptor_needs_no_tap_key() {
    let home = TempDir::new().unwrap();
    let mut directory = directory(&home);
    assert_eq!(serve(&mut directory, microdescriptor()), Ok(()));
    assert!(request_for(&directory, RequestKind::Microdescriptors).is_none());
}

#[test]
fn no_answer_makes_us_give_up_on_a_microdescriptor() {
    let home = TempDir::new().unwrap();
    let mut directory = directory(&home);
    let genuine = microdescriptor();
    let spoilt = [
        String::new(),
        format!("@last-listed never\n{}", &genuine[1..]),
        format!("{genuine}-----BEGIN"),
        genuine.replace("ed25519 ", "ed25519 !"),
    ];
    for text in spoilt.iter().cycle().take(100) {
        assert_eq!(serve(&mut directory, text.clone()), Err(DirectoryError::Incomplete));
    }
    assert_eq!(serve(&mut directory, genuine), Ok(()));
}

#[test]
fn a_diff_with_too_many_lines_is_refused_before_it_is_applied() {
    let home = TempDir::new().unwrap();
    let mut directory = directory(&home);
    let request = request_for(&directory, RequestKind::Consensus).unwrap();
    let mut receive = |lines| {
        let diff = format!("network-status-diff-version 1\n{}", "1d\n".repeat(lines));
        directory.receive(&request, diff.into(), NOW, &mut rand::rng())
    };
    assert_eq!(receive(10), Err(DirectoryError::BadDiff));
    assert_eq!(receive(MAX_LINES), Err(DirectoryError::TooLarge));
}
