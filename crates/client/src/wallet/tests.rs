//! The wallet does nothing when it is dropped, so each reopening here is as after `kill -9`.

use std::collections::HashSet;
use std::os::unix::fs::PermissionsExt;
use std::time::{Duration, UNIX_EPOCH};
use std::{fs, iter, thread};

use tearless_pass::{Batch, KeyRing, Policy};
use tempfile::{TempDir, tempdir};

use super::*;

fn day(days: u64) -> SystemTime {
    UNIX_EPOCH + Duration::from_secs(1_800_000_000 + 86_400 * days)
}

struct Site {
    address: HsId,
    ring: KeyRing,
}

impl Site {
    fn new(name: u8) -> Self {
        let mut ring = KeyRing::new(ServiceId([name; 32]), Policy::default());
        ring.maintain(day(0), &mut rand::rng());
        Self { address: [name; 32].into(), ring }
    }

    fn earn(&self, wallet: &Wallet, count: usize) -> bool {
        let (keys, rng) = (self.ring.published(day(0)), &mut rand::rng());
        let batch = Batch::new(service_id(self.address), &keys, count, day(0), rng).unwrap();
        let evaluations = self.ring.issue(&batch.request(), day(0), rng).unwrap();
        wallet.deposit(batch.finish(&evaluations).unwrap(), day(0))
    }

    /// Returns a pass that the site has found genuine.
    fn spend(&self, wallet: &Wallet) -> Option<Vec<u8>> {
        let pass = wallet.take(self.address, &self.ring.published(day(0)), day(0))?.present(&[]);
        assert!(self.ring.screen(&pass, day(0)).unwrap().verify(&[]).is_ok());
        Some(pass.into())
    }
}

fn open(home: &TempDir) -> Wallet {
    Wallet::open(Some(home.path()), day(0))
}

/// A wallet with passes for one site, and its file.
fn with_passes(count: usize) -> (TempDir, Wallet, Site, PathBuf) {
    let (home, site) = (tempdir().unwrap(), Site::new(1));
    let (wallet, path) = (open(&home), home.path().join(file::NAME));
    assert!(site.earn(&wallet, count));
    (home, wallet, site, path)
}

fn counts(home: &TempDir) -> Vec<usize> {
    list(home.path(), day(0)).unwrap().iter().map(|entry| entry.count).collect()
}

fn file_count(home: &TempDir) -> usize {
    fs::read_dir(home.path()).unwrap().count()
}

#[test]
fn passes_and_spends_survive_a_crash_in_a_private_file() {
    let (home, wallet, site, path) = with_passes(2);
    assert_eq!(fs::metadata(&path).unwrap().permissions().mode() & 0o777, 0o600);
    let first = site.spend(&wallet).unwrap();
    let Entry { address, count, expires } = list(home.path(), day(0)).unwrap().remove(0);
    assert!(address == site.address && (count, expires) == (1, day(14)));
    fs::write(path.with_added_extension("tmp"), "half a wallet").unwrap();
    assert_ne!(site.spend(&open(&home)).unwrap(), first);
    assert_eq!(site.spend(&open(&home)), None);
}

#[test]
fn a_spend_that_cannot_be_stored_yields_no_pass_and_loses_none() {
    let (_home, wallet, site, path) = with_passes(1);
    let obstacle = path.with_added_extension("tmp");
    fs::create_dir(&obstacle).unwrap();
    assert_eq!(site.spend(&wallet), None);
    assert!(!site.earn(&wallet, 1));
    let wanted = |now| wallet.wanted(site.address, &site.ring.published(now), now);
    assert_eq!((wanted(day(0)), wanted(day(1))), (Ok(0), Ok(30)));
    fs::remove_dir(&obstacle).unwrap();
    assert_eq!(iter::from_fn(|| site.spend(&wallet)).count(), 1);
}

#[test]
fn two_users_of_one_file_never_get_the_same_pass() {
    let (home, _, site, _) = with_passes(20);
    let drain = || iter::from_fn(|| site.spend(&open(&home))).collect::<Vec<_>>();
    let taken = thread::scope(|s| [(); 2].map(|()| s.spawn(drain)).map(|t| t.join().unwrap()));
    assert_eq!((taken.concat().len(), HashSet::<_>::from_iter(taken.concat()).len()), (20, 20));
}

#[test]
fn any_truncation_flipped_bit_or_excess_sets_the_file_aside() {
    let (home, _, site, path) = with_passes(1);
    let bytes = fs::read(&path).unwrap();
    let truncated = (0..bytes.len()).map(|len| bytes[..len].to_vec());
    let flipped = (0..8 * bytes.len()).map(|bit| {
        let mut bytes = bytes.clone();
        bytes[bit / 8] ^= 1 << (bit % 8);
        bytes
    });
    let oversized = [bytes.clone(), vec![0; Passes::MAX_ENCODED_LEN]].concat();
    let aside = path.with_added_extension("damaged");
    for damaged in truncated.chain(flipped).chain([oversized]) {
        fs::write(&path, &damaged).unwrap();
        assert!(matches!(list(home.path(), day(0)), Err(WalletError::Damaged(_))));
        assert_eq!(site.spend(&open(&home)), None);
        assert!(fs::read(&aside).unwrap() == damaged);
        fs::remove_file(&aside).unwrap();
    }
    assert!(site.earn(&open(&home), 3));
    assert_eq!(counts(&home), [3]);
}

#[test]
fn a_later_format_is_left_alone_while_passes_stay_in_memory() {
    let (home, _, site, path) = with_passes(1);
    fs::write(&path, "tearless-wallet 2\n").unwrap();
    for wallet in [open(&home), Wallet::open(None, day(0))] {
        assert!(site.earn(&wallet, 1) && site.spend(&wallet).is_some());
    }
    assert!(matches!(forget(home.path(), Some(site.address)), Err(WalletError::Later(_, 2))));
    assert_eq!(fs::read(&path).unwrap(), b"tearless-wallet 2\n");
    forget(home.path(), None).unwrap();
    assert_eq!(file_count(&home), 0);
}

#[test]
fn what_is_forgotten_while_the_daemon_runs_stays_forgotten() {
    let ((home, wallet, site, path), other) = (with_passes(20), Site::new(2));
    other.earn(&wallet, 3);
    for copy in ["damaged", "tmp"] {
        fs::copy(&path, path.with_added_extension(copy)).unwrap();
    }
    let wanted = || wallet.wanted(site.address, &site.ring.published(day(0)), day(0));
    assert_eq!(wanted(), Ok(0));
    assert_eq!(forget(home.path(), Some(site.address)).unwrap(), 20);
    assert_eq!((site.spend(&wallet), wanted(), file_count(&home)), (None, Ok(30), 1));
    assert!(other.spend(&wallet).is_some());
    assert!(!fs::read(&path).unwrap().windows(32).any(|window| window == [1; 32]));

    assert_eq!(forget(home.path(), None).unwrap(), 2);
    assert_eq!((other.spend(&wallet), file_count(&home)), (None, 0));
}

#[test]
fn listing_changes_nothing_and_an_expired_wallet_leaves_no_file() {
    let (home, wallet, _, path) = with_passes(1);
    assert!(list(home.path(), day(14)).unwrap().is_empty() && path.exists());
    wallet.prune(day(14));
    assert_eq!(file_count(&home), 0);
    let nowhere = home.path().join("never-started");
    assert!(list(&nowhere, day(0)).unwrap().is_empty() && forget(&nowhere, None).unwrap() == 0);
}
