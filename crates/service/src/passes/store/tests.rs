//! The store does nothing when it is dropped, so each reopening here is as after `kill -9`.

use std::process::Command;
use std::time::{Duration, UNIX_EPOCH};

use tearless_pass::{Batch, EXTENSION_LEN};
use tempfile::TempDir;

use super::*;
use crate::replay::spent_log::name;

const SERVICE: ServiceId = ServiceId([1; 32]);
const POLICY: Policy = Policy { period: Duration::from_secs(7 * 86_400), max_issued: 100 };

type Extension = [u8; EXTENSION_LEN];

fn day(days: u64) -> SystemTime {
    UNIX_EPOCH + Duration::from_secs(1_800_000_000 + 86_400 * days)
}

fn open(home: &TempDir) -> PassStore {
    PassStore::open(home.path(), SERVICE, POLICY, day(0)).unwrap()
}

fn fresh() -> (TempDir, PassStore) {
    // Hundreds of reopenings are quick only where syncing is free.
    let home = tempfile::tempdir_in("/dev/shm").or_else(|_| tempfile::tempdir()).unwrap();
    let store = open(&home);
    (home, store)
}

fn listed(store: &PassStore) -> PublishedKeys {
    store.published().borrow().clone()
}

fn batch(store: &PassStore, count: usize) -> Batch {
    Batch::new(SERVICE, &listed(store), count, day(0), &mut rand::rng()).unwrap()
}

fn earn<const N: usize>(store: &PassStore) -> [Extension; N] {
    let batch = batch(store, N);
    let evaluations = store.issue(&batch.request(), day(0)).unwrap();
    let mut passes = batch.finish(&evaluations).unwrap().passes;
    [(); N].map(|()| passes.pop().unwrap().present(&[]))
}

fn spend(store: &PassStore, pass: &Extension) -> Result<Spend, Rejection> {
    store.record(store.screen(pass, day(0))?.verify(&[])?, day(0))
}

async fn redeem(store: &PassStore, pass: &Extension) -> Result<(), Rejection> {
    spend(store, pass)?.stored().await
}

/// The key file, then the logs.
fn files(home: &TempDir) -> Vec<PathBuf> {
    let entries = fs::read_dir(home.path().join(DIRECTORY)).unwrap();
    let mut paths: Vec<_> = entries.map(|entry| entry.unwrap().path()).collect();
    paths.sort();
    paths
}

/// Leaves the files as a release did that had no check for copies.
fn give_logs_bare_names(home: &TempDir) {
    for log in &files(home)[1..] {
        let name = log.file_name().unwrap().to_str().unwrap();
        fs::rename(log, log.with_file_name(&name[..name::bare(KeyId([0; 8])).len()])).unwrap();
    }
}

fn shell(home: &TempDir, script: &str) {
    let status = Command::new("sh").args(["-ec", script]).current_dir(home.path()).status();
    assert!(status.unwrap().success(), "{script}");
}

#[tokio::test(start_paused = true)]
async fn keys_and_spent_passes_survive_a_crash() {
    let (home, store) = fresh();
    let [old_spent, old] = earn(&store);
    store.rotate(day(0)).unwrap();
    let [spent, unspent] = earn(&store);
    for pass in [old_spent, spent] {
        let in_no_time = tokio::time::timeout(Duration::from_millis(1), redeem(&store, &pass));
        assert_eq!(in_no_time.await, Ok(Ok(())));
    }
    let reopened = open(&home);
    assert_eq!(listed(&reopened), listed(&store));
    for pass in [old_spent, spent] {
        assert_eq!(redeem(&reopened, &pass).await, Err(Rejection::Spent));
    }
    for pass in [old, unspent] {
        assert_eq!(redeem(&reopened, &pass).await, Ok(()));
    }
    let mode = |path: &Path| fs::metadata(path).unwrap().permissions().mode() & 0o777;
    assert_eq!(files(&home).iter().map(|path| mode(path)).collect::<Vec<_>>(), [0o600; 3]);
    assert_eq!(mode(&home.path().join(DIRECTORY)), 0o700);
}

