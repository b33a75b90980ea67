use tempfile::{TempDir, tempdir};

use super::*;
use crate::wallet::tests::{Site, day};
use crate::wallet::{self, Storage};

fn by_default() -> (TempDir, Purses) {
    let home = tempdir().unwrap();
    let wallet = Wallet::open(home.path(), Storage::Kept(Vec::new()), day(0));
    (home, Purses::new(wallet.into()))
}

#[tokio::test]
async fn nothing_that_a_site_does_to_one_purse_shows_in_another() {
    let (home, purses) = by_default();
    let site = Site::new(1);
    let [first, second] =
        [(); 2].map(|()| purses.find(IsolationToken::new(), site.address, day(0)));
    assert!(first.deposit(site.issue(10), day(0)).await);
    assert_eq!(first.wanted(site.keys(), day(0)).await, Ok(0));
    let _working = first.working.try_lock().unwrap();
    (0..MAX_UNANSWERED).for_each(|_| first.unanswered.note_sent());
    for _ in 0..5 {
        let _verdict = first.wanted(Site::new(1).keys(), day(0)).await;
    }
    assert_eq!(first.wanted(site.keys(), day(0)).await, Err(BadKeys::Churning));

    assert_eq!(second.wanted(site.keys(), day(0)).await, Ok(30));
    assert!(!second.holds(day(0)).await && second.unanswered.has_room());
    assert!(second.working.try_lock().is_ok());
    assert_eq!(home.path().read_dir().unwrap().count(), 0);
}

#[tokio::test]
async fn endless_isolations_take_bounded_memory_and_displace_only_their_own_site() {
    let (_home, purses) = by_default();
    let site = Site::new(1);
    let token = IsolationToken::new();
    assert!(purses.find(token, site.address, day(0)).deposit(site.issue(1), day(0)).await);
    for _ in 0..2 * MAX_PURSES {
        purses.find(IsolationToken::new(), [2; 32].into(), day(0));
    }
    assert_eq!(lock(&purses.all).len(), MAX_PURSES);
    purses.tidy(day(0));
    assert_eq!(lock(&purses.all).len(), 1);
    assert!(purses.find(token, site.address, day(0)).holds(day(0)).await);
    purses.tidy(day(14));
    assert!(lock(&purses.all).is_empty());
}

#[tokio::test]
async fn clearing_wipes_all_passes_but_those_of_a_site_that_is_kept_by_then() {
    let (home, purses) = by_default();
    let sites = [Site::new(1), Site::new(2)];
    let mut held = Vec::new();
    for site in [&sites[0], &sites[0], &sites[1]] {
        let purse = purses.find(IsolationToken::new(), site.address, day(0));
        assert!(purse.deposit(site.issue(2), day(0)).await);
        held.push(purse);
    }
    wallet::keep(home.path(), sites[0].address).unwrap();
    purses.clear(day(0));
    for purse in held {
        assert!(!purse.holds(day(0)).await);
    }
    let stored = wallet::list(home.path(), day(0)).unwrap();
    assert!(
        matches!(&stored[..], [entry] if entry.address == sites[0].address && entry.count == 4)
    );
}
