//! The fuzzing target for Onion Pass and for a service's files (`docs/development/fuzzing.md`).

use std::fs;
use std::sync::LazyLock;
use std::time::{Duration, SystemTime};

use digest::Digest;
use rand::SeedableRng;
use rand::rngs::StdRng;
use tearless_fuzz::{Harness, Input, chunk, scratch};
use tearless_pass::{
    Batch, Earned, KeyRing, MAX_BODY_LEN, Policy, PublishedKeys, Reassembly, Reply, ServiceId,
    Wallet,
};

use crate::keys::{Delegation, Identity};
use crate::passes::store::PassStore;
use crate::replay::point_file;

#[test]
fn service_withstands_the_kept_inputs() {
    tearless_fuzz::run(
        "service",
        &[
            TOKENS,
            PUBLISHED_KEYS,
            PASS,
            WALLET,
            KEY_RING,
            SPENT_LOG,
            KEY_FILES,
            DELEGATION,
            point_file::fuzz::POINT,
            point_file::fuzz::JOURNAL,
            crate::cluster::fuzz::RECORD,
        ],
    );
}

const SERVICE: ServiceId = ServiceId([1; 32]);

static RING: LazyLock<KeyRing> = LazyLock::new(|| {
    let mut ring = KeyRing::new(SERVICE, Policy::default());
    let rng = &mut rng();
    (0..2).for_each(|_| ring.rotate(today(), rng));
    ring
});

fn rng() -> StdRng {
    StdRng::seed_from_u64(0)
}

fn today() -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_secs(1_800_000_000)
}

fn batch(count: usize) -> Batch {
    Batch::new(SERVICE, &RING.published(today()), count, today(), &mut rng()).unwrap()
}

fn earn() -> Earned {
    let batch = batch(2);
    let evaluations = RING.issue(&batch.request(), today(), &mut rng()).unwrap();
    batch.finish(&evaluations).unwrap()
}

/// The bytes, given the hash of a stored format if the first one says so.
fn stored(mut input: Input<'_>) -> Vec<u8> {
    let [is_sealed] = input.flags();
    let hash = tor_llcrypto::d::Sha256::digest(input.0);
    [input.0, if is_sealed { &hash[..] } else { &[] }].concat()
}

fn stored_seeds(file: &[u8]) -> Vec<Vec<u8>> {
    vec![[&[0], file].concat(), [&[1], &file[..file.len() - 32]].concat()]
}

/// The bodies of TOKEN1 and TOKEN2 messages, or one whole that is then soundly cut up.
const TOKENS: Harness = Harness {
    check: |mut input| {
        let [is_whole] = input.flags();
        let total = (input.0.len() as u16).to_be_bytes();
        let bodies: Vec<_> = match is_whole {
            true => (input.0.chunks(MAX_BODY_LEN - 4).zip((0u16..).step_by(MAX_BODY_LEN - 4)))
                .map(|(piece, offset)| [&total[..], &offset.to_be_bytes(), piece].concat())
                .collect(),
            false => input.chunks().map(Vec::from).collect(),
        };
        let request = |bodies: &[Vec<u8>]| reassemble(bodies, Reassembly::request);
        if let Some(read) = request(&bodies) {
            assert_eq!(request(&read.encode()).as_ref(), Some(&read));
            // The ring counts what it issues, so it is a fresh one.
            let ring = KeyRing::decode(SERVICE, Policy::default(), &RING.encode(), |_| true);
            let _may_be_refused = ring.unwrap().issue(&read, today(), &mut rng());
        }
        let reply = |bodies: &[Vec<u8>]| reassemble(bodies, Reassembly::reply);
        if let Some(read) = reply(&bodies) {
            assert_eq!(reply(&read.encode()).as_ref(), Some(&read));
            if let Reply::Issued(evaluations) = read {
                assert!(batch(2).finish(&evaluations).map_or(2, |it| it.passes.len()) == 2);
            }
        }
    },
    seeds: || {
        let request = batch(2).request().with_answer([1; 32]);
        let replies = [
            Reply::Issued(RING.issue(&request, today(), &mut rng()).unwrap()),
            Reply::Price { effort: 1, quote: [1; 32] },
            Reply::Approval { granted: 1 },
        ];
        let both = |bodies: Vec<Vec<u8>>| {
            let pieces = bodies.iter().flat_map(|body| body[4..].to_vec());
            let bodies = bodies.iter().flat_map(chunk);
            [[0].into_iter().chain(bodies).collect(), [1].into_iter().chain(pieces).collect()]
        };
        let requests = [request.encode(), batch(16).request().encode()];
        requests.into_iter().chain(replies.map(|reply| reply.encode())).flat_map(both).collect()
    },
};

fn reassemble<T, E>(
    bodies: &[Vec<u8>],
    push: fn(&mut Reassembly, &[u8]) -> Result<Option<T>, E>,
) -> Option<T> {
    let mut reassembly = Reassembly::default();
    for (index, body) in bodies.iter().enumerate() {
        assert!(index < 7, "a message drags on");
        if let Some(outcome) = push(&mut reassembly, body).transpose() {
            assert_eq!(reassembly.check_finished(), Ok(()));
            return outcome.ok();
        }
    }
    None
}

