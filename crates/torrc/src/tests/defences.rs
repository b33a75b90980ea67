//! The options of the flood defences.

use tearless_onion::ServiceConfig;
use tearless_onion::service::{Earning, LaunchRate, PassConfig};
use tearless_onion::wallet::{Spending, Storage};

use super::{accepted, load};

const SERVICE: &str = "HiddenServiceDir /nowhere/a\nHiddenServicePort 80\n";

fn defences(lines: &str) -> ServiceConfig {
    accepted(format!("{SERVICE}{lines}")).services[0].service_config()
}

#[test]
fn limits_are_tors_and_count_only_while_their_defence_is_on() {
    let off = defences(
        "HiddenServicePoWDefensesEnabled 0\nHiddenServicePoWQueueRate 5000\n\
         HiddenServiceEnableIntroDoSRatePerSec 900",
    );
    assert_eq!((off.proof_of_work, off.introduction_limit, off.passes), (None, None, None));
    let on = defences("HiddenServicePoWDefensesEnabled 1\nHiddenServiceEnableIntroDoSDefense 1");
    assert_eq!(on.proof_of_work, Some(LaunchRate { per_second: 250, burst: 2500 }));
    assert_eq!(on.introduction_limit.map(|it| (it.per_second, it.burst)), Some((25, 200)));
}

#[test]
fn proof_of_work_is_on_unasked_and_then_no_rate_is_refused() {
    assert_eq!(defences("").proof_of_work, Some(LaunchRate::default()));
    let fast = defences("HiddenServicePoWQueueRate 5000").proof_of_work;
    assert_eq!(fast, Some(LaunchRate { per_second: 5000, burst: 5000 }));
}

#[test]
fn passes_bring_proof_of_work_unless_it_is_turned_off() {
    let on = defences("HiddenServiceOnionPassPrice 7\nhiddenserviceonionpass POW");
    assert_eq!(on.passes, Some(PassConfig { price: 7, ..PassConfig::new(Earning::Work) }));
    assert!(on.proof_of_work.is_some());
    let alone = defences("HiddenServicePoWDefensesEnabled 0\nHiddenServiceOnionPass pow");
    assert!(alone.passes.is_some() && alone.proof_of_work.is_none());
}

#[test]
fn a_client_keeps_on_disk_only_the_sites_that_it_is_told_to() {
    let client =
        accepted("OnionPass always\nOnionPassWallet memory\nOnionPassBatch 100").tor_config();
    assert_eq!((client.pass_spending, client.pass_batch), (Spending::Always, 100));
    assert_eq!(client.pass_storage, Storage::Memory);
    let client = accepted("").tor_config();
    assert_eq!((client.pass_spending, client.pass_batch), (Spending::UnderLoad, 30));
    assert_eq!(client.pass_storage, Storage::Kept(Vec::new()));
    assert_eq!(accepted("OnionPassWallet disk").pass_storage, Storage::Disk);

    let onion = "pg6mmjiyjmcrsslvykfwnntlaru7p5svn6y2ymmju6nubxndf4pscryd.onion";
    let keep = format!("OnionPassKeep {onion}\n");
    assert_eq!(accepted(&keep).pass_storage, Storage::Kept(vec![onion.parse().unwrap()]));
    assert!(load(format!("{keep}OnionPassWallet memory")).0.is_none());
    assert!(load(keep.repeat(256)).0.is_some() && load(keep.repeat(257)).0.is_none());
}

#[test]
fn settings_that_cannot_work_are_refused_with_their_cause() {
    for (lines, cause) in [
        ("HiddenServicePoWDefensesEnabled 1\nHiddenServicePoWQueueBurst 10", "below the rate, 250"),
        (
            "HiddenServiceEnableIntroDoSRatePerSec 201\nHiddenServiceEnableIntroDoSDefense 1",
            "below",
        ),
        ("HiddenServicePoWQueueRate -1", "-1"),
        ("HiddenServiceOnionPass 1", "not 0, pow or application"),
        ("HiddenServiceOnionPass application", "HiddenServiceExportCircuitID haproxy"),
        ("HiddenServiceOnionPassKeyPeriod 2 hours", "1 to 30 days"),
        ("HiddenServiceOnionPassSocket /run/a/grant", "set HiddenServiceOnionPass application"),
        ("HiddenServiceOnionPassSocket 127.0.0.1:9052", "not a port"),
        ("HiddenServiceOnionPassSocket /run/a/grant Everyone", "unknown flag"),
        ("OnionPass 1", "not auto, always or 0"),
        ("OnionPassWallet ram", "not auto, disk or memory"),
        ("OnionPassKeep example.com", "not an onion address"),
        ("OnionPassBatch 101", "100"),
    ] {
        let (config, report) = load(format!("{SERVICE}{lines}"));
        let errors = format!("{:?}", report.errors());
        assert!(config.is_none() && errors.contains(cause), "{lines}: {errors}");
    }
}
