//! The wallet does nothing when it is dropped, so each reopening here is as after `kill -9`.

use std::collections::HashSet;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::time::{Duration, UNIX_EPOCH};
use std::{fs, iter, thread};

use aws_lc_rs::digest::{SHA256, digest};
use tearless_pass::{Batch, Earned, KeyRing, Policy, PublishedKeys};
use tempfile::{TempDir, tempdir};

use super::*;

pub(crate) fn day(days: u64) -> SystemTime {
    UNIX_EPOCH + Duration::from_secs(1_800_000_000 + 86_400 * days)
}

pub(crate) struct Site {
    pub(crate) address: HsId,
    ring: KeyRing,
}

impl Site {
    pub(crate) fn new(name: u8) -> Self {
        let mut ring = KeyRing::new(ServiceId([name; 32]), Policy::default());
        ring.maintain(day(0), &mut rand::rng());
        Self { address: [name; 32].into(), ring }
    }

    pub(crate) fn keys(&self) -> PublishedKeys {
        self.ring.published(day(0))
    }

    pub(crate) fn issue(&self, count: usize) -> Earned {
        let rng = &mut rand::rng();
        let batch = Batch::new(service_id(self.address), &self.keys(), count, day(0), rng).unwrap();
        let evaluations = self.ring.issue(&batch.request(), day(0), rng).unwrap();
        batch.finish(&evaluations).unwrap()
    }

    fn earn(&self, wallet: &Wallet, count: usize) -> bool {
        let earned = self.issue(count);
        wallet.change(self.address, day(0), |passes| passes.deposit(earned, day(0))).is_some()
    }

    /// Returns a pass that the site has found genuine.
    fn spend(&self, wallet: &Wallet) -> Option<Vec<u8>> {
        let take =
            |passes: &mut Passes| passes.take(service_id(self.address), &self.keys(), day(0));
        let pass = wallet.change(self.address, day(0), take)??.present(&[]);
        assert!(self.ring.screen(&pass, day(0)).unwrap().verify(&[]).is_ok());
        Some(pass.into())
    }
}

fn open(home: &TempDir) -> Wallet {
    Wallet::open(home.path(), Storage::Disk, day(0))
}

fn open_by_default(home: &TempDir) -> Wallet {
    Wallet::open(home.path(), Storage::Kept(Vec::new()), day(0))
}

/// A wallet with passes for one site, and its file.
fn with_passes(count: usize) -> (TempDir, Wallet, Site, PathBuf) {
    let home = tempdir().unwrap();
    let site = Site::new(1);
    let wallet = open(&home);
    let path = home.path().join(file::NAME);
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
    let Entry { address, count, expires, .. } = list(home.path(), day(0)).unwrap().remove(0);
    assert!(address == site.address && (count, expires) == (1, Some(day(14))));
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
    assert!(wallet.failed_lately(day(0)) && !wallet.failed_lately(day(1)));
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
    fs::write(&path, "tearless-wallet 3\n").unwrap();
    assert!(!open(&home).kept_sites().contains(site.address));
    assert!(matches!(keep(home.path(), site.address), Err(WalletError::Later(_, 3))));
    assert!(matches!(forget(home.path(), Some(site.address)), Err(WalletError::Later(_, 3))));
    assert_eq!(fs::read(&path).unwrap(), b"tearless-wallet 3\n");
    forget(home.path(), None).unwrap();
    assert_eq!(file_count(&home), 0);
}

#[test]
fn what_is_forgotten_while_the_daemon_runs_stays_forgotten() {
    let (home, wallet, site, path) = with_passes(20);
    let other = Site::new(2);
    other.earn(&wallet, 3);
    for copy in ["damaged", "tmp"] {
        fs::copy(&path, path.with_added_extension(copy)).unwrap();
    }
    let ask = |passes: &mut Passes| passes.wanted(service_id(site.address), &site.keys(), day(0));
    let wanted = || wallet.change(site.address, day(0), ask).unwrap();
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
    wallet.tidy(day(14), false);
    assert_eq!(file_count(&home), 0);
    let nowhere = home.path().join("never-started");
    assert!(list(&nowhere, day(0)).unwrap().is_empty() && forget(&nowhere, None).unwrap() == 0);
}

#[test]
fn by_default_only_a_site_that_the_user_keeps_reaches_the_disk() {
    let home = tempdir().unwrap();
    let kept = Site::new(1);
    let other = Site::new(2);
    let wallet = open_by_default(&home);
    assert!(!kept.earn(&wallet, 2) && file_count(&home) == 0);
    keep(home.path(), kept.address).unwrap();
    assert!(kept.earn(&wallet, 2) && !other.earn(&wallet, 2));
    assert_eq!(counts(&home), [2]);

    // The choice outlasts the passes, but a batch that arrives after `forget` brings nothing back.
    wallet.tidy(day(100), false);
    assert!(wallet.kept_sites().contains(kept.address));
    forget(home.path(), Some(kept.address)).unwrap();
    assert!(!kept.earn(&wallet, 2) && file_count(&home) == 0);
}

