//! The fuzzing target for what this crate reads from disk and from directory servers
//! (`docs/development/fuzzing.md`).

use std::fs;
use std::sync::LazyLock;

use rand::SeedableRng;
use rand::rngs::StdRng;
use tearless_fuzz::{Harness, Input, chunk, scratch};
use tearless_host::Clock;
use tearless_proto::certified::MlDsaSecret;
use tor_netdir::testnet;

use super::*;
use crate::{Guards, key_file};

#[test]
fn directory_withstands_the_kept_inputs() {
    tearless_fuzz::run("directory", &[KEY_FILE, GUARD_FILE, MICRODESCRIPTORS, DOWNLOADS]);
}

const KEY_FILE: Harness = Harness {
    check: |Input(file)| {
        if let Some(key) = key_file::parse_ed25519(file) {
            assert_eq!((file.len(), key_file::public_ed25519(&key).len()), (96, 64));
        }
    },
    seeds: || vec![key_file::generate_ed25519(&mut StdRng::seed_from_u64(0)).to_vec()],
};

const GUARD_FILE: Harness = Harness {
    check: |Input(file)| drop(use_guards(Some(file))),
    seeds: || {
        let whole = use_guards(None).unwrap();
        // With one guard of the twenty, a mutation is likelier to matter.
        let mut short: serde_json::Value = serde_json::from_slice(&whole).unwrap();
        short["state"]["default"]["guards"].as_array_mut().unwrap().truncate(1);
        let mut nameless = short.clone();
        nameless["state"]["default"]["guards"][0]["id"] = serde_json::json!({});
        vec![whole, short.to_string().into(), nameless.to_string().into()]
    },
};

/// Starts from `file`, tries two guards, and returns the file that this leaves.
fn use_guards(file: Option<&[u8]>) -> Option<Vec<u8>> {
    static VIEW: LazyLock<Arc<View>> = LazyLock::new(|| {
        let netdir = testnet::construct_netdir().unwrap_if_sufficient().unwrap();
        View::new(netdir, Params::default(), Default::default(), None, true).into()
    });
    let home = scratch();
    let path = home.path().join("tearless-guards.json");
    file.inspect(|file| fs::write(&path, file).unwrap());
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
    runtime.block_on(async {
        let guards = Guards::open(home.path(), Clock::default()).ok()?;
        guards.update(VIEW.clone());
        for works in [false, true] {
            tokio::task::yield_now().await;
            match guards.pick_for_directory(Some(&VIEW)) {
                Some((_, attempt)) if works => {
                    futures::FutureExt::now_or_never(attempt.succeeded());
                }
                Some((_, attempt)) => attempt.failed(tokio::time::Instant::now()),
                None => {}
            }
        }
        tokio::task::yield_now().await;
        guards.save().unwrap();
        fs::read(&path).ok()
    })
}

const MICRODESCRIPTORS: Harness = Harness {
    check: |input| {
        let text = input.text();
        let documents: Vec<_> = microdescriptors::split(&text).map(|entry| entry.1).collect();
        assert_eq!(documents.concat(), text);
        assert!(documents.iter().skip(1).all(|document| document.starts_with("onion-key")));

        // The store, which reads line by line, must find the same documents.
        let home = scratch();
        let path = home.path().join("tearless-microdescs");
        fs::write(&path, format!("tearless-cache 1\n{text}")).unwrap();
        let store = MicrodescriptorFile::open(path);
        let digests = microdescriptors::split(&text).map(|entry| entry.0);
        let whole = documents.iter().filter(|it| it.starts_with("onion-key") && it.ends_with('\n'));
        assert!(store.texts(digests).map(|entry| entry.1).eq(whole.copied()));
    },
    seeds: || tearless_fuzz::texts(["onion-key\nntor-onion-key x\nonion-key\nid ed25519 y\n"]),
};

/// The cache's files, and then a server's answers. Nobody has signed them, so none may count.
const DOWNLOADS: Harness = Harness {
    check: |mut input| {
        static PIN: LazyLock<MlDsaSecret> = LazyLock::new(|| MlDsaSecret::from_seed(&[1; 32]));
        let signers = vec![[1; 20]];
        let pin = Some(PIN.id());
        let authorities =
            Authorities { signers, pin, servers: vec![], fallbacks: vec![], testing: true };
        let home = scratch();
        let kept_for = input.pick(&[DirectoryUse::Client, DirectoryUse::Cache]);
        for name in [
            "tearless-consensus",
            "cached-microdesc-consensus",
            "tearless-certs",
            "tearless-key-list",
        ] {
            fs::write(home.path().join(name), input.chunk()).unwrap();
        }
        let now = SystemTime::UNIX_EPOCH;
        let rng = &mut StdRng::seed_from_u64(0);
        let mut directory = Directory::open(&authorities, kept_for, home.path(), now, rng);
        for (answer, turn) in input.chunks().zip(0..4) {
            let requests = directory.requests(now);
            let request = &requests[turn % requests.len()];
            let _refusal = directory.receive(request, answer.into(), now, rng);
        }
        assert!(directory.consensus.is_none() && directory.take_view().is_none());
    },
    seeds: || {
        let id = "01".repeat(20);
        let key = "02".repeat(20);
        let relay = "A".repeat(27);
        let digest = "A".repeat(43);
        let consensus = format!(
            "network-status-version 3 microdesc\nvote-status consensus\nconsensus-method 33\n\
             valid-after 1970-01-01 00:00:00\nfresh-until 1970-01-01 01:00:00\n\
             valid-until 1970-01-01 03:00:00\nvoting-delay 2 2\nknown-flags Valid\n\
             dir-source a {id} a 192.0.2.1 1 1\ncontact a\nvote-digest {id}\n\
             r a {relay} 1970-01-01 00:00:00 192.0.2.1 1 0\nm {digest}\ns Valid\npr Link=5\n\
             directory-footer\n\
             bandwidth-weights Wbd=1\ndirectory-signature sha256 {id} {key}\n{}\n",
            tearless_proto::document::object("SIGNATURE", &[0; 3])
        );
        MdConsensus::parse(&consensus).unwrap();
        let cached = chunk(format!("tearless-cache 1\n{consensus}"));
        let answers = ["dir-key-certificate-version 3\n", "network-status-diff-version 1\n"];
        let answers = [answers.map(chunk).concat(), chunk(&consensus), chunk(&consensus)].concat();
        let seed = |kept_for, cached: &[u8]| [&[kept_for], cached, &[0; 4], &answers].concat();
        vec![seed(0, &cached), seed(0, &[0, 0]), seed(1, &[0, 0])]
    },
};
