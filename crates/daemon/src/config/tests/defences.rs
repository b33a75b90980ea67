//! The options of the flood defences.

use tearless_client::Spending;
use tearless_service::{Earning, LaunchRate, PassConfig};

use super::super::defences::Defences;
use super::{accepted, load};

const SERVICE: &str = "HiddenServiceDir /nowhere/a\nHiddenServicePort 80\n";

fn defences(lines: &str) -> Defences {
    accepted(format!("{SERVICE}{lines}")).services.remove(0).defences
}

#[test]
fn limits_are_tors_and_count_only_while_their_defence_is_on() {
    let off = defences(
        "HiddenServicePoWDefensesEnabled 0\nHiddenServicePoWQueueRate 5000\n\
         HiddenServiceEnableIntroDoSRatePerSec 900",
    );
    assert_eq!((off.proof_of_work(), off.introduction_limit(), off.passes()), (None, None, None));
    let on = defences("HiddenServicePoWDefensesEnabled 1\nHiddenServiceEnableIntroDoSDefense 1");
    assert_eq!(on.proof_of_work(), Some(LaunchRate { per_second: 250, burst: 2500 }));
    assert_eq!(on.introduction_limit().map(|it| (it.per_second, it.burst)), Some((25, 200)));
}

#[test]
fn proof_of_work_is_on_unasked_and_then_no_rate_is_refused() {
    assert_eq!(defences("").proof_of_work(), Some(LaunchRate::default()));
    let fast = defences("HiddenServicePoWQueueRate 5000").proof_of_work();
    assert_eq!(fast, Some(LaunchRate { per_second: 5000, burst: 5000 }));
}

#[test]
fn passes_bring_proof_of_work_unless_it_is_turned_off() {
    let on = defences("HiddenServiceOnionPassPrice 7\nhiddenserviceonionpass POW");
    assert_eq!(on.passes(), Some(PassConfig { price: 7, ..PassConfig::new(Earning::Work) }));
    assert!(on.proof_of_work().is_some());
    let alone = defences("HiddenServicePoWDefensesEnabled 0\nHiddenServiceOnionPass pow");
    assert!(alone.passes().is_some() && alone.proof_of_work().is_none());
}

#[test]
fn a_client_can_spend_always_and_keep_its_wallet_off_the_disk() {
    let passes = accepted("OnionPass always\nOnionPassWallet memory\nOnionPassBatch 100").passes;
    assert_eq!((passes.spending, passes.on_disk, passes.batch), (Spending::Always, false, 100));
    let passes = accepted("").passes;
    assert_eq!((passes.spending, passes.on_disk, passes.batch), (Spending::UnderLoad, true, 30));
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
        ("OnionPass 1", "not auto, always or 0"),
        ("OnionPassWallet ram", "not disk or memory"),
        ("OnionPassBatch 101", "100"),
    ] {
        let (config, report) = load(format!("{SERVICE}{lines}"));
        let errors = format!("{:?}", report.errors());
        assert!(config.is_none() && errors.contains(cause), "{lines}: {errors}");
    }
}