#[test]
fn restarting_does_not_reset_the_count_that_rotates_a_key() {
    let (home, store) = fresh();
    earn::<99>(&store);
    let store = open(&home);
    let request = batch(&store, 1).request();
    let published = store.published();
    assert_eq!(store.check_key(&request, day(0)), Ok(()));
    earn::<1>(&store);
    assert!(published.has_changed().unwrap());
    assert_eq!(store.check_key(&request, day(0)), Err(Refusal::OldKey));
}

#[tokio::test]
async fn one_write_stores_every_spend_that_is_waiting() {
    let (home, store) = fresh();
    let passes = earn::<20>(&store);
    let mut spends: Vec<_> = passes.iter().map(|pass| spend(&store, pass).unwrap()).collect();
    spends.remove(0).stored().await.unwrap();
    let reopened = open(&home);
    assert!(passes.iter().all(|pass| spend(&reopened, pass).err() == Some(Rejection::Spent)));
}

#[tokio::test(flavor = "multi_thread")]
async fn passes_raced_from_many_threads_are_each_stored_once() {
    let (home, store) = fresh();
    let passes = earn::<40>(&store);
    let mut racers = tokio::task::JoinSet::new();
    for pass in passes.into_iter().flat_map(|pass| [pass; 3]) {
        let store = store.clone();
        racers.spawn(async move { redeem(&store, &pass).await });
    }
    store.rotate(day(0)).unwrap();
    assert_eq!(racers.join_all().await.iter().flatten().count(), passes.len());
    let reopened = open(&home);
    assert!(passes.iter().all(|pass| spend(&reopened, pass).err() == Some(Rejection::Spent)));
}

#[tokio::test]
async fn a_torn_last_record_loses_nothing_that_was_acknowledged() {
    for torn in 1..20 {
        let (home, store) = fresh();
        let [before, after] = earn(&store);
        redeem(&store, &before).await.unwrap();
        let log = files(&home).remove(1);
        fs::write(&log, [fs::read(&log).unwrap(), vec![0xee; torn]].concat()).unwrap();
        assert_eq!(redeem(&open(&home), &after).await, Ok(()));
        for pass in [before, after] {
            assert_eq!(redeem(&open(&home), &pass).await, Err(Rejection::Spent));
        }
    }
}

#[tokio::test]
async fn any_truncation_flipped_bit_or_missing_file_fails_closed_and_a_new_key_takes_over() {
    let (home, store) = fresh();
    let passes = earn::<3>(&store);
    for pass in &passes[1..] {
        redeem(&store, pass).await.unwrap();
    }
    // Under its bare name the log is not checked for being a copy, so only the damage can close it.
    give_logs_bare_names(&home);
    let originals: Vec<_> = files(&home).into_iter().map(|p| (fs::read(&p).unwrap(), p)).collect();
    let put_back = || {
        files(&home).iter().for_each(|path| fs::remove_file(path).unwrap());
        originals.iter().for_each(|(bytes, path)| fs::write(path, bytes).unwrap());
    };
    put_back();
    assert!(open(&home).screen(&passes[0], day(0)).is_ok());
    for (bytes, path) in &originals {
        let truncated = (0..bytes.len()).map(|len| Some(bytes[..len].to_vec()));
        let flipped = (0..8 * bytes.len()).map(|bit| {
            let mut bytes = bytes.clone();
            bytes[bit / 8] ^= 1 << (bit % 8);
            Some(bytes)
        });
        for damaged in truncated.chain(flipped).chain([None]) {
            put_back();
            damaged.map_or_else(|| fs::remove_file(path), |bytes| fs::write(path, bytes)).unwrap();
            let store = open(&home);
            assert_eq!(passes.map(|p| spend(&store, &p).err()), [Some(Rejection::DeadKey); 3]);
            assert!(listed(&store).current(day(0)).is_ok() && files(&home).len() == 2);
        }
    }
}

