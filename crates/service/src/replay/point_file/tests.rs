//! An introduction point comes back with every request that it served, or not at all.

use std::os::unix::fs::PermissionsExt;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tearless_proto::RelayIdentity;
use tempfile::TempDir;

use super::*;
use crate::replay::ReplayCache;

const SERVED: [RequestId; 2] = [RequestId([1; 16]), RequestId([2; 16])];

pub(crate) fn params() -> IntroPointParams {
    let identity = RelayIdentity { rsa: [1; 20], ed25519: Some([2; 32]) };
    IntroPointParams {
        auth_seed: AuthKeySeed([3; 32].into()),
        encryption_secret: EncryptionSecret([4; 32].into()),
        relay: LinkSpecifiers::new(&[([192, 0, 2, 1], 443).into()], identity),
        onion_key: [5; 32],
        offer: ServiceCapabilities { sendme_increment: Some(31), cgo: true, post_quantum: false },
        purpose: [6; 32],
        max_requests: 20_000,
        created: UNIX_EPOCH + Duration::from_secs(7),
        expires: UNIX_EPOCH + Duration::from_secs(8),
    }
}

fn in_use() -> (TempDir, PointFile) {
    let home = tempfile::tempdir().unwrap();
    let mut point = PointFile::create(home.path(), &params()).unwrap();
    SERVED.into_iter().for_each(|request| point.record(request).unwrap());
    (home, point)
}

/// The requests that the one introduction point comes back with. It is then stopped again.
fn restored(home: &TempDir) -> Option<Vec<RequestId>> {
    let restored = restore(home.path()).pop()?;
    assert!(restored.params == params());
    restored.file.close().unwrap();
    Some(restored.served)
}

#[test]
fn a_killed_service_forgets_no_request_and_its_successor_leaves_no_journal() {
    let (home, point) = in_use();
    assert_eq!(point.path.metadata().unwrap().mode() & 0o777, 0o600);
    let first_journal = journal::directory_of(&point.journal.name()).unwrap();
    std::mem::forget(point);
    let mut point = restore(home.path()).pop().unwrap().file;
    point.record(RequestId([3; 16])).unwrap();
    std::mem::forget(point);
    for _ in 0..2 {
        assert_eq!(restored(&home).unwrap(), [1, 2, 3].map(|it| RequestId([it; 16])));
    }
    assert!(!first_journal.exists());
}

#[test]
fn a_request_changes_neither_the_contents_nor_the_times_of_the_file() {
    let (_home, mut point) = in_use();
    let look = |path: &Path| {
        let found = path.metadata().unwrap();
        (fs::read(path).unwrap(), found.modified().unwrap(), found.ctime(), found.ctime_nsec())
    };
    let before = look(&point.path);
    // Longer than a tick of the file system's clock.
    std::thread::sleep(Duration::from_millis(20));
    point.record(RequestId([3; 16])).unwrap();
    assert!(look(&point.path) == before);
}

#[test]
fn only_a_closed_file_outlasts_a_reboot_and_only_until_it_is_used() {
    let (home, point) = in_use();
    point.close().unwrap();
    let Restored { served, file: point, .. } = restore(home.path()).pop().unwrap();
    assert_eq!(served, SERVED);
    // Its journal goes, as in a power cut.
    drop(point);
    assert_eq!(restored(&home), None);
    assert_eq!(fs::read_dir(home.path()).unwrap().count(), 0, "its keys are left behind");
}

#[test]
fn a_journal_that_another_user_could_have_made_is_not_believed() {
    let (home, point) = in_use();
    let journal = journal::directory_of(&point.journal.name()).unwrap();
    fs::set_permissions(&journal, fs::Permissions::from_mode(0o777)).unwrap();
    assert_eq!(restored(&home), None);
    fs::remove_dir_all(journal).unwrap();
}

#[test]
fn a_backup_that_lacks_later_requests_is_not_believed() {
    let (home, point) = in_use();
    let path = point.path.clone();
    point.close().unwrap();
    let backup = home.path().join("backup");
    fs::copy(&path, &backup).unwrap();
    fs::rename(backup, path).unwrap();
    assert_eq!(restored(&home), None);
}

#[test]
fn a_backup_that_is_copied_over_the_file_is_not_believed() {
    let (home, point) = in_use();
    let path = point.path.clone();
    point.close().unwrap();
    let backup = fs::read(&path).unwrap();
    std::thread::sleep(SAME_WRITE * 5 / 4);
    fs::write(path, backup).unwrap();
    assert_eq!(restored(&home), None);
}

#[test]
fn two_services_never_share_a_point() {
    let (home, point) = in_use();
    let first = ReplayCache::default();
    first.attach(point, SERVED.into());
    assert_eq!(restored(&home).unwrap(), SERVED);
    assert!(!first.commit(RequestId([3; 16])));
    assert_eq!(restored(&home).unwrap(), SERVED);
}

