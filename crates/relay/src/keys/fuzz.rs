//! The fuzzing harness for a relay's key files.

use std::fs;
use std::path::Path;
use std::sync::LazyLock;

use tearless_fuzz::{Harness, scratch};

use super::*;

/// The key files. The first five belong to the identity, and the others to the onion keys.
const NAMES: [&str; 9] = [
    "secret_id_key",
    "secret_onion_key",
    "ed25519_master_id_secret_key",
    "mldsa65_id_secret_key",
    "ed25519_master_id_public_key",
    "secret_onion_key_ntor",
    "secret_onion_key_mlkem768",
    "secret_onion_key_ntor.old",
    "secret_onion_key_mlkem768.old",
];

static SOUND: LazyLock<[Vec<u8>; 9]> = LazyLock::new(|| {
    let home = scratch();
    assert!(opens(home.path(), true) && opens(home.path(), false));
    NAMES.map(|name| fs::read(home.path().join(name.trim_end_matches(".old"))).unwrap())
});

fn opens(home: &Path, identity: bool) -> bool {
    match identity {
        true => Identity::open(home, home, "name", tearless_dir::key_file::write).is_ok(),
        false => OnionKeys::open(home, SystemTime::UNIX_EPOCH).is_ok(),
    }
}

/// One file among sound ones. A file that is refused must be left as it is.
pub(crate) const KEY_FILE: Harness = Harness {
    check: |mut input| {
        let index = usize::from(input.u8()) % NAMES.len();
        let home = scratch();
        for other in if index < 5 { 0..4 } else { 5..7 } {
            fs::write(home.path().join(NAMES[other]), &SOUND[other]).unwrap();
        }
        let path = home.path().join(NAMES[index]);
        fs::write(&path, input.0).unwrap();
        assert!(opens(home.path(), index < 5) || fs::read(path).unwrap() == input.0);
    },
    seeds: || (0..).zip(&*SOUND).map(|(index, file)| [&[index], &file[..]].concat()).collect(),
};