#[test]
fn a_site_in_the_torrc_is_kept_only_while_it_is_there() {
    let home = tempdir().unwrap();
    let site = Site::new(1);
    let wallet = Wallet::open(home.path(), Storage::Kept(vec![site.address]), day(0));
    assert!(site.earn(&wallet, 2) && site.spend(&wallet).is_some());
    for storage in [Storage::Kept(Vec::new()), Storage::Memory] {
        wallet.set_storage(storage);
        assert!(!wallet.kept_sites().contains(site.address));
        assert_eq!((site.spend(&wallet), counts(&home)), (None, vec![1]));
    }
}

#[test]
fn a_wallet_of_version_1_opens_whole_as_kept_sites_and_loses_its_times() {
    let (home, wallet, site, path) = with_passes(3);
    let other = Site::new(2);
    assert!(other.earn(&wallet, 2));
    // Each site has one key. Version 1 has no reason after a site's identity, and has the hour of the
    // first visit after each key's expiry.
    let current = fs::read(&path).unwrap();
    let hour = 1_800_000_000u64.to_be_bytes();
    let mut old = b"tearless-wallet 1\n\0\x02".to_vec();
    let mut rest = &current[old.len()..];
    for count in [3, 2] {
        let account = rest.split_off(..75 + 64 * count).unwrap();
        old.extend([&account[..32], &account[33..74], &hour, &account[74..]].concat());
    }
    old.extend(digest(&SHA256, &old).as_ref());
    fs::write(&path, &old).unwrap();

    assert_eq!(counts(&home), [3, 2]);
    Wallet::open(home.path(), Storage::Memory, day(0));
    assert_eq!(fs::read(&path).unwrap(), old);

    let wallet = open_by_default(&home);
    let migrated = fs::read(&path).unwrap();
    assert!(migrated.starts_with(b"tearless-wallet 2\n"));
    assert!(!migrated.windows(8).any(|window| window == hour));
    let entries = list(home.path(), day(0)).unwrap();
    assert!(entries.iter().all(|entry| entry.reason == Reason::Inherited));
    let spent = [site, other].map(|site| iter::from_fn(|| site.spend(&wallet)).count());
    assert_eq!(spent, [3, 2]);
    // Nobody chose these sites, so they go as they would have gone before.
    wallet.tidy(day(14), false);
    assert_eq!(file_count(&home), 0);
}

#[test]
fn a_far_off_key_in_a_wallet_of_version_1_does_not_keep_its_site_for_ever() {
    let (home, _wallet, _site, path) = with_passes(1);
    let current = fs::read(&path).unwrap();
    let mut old = b"tearless-wallet 1\n\0\x01".to_vec();
    let account = &current[old.len()..][..75 + 64];
    let hour = 1_800_000_000u64.to_be_bytes();
    old.extend([&account[..32], &[2], &account[34..74], &hour, &account[74..]].concat());
    // The site has listed its key again, with an expiry time over three thousand years away.
    old.extend([&account[34..66], &108_000_000_000u64.to_be_bytes(), &hour, &[0]].concat());
    old.extend(digest(&SHA256, &old).as_ref());
    fs::write(&path, &old).unwrap();

    let wallet = open_by_default(&home);
    assert_eq!(counts(&home), [1]);
    wallet.tidy(day(14), false);
    assert_eq!(file_count(&home), 0);
}

#[test]
fn the_files_times_do_not_show_a_visit() {
    let (_home, wallet, site, path) = with_passes(2);
    assert!(site.spend(&wallet).is_some() && wallet.kept_sites().contains(site.address));
    let found = fs::metadata(&path).unwrap();
    assert_eq!(found.mtime(), 0);
    assert!(found.atime() == 0 || !cfg!(target_os = "linux"));

    // The times that cannot be set belong to the inode, which a rewrite replaces.
    wallet.tidy(day(0), false);
    assert_eq!(fs::metadata(&path).unwrap().ino(), found.ino());
    wallet.tidy(day(0), true);
    assert_ne!(fs::metadata(&path).unwrap().ino(), found.ino());
}

#[test]
fn keys_that_churn_are_noticed_although_the_file_has_no_times() {
    let (_home, wallet, mut site, _) = with_passes(1);
    let verdicts = [(); 5].map(|()| {
        site.ring.rotate(day(0), &mut rand::rng());
        let service = service_id(site.address);
        let keys = site.keys();
        wallet.change(site.address, day(0), |passes| passes.wanted(service, &keys, day(0)).is_ok())
    });
    assert_eq!(verdicts, [true, true, true, true, false].map(Some));
}