#[test]
fn a_point_is_not_taken_in_the_middle_of_a_write_or_under_a_second_name() {
    let (home, point) = in_use();
    let _writing = open_locked(&point.path).unwrap();
    assert_eq!(restored(&home), None);

    let (_home, point) = in_use();
    let elsewhere = tempfile::tempdir().unwrap();
    fs::hard_link(&point.path, new_path(elsewhere.path())).unwrap();
    assert_eq!(restored(&elsewhere), None);
}

/// The journal of a daemon that has been killed.
fn left_behind(point: PointFile) -> (JournalName, PathBuf) {
    let name = point.journal.name();
    std::mem::forget(point);
    (name, journal::directory_of(&name).unwrap())
}

#[test]
fn a_killed_services_journal_stays_only_while_a_restart_could_use_it() {
    let (home, point) = in_use();
    let (_, journal) = left_behind(point);
    journal::remove_all_abandoned();
    assert!(journal.exists());
    drop(home);
    journal::remove_all_abandoned();
    assert!(!journal.exists());

    let (_home, point) = in_use();
    let (name, journal) = left_behind(point);
    let is_left_after = |days: u64| {
        journal::remove_if_abandoned(&name, SystemTime::now() + Duration::from_secs(days * 86_400));
        journal.exists()
    };
    assert_eq!([is_left_after(2), is_left_after(4)], [true, false]);
}

#[test]
fn a_file_that_is_not_believed_takes_its_own_journal_along_but_not_its_originals() {
    let (home, point) = in_use();
    let path = point.path.clone();
    let (_, journal) = left_behind(point);
    let elsewhere = tempfile::tempdir().unwrap();
    fs::copy(&path, new_path(elsewhere.path())).unwrap();
    assert_eq!(restored(&elsewhere), None);
    assert!(journal.exists());

    options().open(path).unwrap().set_len(BODY_START as u64).unwrap();
    assert_eq!(restored(&home), None);
    assert!(!journal.exists());
}

/// The bytes are laid out here one by one, so that a change of the format cannot go unnoticed.
#[test]
fn a_file_of_version_1_opens() {
    let home = tempfile::tempdir().unwrap();
    let file = File::create(home.path().join("00000000000000ab.point")).unwrap();
    let body = [
        &birthmark(&file.metadata().unwrap())[..],
        &[3; 32],
        &[4; 32],
        &[5; 32],
        &[31, 1, 0],
        &[6; 32],
        &20_000u32.to_be_bytes(),
        &7000u64.to_be_bytes(),
        &8000u64.to_be_bytes(),
        params().relay.as_bytes(),
        &[1; 16],
        &[2; 16],
    ]
    .concat();
    let now = milliseconds(SystemTime::now()).to_be_bytes();
    let checksum = crc32fast::hash(&[&body[..], &now].concat()).to_be_bytes();
    let head = format!("tearless-introduction-point 1\n{:36}", "closed");
    let bytes = [head.as_bytes(), &now, &[0, 0, 0, 2], &checksum, &body].concat();
    file.write_all_at(&bytes, 0).unwrap();
    assert_eq!(restored(&home).unwrap(), SERVED);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn a_journal_gives_back_its_requests_in_order_unless_one_is_torn(
        requests: Vec<[u8; REQUEST_LEN]>,
        torn in prop_oneof![Just(0), 1..REQUEST_LEN],
    ) {
        let point = tempfile::NamedTempFile::new().unwrap();
        let requests: Vec<_> = requests.into_iter().map(RequestId).collect();
        let mut journal = Journal::new(point.path());
        for &request in &requests {
            journal.record(request).unwrap();
        }
        let path = journal::directory_of(&journal.name()).unwrap().join(journal::REQUESTS);
        fs::write(&path, [fs::read(&path).unwrap(), vec![7; torn]].concat()).unwrap();
        prop_assert_eq!(Journal::take_over(&journal.name()), (torn == 0).then_some(requests));
        prop_assert_eq!(Journal::take_over(&journal.name()), None);
    }

    #[test]
    fn no_name_in_a_file_leads_out_of_shared_memory(name in "[0-9a-f]{36}|[0-9a-f./]{36}|[\\x00-\\x7f]{36}") {
        let directory = journal::directory_of(name.as_bytes().try_into().unwrap());
        let is_hexadecimal = name.chars().all(|digit| digit.is_ascii_hexdigit());
        let expected = is_hexadecimal.then(|| PathBuf::from(format!("/dev/shm/tearless-{name}")));
        prop_assert_eq!(directory, expected);
    }

    #[test]
    fn a_cut_or_altered_file_is_not_believed(at: prop::sample::Index, flip: u8) {
        let (home, point) = in_use();
        let at = at.index(point.len as usize) as u64;
        let mut byte = [0];
        let file = open_locked(&point.path).unwrap();
        file.read_exact_at(&mut byte, at).unwrap();
        match flip {
            ..128 => file.set_len(at).unwrap(),
            _ => file.write_all_at(&[byte[0] ^ (1 << (flip % 8))], at).unwrap(),
        }
        drop(file);
        prop_assert_eq!(restored(&home), None);
    }
}