#[tokio::test]
async fn a_failed_write_admits_nobody_and_closes_only_that_key() {
    let (home, store) = fresh();
    let [previous] = earn(&store);
    store.rotate(day(0)).unwrap();
    let [first, second, third] = earn(&store);
    store.keys().logs[0].fill_disk();
    for spend in [first, second].map(|pass| spend(&store, &pass).unwrap()) {
        assert_eq!(spend.stored().await, Err(Rejection::DeadKey));
    }
    let [new] = earn(&store);
    for store in [store, open(&home)] {
        assert_eq!(spend(&store, &third).err(), Some(Rejection::DeadKey));
        assert!([previous, new].iter().all(|pass| store.screen(pass, day(0)).is_ok()));
    }
}

#[test]
fn a_batch_that_cannot_be_counted_is_withheld_and_a_key_that_cannot_be_stored_is_not_used() {
    let (home, store) = fresh();
    let [pass] = earn(&store);
    let before = listed(&store);
    let obstacle = home.path().join(DIRECTORY).join("keys.tmp");
    fs::create_dir(&obstacle).unwrap();
    assert!(store.rotate(day(0)).is_err());
    assert_eq!(listed(&store), before);

    store.keys().logs[0].fill_disk();
    assert_eq!(store.issue(&batch(&store, 1).request(), day(0)), Err(Refusal::Unavailable));
    assert!(listed(&store).is_empty());
    assert_eq!(spend(&open(&home), &pass).err(), Some(Rejection::DeadKey));

    fs::remove_dir(&obstacle).unwrap();
    store.maintain(day(0));
    assert!(spend(&store, &earn::<1>(&store)[0]).is_ok());
}

#[test]
fn an_expired_keys_log_is_deleted() {
    let (home, store) = fresh();
    let log = files(&home).remove(1);
    store.maintain(day(7));
    assert!(log.exists());
    store.maintain(day(14));
    assert!(!log.exists() && files(&home).len() == 3);
}

#[test]
fn files_of_a_later_version_are_left_alone() {
    let (home, _) = fresh();
    let paths = files(&home);
    fs::write(&paths[0], "tearless-pass-keys 2\n").unwrap();
    let error = PassStore::open(home.path(), SERVICE, POLICY, day(0)).err();
    assert!(matches!(error, Some(StoreError::Later(_, 2))));
    assert_eq!(files(&home), paths);
    assert_eq!(fs::read(&paths[0]).unwrap(), b"tearless-pass-keys 2\n");
}

#[tokio::test]
async fn however_a_backup_is_restored_no_spent_pass_is_accepted_and_a_new_key_takes_over() {
    let copy = "cp -a onion_pass backup";
    let archive = "tar cf backup.tar onion_pass";
    for (back_up, restore) in [
        (copy, "rm -r onion_pass; cp -a backup onion_pass"),
        (copy, "rm -r onion_pass; cp -r backup onion_pass"),
        (copy, "rm -r onion_pass; mv backup onion_pass"),
        (copy, "cp -a backup/. onion_pass"),
        // What `rsync --inplace --delete` does.
        (
            copy,
            "cp -a backup/. onion_pass; cd onion_pass; for f in *; do [ -e ../backup/$f ] || rm $f; done",
        ),
        (archive, "tar xf backup.tar"),
        (archive, "tar xf backup.tar --overwrite"),
    ] {
        for is_running in [false, true] {
            let (home, store) = fresh();
            let [previous] = earn(&store);
            store.rotate(day(0)).unwrap();
            let [current] = earn(&store);
            let keys = listed(&store);
            shell(&home, back_up);
            for pass in [previous, current] {
                redeem(&store, &pass).await.unwrap();
            }
            shell(&home, restore);
            if is_running {
                store.maintain(day(0));
            }
            let restored = open(&home);
            for pass in [previous, current] {
                assert_eq!(redeem(&restored, &pass).await, Err(Rejection::DeadKey), "{restore}");
            }
            assert_ne!(listed(&restored).current(day(0)), keys.current(day(0)));
            assert_eq!(redeem(&restored, &earn::<1>(&restored)[0]).await, Ok(()));
        }
    }
}

