//! Shows how each program asks for a consensus after a stop of two days. No test can wait for that,
//! so the cached consensus is dated back, and signed again with the private network's keys.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use openssl::base64::encode_block;
use openssl::rsa::{Padding, Rsa};
use openssl::sha::{sha1, sha256};
use tearless_proto::cell::LinkCommand;

use crate::harness::Implementation::{Ours, Stock};
use crate::harness::Scene;
use crate::likeness::repeat_until;
use crate::likeness::tap::{self, Tap};
use crate::likeness::trace::traces;
use crate::likeness::watched::FIXED_TIMEOUTS;

const STOP: Duration = Duration::from_secs(2 * 24 * 3600);
const SIGNATURE: &str = "directory-signature ";

#[test]
#[ignore = "it starts each program many times"]
fn after_two_days_both_ask_a_fallback_and_only_tor_still_knows_its_onion_key() {
    let options = [FIXED_TIMEOUTS.to_owned()];
    let file = "cached-microdesc-consensus";
    for program in [Stock, Ours] {
        repeat_until(&format!("whom {program:?} asks first"), || {
            let scene = tap::scene();
            let tap = Tap::start(&scene, "client");
            scene.daemon(program, "client", &options).stop().unwrap();
            let guards: Vec<_> = traces(&tap).into_iter().map(|trace| trace.guard).collect();
            // The authorities are this network's fallbacks, so none of them may be a guard.
            let is_fallback = |relay: &String| relay.starts_with("auth");
            if guards.iter().any(is_fallback) {
                return false;
            }
            date_back(&scene, &find(&scene.path("client"), file).unwrap());
            let before = tap.links().len();
            let _restarted = scene.daemon(program, "client", &options);
            let links = tap.links().split_off(before);
            let first = &links[0].relay;
            let mut cells = links[0].cells.iter();
            let creation = cells.find(|cell| cell.outbound && cell.circuit != 0).unwrap().command;
            println!("{program:?} first dials {first}, and sends it {creation:?}");
            assert!(is_fallback(first));
            // This also shows that tor has accepted the consensus that was dated back.
            let expected =
                if program == Stock { LinkCommand::CREATE2 } else { LinkCommand::CREATE_FAST };
            assert_eq!(creation, expected);
            true
        });
    }
}

/// The file called `name`, in or below `directory`.
fn find(directory: &Path, name: &str) -> Option<PathBuf> {
    let mut paths = directory.read_dir().ok()?.map(|entry| entry.unwrap().path());
    paths.find_map(|path| if path.ends_with(name) { Some(path) } else { find(&path, name) })
}

fn date_back(scene: &Scene, path: &Path) {
    let text = fs::read_to_string(path).unwrap();
    let start = text.find("network-status-version").unwrap();
    let (body, signatures) = text[start..].split_once(SIGNATURE).unwrap();
    let mut body: String = body.lines().map(|line| earlier(line) + "\n").collect();
    let digest = sha256(format!("{body}{SIGNATURE}").as_bytes());
    for signature in signatures.split(SIGNATURE) {
        let signer = signature.lines().next().unwrap();
        body += &format!("{SIGNATURE}{signer}\n-----BEGIN SIGNATURE-----\n");
        for line in sign(scene, signer, &digest).chunks(48) {
            body += &(encode_block(line) + "\n");
        }
        body += "-----END SIGNATURE-----\n";
    }
    fs::write(path, format!("{}{body}", &text[..start])).unwrap();
}

/// `line`, dated back if it gives part of the consensus's lifetime.
fn earlier(line: &str) -> String {
    let Some((keyword @ ("valid-after" | "fresh-until" | "valid-until"), time)) =
        line.split_once(' ')
    else {
        return line.to_owned();
    };
    let time: SystemTime = humantime::parse_rfc3339_weak(time).unwrap();
    let time = humantime::format_rfc3339_seconds(time - STOP).to_string();
    format!("{keyword} {}", time.replace('T', " ").trim_end_matches('Z'))
}

/// Signs `digest` with the authority's key whose own digest ends the line `signer`.
fn sign(scene: &Scene, signer: &str, digest: &[u8]) -> Vec<u8> {
    let homes = scene.network.directory().join("nodes").read_dir().unwrap();
    let files = homes.filter_map(|home| find(&home.unwrap().path(), "authority_signing_key"));
    let mut keys = files.map(|file| Rsa::private_key_from_pem(&fs::read(file).unwrap()).unwrap());
    let key = keys.find(|key| {
        let key_digest = sha1(&key.public_key_to_der_pkcs1().unwrap());
        signer.ends_with(&key_digest.map(|byte| format!("{byte:02X}")).concat())
    });
    let key = key.unwrap();
    let mut signature = vec![0; key.size() as usize];
    key.private_encrypt(digest, &mut signature, Padding::PKCS1).unwrap();
    signature
}
