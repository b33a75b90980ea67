//! The state of the daemon as a whole, as controllers read it: bootstrapping, the clock, timeouts
//! and transports (<https://spec.torproject.org/control-spec/replies.html>).

use data_encoding::HEXUPPER;
use tearless_onion::events::{
    BootstrapProblem, BuildTimes, Phase, SkewSource, Status, TransportMessage,
};

use super::events::EventType;
use super::syntax::quoted;

/// The text of the STATUS_CLIENT event for a new phase.
pub(super) fn progress(phase: Phase) -> String {
    format!("NOTICE {}", bootstrap(phase))
}

/// The text of the STATUS_CLIENT event for a failure.
pub(super) fn problem(problem: &BootstrapProblem) -> String {
    format!(
        "WARN {} WARNING={} REASON={} COUNT={} RECOMMENDATION={} HOSTID=\"{}\" HOSTADDR=\"{}\"",
        bootstrap(problem.phase),
        quoted(problem.warning.as_bytes()),
        problem.cause.name(),
        problem.count,
        if problem.is_serious { "warn" } else { "ignore" },
        problem.relay.map_or("?".into(), |relay| HEXUPPER.encode(&relay.rsa)),
        problem.address.map_or("?".into(), |address| address.to_string()),
    )
}

fn bootstrap(Phase { percent, tag, summary }: Phase) -> String {
    format!("BOOTSTRAP PROGRESS={percent} TAG={tag} SUMMARY=\"{summary}\"")
}

/// The events that tell of `status`, each with its text.
pub(super) fn events(status: Status) -> Vec<(EventType, String)> {
    let client = |action| (EventType::StatusClient, format!("NOTICE {action}"));
    let general = |action| (EventType::StatusGeneral, format!("WARN {action}"));
    match status {
        Status::HasDirectory(true) => vec![client("ENOUGH_DIR_INFO")],
        Status::HasDirectory(false) => vec![client("NOT_ENOUGH_DIR_INFO")],
        Status::CircuitEstablished => vec![client("CIRCUIT_ESTABLISHED")],
        Status::NetworkIsLive(is_live) => {
            vec![(EventType::NetworkLiveness, if is_live { "UP" } else { "DOWN" }.into())]
        }
        Status::ClockJumped(seconds) => vec![
            general(format!("CLOCK_JUMPED TIME={seconds} IDLE=0")),
            client("CIRCUIT_NOT_ESTABLISHED REASON=CLOCK_JUMPED"),
        ],
        Status::ClockSkew { seconds, source } => {
            let source = match source {
                SkewSource::Consensus => "CONSENSUS".into(),
                SkewSource::Authority(address) => format!("OR:{address}"),
            };
            vec![general(format!("CLOCK_SKEW SKEW={seconds} SOURCE={source}"))]
        }
        _ => Vec::new(),
    }
}

/// The text of a BUILDTIMEOUT_SET event.
pub(super) fn build_times(times: &BuildTimes) -> String {
    format!(
        "{} TOTAL_TIMES={} TIMEOUT_MS={} XM={} ALPHA={:.6} CUTOFF_QUANTILE={:.6} \
         TIMEOUT_RATE={:.6} CLOSE_MS={} CLOSE_RATE={:.6}",
        if times.is_reset { "RESET" } else { "COMPUTED" },
        times.samples,
        times.overdue_after.as_millis(),
        times.typical.as_millis(),
        times.tail_shape,
        times.quantile,
        times.overdue_rate,
        times.given_up_after.as_millis(),
        times.given_up_rate,
    )
}

/// The text of a PT_LOG or PT_STATUS event. A value is quoted if it could be taken for more.
pub(super) fn transport_message(message: &TransportMessage) -> String {
    let field = |key: &str, value: &str| {
        let is_plain = |byte: u8| byte.is_ascii_graphic() && !b"\"'\\".contains(&byte);
        match !value.is_empty() && value.bytes().all(is_plain) {
            true => format!("{key}={value}"),
            false => format!("{key}={}", quoted(value.as_bytes())),
        }
    };
    let mut fields = vec![field("PT", &message.program)];
    fields.extend(message.fields.iter().map(|(key, value)| field(key, value)));
    fields.join(" ")
}
