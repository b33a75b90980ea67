//! The series that an operator needs under attack: what is wrong with each service, what limits it,
//! how long its visitors wait, and the terms on which it issues passes.

use tearless_onion::health::{Cause, Health, State};
use tearless_onion::service::{Earning, LimitKind, Status};

use super::exposition::Exposition;

/// With the names that `tearless status --json` gives them.
const CAUSES: [(Cause, &str); 10] = [
    (Cause::Network, "network"),
    (Cause::IntroductionPoints, "introduction_points"),
    (Cause::Directories, "directories"),
    (Cause::Backend, "backend"),
    (Cause::Clients, "clients"),
    (Cause::Load, "load"),
    (Cause::Link, "link"),
    (Cause::Delegation, "delegation"),
    (Cause::Draining, "draining"),
    (Cause::Store, "store"),
];

pub(super) fn health(page: &mut Exposition, verdicts: &[(String, Health)]) {
    page.family("tearless_hs_state", "1 for the state that tearless status shows.");
    for (onion, health) in verdicts {
        for state in [State::Reachable, State::Degraded, State::Down] {
            let labels = [("onion", onion.as_str()), ("state", &state.to_string())];
            page.sample(&labels, u8::from(state == health.state));
        }
    }
    page.family("tearless_hs_problem", "1 for each cause of a problem that it has.");
    for (onion, health) in verdicts {
        let causes = health.causes();
        for (cause, name) in CAUSES {
            page.sample(&[("onion", onion), ("cause", name)], u8::from(causes.contains(&cause)));
        }
    }
}

pub(super) fn limits(page: &mut Exposition, statuses: &[(String, Status)]) {
    page.family("tearless_hs_limit", "1 for what holds its visitors back.");
    for (onion, status) in statuses {
        for kind in LimitKind::ALL {
            let is_it = status.limit.is_some_and(|limit| limit.kind() == kind);
            page.sample(&[("onion", onion), ("limit", kind.name())], u8::from(is_it));
        }
    }
}

pub(super) fn delays(page: &mut Exposition, statuses: &[(String, Status)]) {
    let mut series = |name, help, value: fn(&Status) -> f64| {
        page.family(name, help);
        for (onion, status) in statuses {
            page.sample(&[("onion", onion)], value(status));
        }
    };
    series("tearless_hs_visits_total", "Visitors who opened a stream.", |status| {
        status.visits.count as f64
    });
    series(
        "tearless_hs_visit_seconds_total",
        "Visitors' time until their first stream.",
        |status| status.visits.total.as_secs_f64(),
    );
    series("tearless_hs_backend_replies_total", "Streams whose backend was timed.", |status| {
        status.backend_replies.count as f64
    });
    series("tearless_hs_backend_reply_seconds_total", "The time that backends took.", |status| {
        status.backend_replies.total.as_secs_f64()
    });
}

/// Only a service that has passes on has these series.
pub(super) fn passes(page: &mut Exposition, statuses: &[(String, Status)]) {
    page.family("tearless_hs_pass_mode", "1 for what earns passes.");
    for (onion, status) in statuses {
        let Some(issuing) = status.issuing else { continue };
        for (earning, mode) in [(Earning::Work, "pow"), (Earning::Application, "application")] {
            page.sample(&[("onion", onion), ("mode", mode)], u8::from(issuing.earning == earning));
        }
    }
    let mut series = |name, help, value: fn(&Status) -> Option<u64>| {
        page.family(name, help);
        for (onion, status) in statuses {
            if let Some(value) = value(status) {
                page.sample(&[("onion", onion)], value);
            }
        }
    };
    series("tearless_hs_pass_price", "The effort that one pass costs now.", |status| {
        status.issuing?.price.map(u64::from)
    });
    series("tearless_hs_pass_key_age_seconds", "The age of the key that issues.", |status| {
        Some(status.issuing?.key_created?.elapsed().unwrap_or_default().as_secs())
    });
    series("tearless_hs_passes_issued_this_hour", "Passes that count against the cap.", |status| {
        Some(status.issuing?.issued_this_hour.into())
    });
    series("tearless_hs_passes_hourly_cap", "The most passes that an hour allows.", |status| {
        Some(status.issuing?.per_hour.into())
    });
}

#[cfg(test)]
mod tests {
    use super::*;

    /// serde lists every variant when it meets a name that is none.
    #[test]
    fn every_cause_has_a_series_under_its_name_in_json() {
        for (cause, name) in CAUSES {
            assert_eq!(serde_json::json!(cause), name);
        }
        let all = serde_json::from_str::<Cause>("\"\"").unwrap_err().to_string();
        assert_eq!(all.matches(", `").count() + 1, CAUSES.len(), "{all}");
    }
}