#[tokio::test]
async fn a_copy_that_runs_elsewhere_accepts_no_pass_of_the_original() {
    for copy in ["cp -a", "cp -r", "cp -al"] {
        let (home, store) = fresh();
        let (elsewhere, _) = fresh();
        let [pass] = earn(&store);
        shell(
            &elsewhere,
            &format!("rm -r onion_pass; {copy} '{}'/onion_pass .", home.path().display()),
        );
        assert_eq!(redeem(&open(&elsewhere), &pass).await, Err(Rejection::DeadKey), "{copy}");
        assert_eq!(redeem(&store, &pass).await, Ok(()));
    }
}

#[tokio::test]
async fn of_two_daemons_with_one_directory_only_one_accepts_a_pass() {
    let (home, first) = fresh();
    let [pass] = earn(&first);
    let second = open(&home);
    assert_eq!(redeem(&first, &pass).await, Ok(()));
    assert_eq!(redeem(&second, &pass).await, Err(Rejection::DeadKey));
}

#[tokio::test]
async fn an_upgrade_a_backup_or_a_change_of_owner_mode_or_place_loses_no_pass() {
    let (home, store) = fresh();
    let [spent, passes @ ..] = earn::<4>(&store);
    redeem(&store, &spent).await.unwrap();
    give_logs_bare_names(&home);
    let scripts =
        ["true", "cp -a onion_pass backup", "mv onion_pass elsewhere; mv elsewhere onion_pass"];
    for (script, pass) in scripts.into_iter().zip(passes) {
        shell(&home, &format!("chown -R $(id -u) .; chmod -R go= .; touch onion_pass/*; {script}"));
        let reopened = open(&home);
        assert_eq!(listed(&reopened), listed(&store));
        assert_eq!(redeem(&reopened, &spent).await, Err(Rejection::Spent));
        assert_eq!(redeem(&reopened, &pass).await, Ok(()));
    }
}

#[tokio::test]
async fn a_backup_from_before_the_upgrade_is_noticed_too() {
    for restore in ["cp -a backup/. onion_pass", "rm -r onion_pass; cp -a backup onion_pass"] {
        let (home, store) = fresh();
        let [pass] = earn(&store);
        give_logs_bare_names(&home);
        shell(&home, "cp -a onion_pass backup; touch -t 202001010000 backup/*");
        redeem(&open(&home), &pass).await.unwrap();
        shell(&home, restore);
        // Where files have no time of birth, the second way cannot be told from an upgrade.
        if home.path().metadata().unwrap().created().is_ok() || !restore.starts_with("rm") {
            assert_eq!(redeem(&open(&home), &pass).await, Err(Rejection::DeadKey), "{restore}");
        }
    }
}

/// Each log is passed over for an hour once in 10^13 runs.
#[tokio::test(start_paused = true)]
async fn the_time_at_which_a_pass_was_spent_is_overwritten_and_nothing_else_changes() {
    let (home, store) = fresh();
    let [previous] = earn(&store);
    store.rotate(day(0)).unwrap();
    let [current, unspent] = earn(&store);
    for pass in [previous, current] {
        redeem(&store, &pass).await.unwrap();
    }
    let logs = || files(&home).split_off(1);
    let contents = || logs().iter().map(|log| fs::read(log).unwrap()).collect::<Vec<_>>();
    let before = contents();
    for log in logs() {
        File::open(log).unwrap().set_modified(UNIX_EPOCH).unwrap();
    }
    let hour = Duration::from_secs(3600);
    tokio::time::timeout(hour, store.keep_covered(|| false)).await.unwrap_err();
    // The clock stands still until a write that was under way has ended.
    tokio::time::sleep(hour).await;

    assert!(logs().iter().all(|log| log.metadata().unwrap().modified().unwrap() > UNIX_EPOCH));
    assert_eq!(contents(), before);
    let reopened = open(&home);
    for pass in [previous, current] {
        assert_eq!(redeem(&reopened, &pass).await, Err(Rejection::Spent));
    }
    assert_eq!(redeem(&reopened, &unspent).await, Ok(()));
}