const PUBLISHED_KEYS: Harness = Harness {
    check: |input| {
        let Ok(keys) = PublishedKeys::parse(input.text().lines()) else { return };
        assert_eq!(PublishedKeys::parse(keys.encode()).as_ref(), Ok(&keys));
        assert!(keys.encode().len() <= 2);
        assert!(keys.current(today()).ok().is_none_or(|key| key.expires() > today()));
    },
    seeds: || tearless_fuzz::texts([RING.published(today()).encode().join("\n")]),
};

const PASS: Harness = Harness {
    check: |Input(extension)| {
        static HONEST: LazyLock<Vec<Vec<u8>>> = LazyLock::new(PASS.seeds);
        let verdict = RING.screen(extension, today()).and_then(|claim| claim.verify(&[b"request"]));
        assert_eq!(verdict.is_ok(), HONEST.iter().any(|honest| honest == extension));
    },
    seeds: || earn().passes.into_iter().map(|pass| pass.present(&[b"request"]).into()).collect(),
};

const WALLET: Harness = Harness {
    check: |input| {
        let file = stored(input);
        let Ok(mut wallet) = Wallet::decode(&file) else { return };
        assert!(*wallet.encode() == file || file.starts_with(b"tearless-wallet 1\n"));
        let keys = RING.published(today());
        let _count = wallet.wanted(SERVICE, &keys, today());
        let _pass = wallet.take(SERVICE, &keys, today());
        wallet.prune(today());
        assert!(wallet.list(today()).iter().all(|balance| balance.count <= Wallet::MAX_PASSES));
        assert!(Wallet::decode(&wallet.encode()).is_ok());
    },
    seeds: || {
        let mut wallet = Wallet::default();
        wallet.deposit(earn(), today());
        stored_seeds(&wallet.encode())
    },
};

const KEY_RING: Harness = Harness {
    check: |input| {
        let file = stored(input);
        let policy = Policy::default();
        let Ok(mut ring) = KeyRing::decode(SERVICE, policy, &file, |_| true) else { return };
        assert_eq!(*ring.encode(), file);
        ring.maintain(today(), &mut rng());
        // Whatever was stored, visitors can earn passes now.
        let keys = PublishedKeys::parse(ring.published(today()).encode()).unwrap();
        assert!(keys.current(today()).is_ok());
    },
    seeds: || stored_seeds(&RING.encode()),
};

/// The current key's log, or the counts and the records of one whose checksums are right.
const SPENT_LOG: Harness = Harness {
    check: |mut input| {
        let [is_sealed] = input.flags();
        let key = RING.keys().next().unwrap().id();
        let mut log = Vec::new();
        if is_sealed {
            let issued = input.array::<8>();
            let count = input.array();
            let len = u64::from_be_bytes(count).saturating_mul(8).min(input.0.len() as u64);
            let checksum = crc32fast::hash(&input.0[..len as usize]).to_be_bytes();
            log = [&b"tearless-pass-spent 1\n"[..], &key.0, &issued, &count, &checksum].concat();
            log.extend(crc32fast::hash(&log).to_be_bytes());
        }
        log.extend(input.0);
        let home = scratch();
        let directory = home.path().join("onion_pass");
        fs::create_dir(&directory).unwrap();
        fs::write(directory.join("keys"), RING.encode()).unwrap();
        fs::write(directory.join(format!("spent-{:016x}", u64::from_be_bytes(key.0))), log)
            .unwrap();
        let store = PassStore::open(home.path(), SERVICE, Policy::default(), today()).unwrap();
        assert!(store.published().borrow().current(today()).is_ok());
    },
    seeds: || {
        let sealed = [&[1][..], &9u64.to_be_bytes(), &2u64.to_be_bytes(), &[7; 20]].concat();
        vec![sealed, [&b"\0tearless-pass-spent 1\n"[..], &[0; 32]].concat()]
    },
};

/// A delegation's file without its checksum, which would stop nearly every input.
const DELEGATION: Harness = Harness {
    check: |input| {
        let file = [input.0, &crc32fast::hash(input.0).to_be_bytes()].concat();
        if let Some(delegation) = Delegation::parse(&file) {
            assert_eq!(*delegation.to_file(), file);
            assert!(delegation.term(today(), None).to_string().contains("delegation"));
        }
    },
    seeds: || {
        let file = Delegation::new(&[64; 64], 1440, today(), today()).unwrap().to_file();
        vec![file[..file.len() - 4].to_vec()]
    },
};

const KEY_NAMES: [&str; 3] = ["hs_ed25519_secret_key", "hs_ed25519_public_key", "hostname"];

/// Each of three files, which is left out if it is empty. No old identity is ever replaced.
const KEY_FILES: Harness = Harness {
    check: |mut input| {
        let home = scratch();
        let files = KEY_NAMES.map(|name| (name, input.chunk()));
        let present = files.iter().filter(|file| !file.1.is_empty());
        present.clone().for_each(|(name, file)| fs::write(home.path().join(name), file).unwrap());
        let is_loaded = Identity::load_or_create(home.path(), false).is_ok();
        assert!(!is_loaded || !files[0].1.is_empty() || files[1].1.is_empty());
        for (name, file) in present.filter(|file| !is_loaded || file.0 == KEY_NAMES[0]) {
            assert_eq!(fs::read(home.path().join(name)).unwrap(), *file);
        }
    },
    seeds: || {
        let home = scratch();
        Identity::load_or_create(home.path(), false).unwrap();
        let files = KEY_NAMES.map(|name| chunk(fs::read(home.path().join(name)).unwrap()));
        vec![files.concat(), [&files[0][..], &[0, 0], &files[2]].concat()]
    },
};
