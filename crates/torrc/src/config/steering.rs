//! The options of dormancy.

use std::time::Duration;

use crate::report::Report;
use crate::settings::Settings;
use crate::table::obeyed::steering::SteeringOptions;

/// tor allows no shorter time, except on a testing network.
const LEAST_TIMEOUT: Duration = Duration::from_secs(10 * 60);

/// What they say together.
#[derive(Clone, Debug, PartialEq)]
pub struct SteeringSettings {
    /// Those that take one value.
    pub options: SteeringOptions,
}

impl SteeringSettings {
    pub(super) fn read(settings: &Settings, report: &mut Report) -> Self {
        let options = SteeringOptions::read(settings.all(), report);
        let is_testing = settings.last("TestingTorNetwork").is_some_and(|line| line.value == b"1");
        if let Some(line) = settings.last("DormantClientTimeout")
            && options.dormant_timeout < LEAST_TIMEOUT
            && !is_testing
        {
            report.refuse(line, "it is too low. It must be at least 10 minutes");
        }
        Self { options }
    }

    /// Gives them to the library.
    pub(crate) fn apply(&self, tor: &mut tearless_onion::Config) {
        let options = &self.options;
        let dormancy = &mut tor.dormancy;
        dormancy.timeout = options.has_dormant_timeout.then_some(options.dormant_timeout);
        dormancy.idle_streams_count = options.idle_streams_count;
        dormancy.on_first_start = options.is_dormant_at_first;
        dormancy.ended_by_start = options.starts_awake;
    }
}
