//! Counts how many circuits through each guard work, and warns when few do
//! (<https://spec.torproject.org/path-spec/detecting-route-manipulation.html>).
//!
//! A hostile guard can break every circuit that does not lead to its accomplices. But an overloaded
//! network or a flood looks the same, so a guard is never dropped for it: that would let whoever
//! causes the failures choose our next one.

use std::collections::{BTreeMap, HashMap};
use std::path::Path;
use std::sync::Mutex;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tearless_host::lock;
use tearless_proto::Params;
use tor_llcrypto::pk::rsa::RsaIdentity;

use super::GuardsError;
use crate::state_file::StateFile;

pub(super) const NAME: &str = "tearless-path-bias.json";
/// The largest count that is believed when it is read.
const MAX_COUNT: f64 = 1e9;

/// What became of a circuit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CircuitOutcome {
    /// It got its first three hops.
    Built,
    /// It got past the guard, but no further than that.
    NotBuilt,
    /// It was built, but destroyed before it was used.
    Collapsed,
    /// Its last hop answered a request.
    Used,
    /// Its last hop did not.
    Unusable,
}

/// How many attempts have succeeded. The counts are fractions, because old ones are scaled down.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct SuccessCount {
    attempts: f64,
    successes: f64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Counts {
    pub(super) built: SuccessCount,
    pub(super) used: SuccessCount,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Alarm {
    Notice,
    Warning,
    Extreme,
}

#[derive(Default)]
struct Alarms {
    of_building: Option<Alarm>,
    of_use: Option<Alarm>,
}

/// When a count is judged, and how.
struct Thresholds {
    least_attempts: u32,
    scale_above: u32,
    /// The percentage of successes below which each alarm is raised, the worst first.
    alarms: Vec<(Alarm, u32)>,
}

#[derive(Default)]
struct Record {
    counts: Counts,
    /// The worst alarms that this process has reported.
    reported: Alarms,
}

pub(super) struct PathBias {
    file: StateFile,
    guards: Mutex<HashMap<[u8; 20], Record>>,
}

impl SuccessCount {
    /// Takes numbers from a file, and sets those that make no sense to zero.
    pub(super) fn new(attempts: f64, successes: f64) -> Self {
        let sane = |count: f64| if (0.0..=MAX_COUNT).contains(&count) { count } else { 0.0 };
        Self { attempts: sane(attempts), successes: sane(successes).min(sane(attempts)) }
    }

    fn add(&mut self, has_succeeded: bool, thresholds: &Thresholds, params: &Params) {
        if self.attempts > f64::from(thresholds.scale_above) {
            let divisor = params.get("pb_scalefactor", 2, 2..=u32::MAX);
            let ratio = f64::from(params.get("pb_multfactor", 1, 1..=divisor)) / f64::from(divisor);
            self.attempts *= ratio;
            self.successes *= ratio;
        }
        self.attempts += 1.0;
        self.successes += f64::from(u8::from(has_succeeded));
    }

    fn alarm(&self, thresholds: &Thresholds) -> Option<Alarm> {
        let is_below = |percent: u32| 100.0 * self.successes < f64::from(percent) * self.attempts;
        let worst = thresholds.alarms.iter().find(|(_, percent)| is_below(*percent))?;
        (self.attempts > f64::from(thresholds.least_attempts)).then_some(worst.0)
    }
}

impl Thresholds {
    fn for_building(params: &Params) -> Self {
        Self {
            least_attempts: params.get("pb_mincircs", 150, 5..=u32::MAX),
            scale_above: params.get("pb_scalecircs", 300, 10..=u32::MAX),
            alarms: vec![
                (Alarm::Extreme, params.get("pb_extremepct", 30, 0..=100)),
                (Alarm::Warning, params.get("pb_warnpct", 50, 0..=100)),
                (Alarm::Notice, params.get("pb_noticepct", 70, 0..=100)),
            ],
        }
    }

    fn for_use(params: &Params) -> Self {
        Self {
            least_attempts: params.get("pb_minuse", 20, 3..=u32::MAX),
            scale_above: params.get("pb_scaleuse", 100, 10..=u32::MAX),
            alarms: vec![
                (Alarm::Extreme, params.get("pb_extremeusepct", 60, 0..=100)),
                (Alarm::Notice, params.get("pb_noticeusepct", 80, 0..=100)),
            ],
        }
    }
}

impl Record {
    /// Returns the alarms about building and about use that are worse than any before.
    fn count(&mut self, outcome: CircuitOutcome, params: &Params) -> Alarms {
        use CircuitOutcome::{Built, Collapsed, NotBuilt, Unusable, Used};
        let for_building = Thresholds::for_building(params);
        let for_use = Thresholds::for_use(params);
        let Counts { built, used } = &mut self.counts;
        match outcome {
            Built | NotBuilt => built.add(outcome == Built, &for_building, params),
            Used | Unusable => used.add(outcome == Used, &for_use, params),
            Collapsed => {}
        }
        // Otherwise a guard could hide its work by waiting until circuits are built.
        if matches!(outcome, Collapsed | Unusable) {
            built.successes = f64::max(built.successes - 1.0, 0.0);
        }
        let if_worse = |alarm: Option<Alarm>, reported: &mut Option<Alarm>| {
            let worse = alarm.filter(|_| alarm > *reported);
            *reported = worse.or(*reported);
            worse
        };
        Alarms {
            of_building: if_worse(built.alarm(&for_building), &mut self.reported.of_building),
            of_use: if_worse(used.alarm(&for_use), &mut self.reported.of_use),
        }
    }
}

impl PathBias {
    pub(super) fn open(directory: &Path) -> Result<Self, GuardsError> {
        let interpret = |state: &Value| Option::<HashMap<RsaIdentity, _>>::deserialize(state).ok();
        let (file, stored) = StateFile::open(&directory.join(NAME), "circuit counts", interpret)?;
        let opened = Self { file, guards: Mutex::default() };
        for (guard, counts) in stored.flatten().unwrap_or_default() {
            opened.restore(guard.to_bytes(), counts);
        }
        Ok(opened)
    }

    pub(super) fn restore(&self, guard: [u8; 20], Counts { built, used }: Counts) {
        let built = SuccessCount::new(built.attempts, built.successes);
        let used = SuccessCount::new(used.attempts, used.successes);
        if built.attempts + used.attempts > 0.0 {
            lock(&self.guards).entry(guard).or_default().counts = Counts { built, used };
        }
    }

    pub(super) fn count(&self, guard: [u8; 20], outcome: CircuitOutcome, params: &Params) {
        let (Alarms { of_building, of_use }, counts) = {
            let mut guards = lock(&self.guards);
            let record = guards.entry(guard).or_default();
            (record.count(outcome, params), record.counts)
        };
        if let Some(alarm) = of_building {
            report(alarm, "were built and lasted", counts.built);
        }
        if let Some(alarm) = of_use {
            report(alarm, "carried a request and its answer", counts.used);
        }
    }

    /// Writes the counts of the guards that are still `sampled`, and forgets the others.
    pub(super) fn save(&self, sampled: &[[u8; 20]]) -> Result<(), GuardsError> {
        let mut guards = lock(&self.guards);
        guards.retain(|guard, _| sampled.contains(guard));
        let counts =
            guards.iter().map(|(guard, record)| (RsaIdentity::from(*guard), record.counts));
        let state = json!((!guards.is_empty()).then(|| counts.collect::<BTreeMap<_, _>>()));
        drop(guards);
        self.file.write(|| state)
    }
}

/// Logs get shared, so unlike tor's these lines do not name the guard.
fn report(alarm: Alarm, what: &str, SuccessCount { attempts, successes }: SuccessCount) {
    let counts = format!("{successes:.0} of {attempts:.0} {what}");
    match alarm {
        Alarm::Notice => tracing::info!(
            "A guard is failing more circuits than usual: {counts}. Most likely the network is \
             overloaded, or this machine's connection is poor."
        ),
        Alarm::Warning => tracing::warn!(
            "A guard is failing a very large share of circuits: {counts}. Most likely the network \
             is overloaded, but this could be an attack on you or on the guard. Keeping it."
        ),
        Alarm::Extreme => tracing::warn!(
            "A guard is failing an extremely large share of circuits: {counts}. It may be steering \
             them to relays that watch you, or the network may be badly overloaded. Keeping it; \
             {NAME} in the data directory has the counts of each guard."
        ),
    }
}

#[cfg(test)]
mod tests {
    use super::CircuitOutcome::*;
    use super::*;

    /// After how many of `outcomes` each alarm came, whether it was about use, and how bad it was.
    fn alarms(
        record: &mut Record,
        params: &[(&str, i32)],
        outcomes: impl IntoIterator<Item = CircuitOutcome>,
    ) -> Vec<(usize, bool, Alarm)> {
        let params = params.iter().copied().collect();
        let mut raised = Vec::new();
        for (outcome, number) in outcomes.into_iter().zip(1..) {
            let Alarms { of_building, of_use } = record.count(outcome, &params);
            let alarms = [of_building, of_use].into_iter().zip([false, true]);
            raised.extend(alarms.filter_map(|(alarm, is_use)| Some((number, is_use, alarm?))));
        }
        raised
    }

    #[test]
    fn each_alarm_comes_once_at_tors_threshold() {
        let failing = [Built; 80].into_iter().chain([NotBuilt; 200]);
        assert_eq!(
            alarms(&mut Record::default(), &[], failing),
            [
                (151, false, Alarm::Notice),
                (161, false, Alarm::Warning),
                (267, false, Alarm::Extreme)
            ]
        );
        let unusable = [Used; 16].into_iter().chain([Unusable; 30]);
        assert_eq!(
            alarms(&mut Record::default(), &[], unusable),
            [(21, true, Alarm::Notice), (27, true, Alarm::Extreme)]
        );
    }

    #[test]
    fn the_consensus_sets_the_thresholds_and_circuits_that_collapse_count_as_failed() {
        let outcomes = [Built, Collapsed].repeat(6);
        let raised = alarms(&mut Record::default(), &[("pb_mincircs", 5)], outcomes);
        assert_eq!(raised, [(11, false, Alarm::Extreme)]);
    }

    #[test]
    fn a_long_good_record_does_not_hide_a_guard_that_turns() {
        let mut record = Record::default();
        assert_eq!(alarms(&mut record, &[], [Built, Built, Built, NotBuilt].repeat(5000)), []);
        assert_eq!(alarms(&mut record, &[], [NotBuilt; 400]).len(), 3);
    }

    #[test]
    fn counts_outlast_a_restart_but_not_their_guard() {
        let home = tempfile::tempdir().unwrap();
        let before = PathBias::open(home.path()).unwrap();
        for (guard, outcome) in [(1, Built), (1, NotBuilt), (1, Used), (2, Built)] {
            before.count([guard; 20], outcome, &Params::default());
        }
        before.save(&[[1; 20]]).unwrap();
        let after = PathBias::open(home.path()).unwrap().guards.into_inner().unwrap();
        let counts =
            Counts { built: SuccessCount::new(2.0, 1.0), used: SuccessCount::new(1.0, 1.0) };
        assert_eq!((after.len(), after[&[1; 20]].counts), (1, counts));
    }
}
