//! Whether a service is reachable, degraded or down.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::{Count, Report, ServiceReport};

/// What a visitor would find, as far as the service can tell. The worst is the greatest.
#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize, PartialEq, Eq, PartialOrd, Ord)]
#[serde(rename_all = "snake_case")]
pub enum State {
    /// Nothing is known to be wrong.
    Reachable,
    /// Some visits are slow, or fail.
    Degraded,
    /// No new visit can work.
    #[default]
    Down,
}

/// What a problem is with.
#[derive(Clone, Copy, Debug, Deserialize, Serialize, PartialEq, Eq)]
#[serde(rename_all = "snake_case")]
#[allow(missing_docs)]
pub enum Cause {
    Network,
    IntroductionPoints,
    Directories,
    Backend,
    Clients,
    Load,
    Link,
}

/// One thing that is wrong with a service.
#[derive(Clone, Debug, Deserialize, Serialize, PartialEq)]
#[allow(missing_docs)]
pub struct Problem {
    pub cause: Cause,
    pub text: String,
}

impl fmt::Display for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Reachable => "reachable",
            Self::Degraded => "degraded",
            Self::Down => "down",
        })
    }
}

impl Cause {
    pub(crate) fn keyword(self) -> &'static str {
        match self {
            Self::Network => "NETWORK",
            Self::IntroductionPoints => "INTRODUCTION_POINTS",
            Self::Directories => "DIRECTORIES",
            Self::Backend => "BACKEND",
            Self::Clients => "CLIENTS",
            Self::Load => "LOAD",
            Self::Link => "LINK",
        }
    }
}

pub(super) type Finding = (State, Cause, String);

pub(super) fn judge(
    service: &ServiceReport,
    daemon: &Report,
    has_directory: bool,
    load: Vec<Finding>,
) -> (State, Vec<Problem>) {
    let mut findings = match network(daemon, has_directory) {
        Some(text) => vec![(State::Down, Cause::Network, text)],
        None => publication(service),
    };
    let are_all_failing = service.backends.iter().all(|backend| backend.error.is_some());
    for backend in &service.backends {
        let Some(error) = &backend.error else { continue };
        let text = format!("port {} cannot reach {}: {error}", backend.port, backend.target);
        let state = if are_all_failing { State::Down } else { State::Degraded };
        findings.push((state, Cause::Backend, text));
    }
    if service.authorized_clients == Some(0) {
        let text = "it is private, and authorized_clients has no usable key".into();
        findings.push((State::Down, Cause::Clients, text));
    }
    findings.extend(guards(daemon));
    findings.extend(load);
    findings.sort_by_key(|(state, ..)| std::cmp::Reverse(*state));
    let state = findings.first().map_or(State::Reachable, |(state, ..)| *state);
    (state, findings.into_iter().map(|(_, cause, text)| Problem { cause, text }).collect())
}

fn guards(daemon: &Report) -> impl Iterator<Item = Finding> {
    let refusing = (daemon.refusing_guards > 0).then(|| {
        let count = daemon.refusing_guards;
        format!("circuits keep being refused by {count} of its guards; see the log")
    });
    let paced = daemon.paced_seconds.map(|seconds| {
        format!(
            "a guard may still count a dropped link, so circuits are paced for {seconds} s more"
        )
    });
    refusing.into_iter().chain(paced).map(|text| (State::Degraded, Cause::Network, text))
}

fn network(daemon: &Report, has_directory: bool) -> Option<String> {
    match daemon.bootstrapped_percent {
        _ if daemon.network_disabled => Some("DisableNetwork is set".into()),
        _ if has_directory => None,
        100 => Some("the consensus has expired; check the connection and the clock".into()),
        percent => Some(format!("the daemon is joining the network ({percent}%)")),
    }
}

fn publication(service: &ServiceReport) -> Vec<Finding> {
    let points = service.introduction_points;
    let mut findings = Vec::new();
    if points.have == 0 {
        return vec![(
            State::Down,
            Cause::IntroductionPoints,
            "no introduction point is up".into(),
        )];
    }
    if points.have < points.want {
        let text = format!("{points} introduction points are up");
        findings.push((State::Degraded, Cause::IntroductionPoints, text));
    }
    // On the public network some directory is often away, and visitors just ask the next.
    let is_short = |held: &&Count| held.have * 4 < held.want * 3;
    let finding = match service.directories.split_first() {
        None | Some((Count { have: 0, .. }, _)) => {
            Some((State::Down, "no directory holds its descriptor".into()))
        }
        Some((held, _)) if is_short(&held) => {
            Some((State::Degraded, format!("{held} directories hold its descriptor")))
        }
        Some((_, others)) => others.iter().find(is_short).map(|held| {
            (State::Degraded, format!("{held} directories hold its other period's descriptor"))
        }),
    };
    findings.extend(finding.map(|(state, text)| (state, Cause::Directories, text)));
    findings
}

#[cfg(test)]
mod tests {
    use super::Cause::*;
    use super::State::*;
    use super::*;
    use crate::status::BackendReport;

    fn verdict(spoil: impl FnOnce(&mut ServiceReport)) -> (State, Vec<Cause>) {
        let mut service = ServiceReport {
            introduction_points: Count { have: 3, want: 3 },
            directories: vec![Count { have: 8, want: 8 }; 2],
            backends: vec![BackendReport::default(); 2],
            ..ServiceReport::default()
        };
        spoil(&mut service);
        let (state, problems) = judge(&service, &Report::default(), true, Vec::new());
        (state, problems.iter().map(|problem| problem.cause).collect())
    }

    #[test]
    fn guards_that_refuse_or_are_paced_degrade_a_service() {
        let daemon = Report { refusing_guards: 1, paced_seconds: Some(90), ..Report::default() };
        let (_, problems) = judge(&ServiceReport::default(), &daemon, true, Vec::new());
        let of_network: Vec<_> = problems.iter().filter(|it| it.cause == Network).collect();
        assert!(of_network[0].text.contains("refused by 1") && of_network[1].text.contains("90 s"));
        assert_eq!(guards(&Report::default()).count(), 0);
    }

    #[test]
    fn each_fault_has_its_state_and_the_worst_comes_first() {
        let refuse = |backend: &mut BackendReport| backend.error = Some("refused".into());
        assert_eq!(verdict(|_| {}), (Reachable, vec![]));
        assert_eq!(verdict(|s| s.directories[0].have = 6), (Reachable, vec![]));
        assert_eq!(verdict(|s| s.directories[0].have = 5), (Degraded, vec![Directories]));
        assert_eq!(verdict(|s| s.directories[1].have = 0), (Degraded, vec![Directories]));
        assert_eq!(verdict(|s| s.directories[0].have = 0), (Down, vec![Directories]));
        assert_eq!(verdict(|s| s.directories.clear()), (Down, vec![Directories]));
        assert_eq!(
            verdict(|s| s.introduction_points.have = 2),
            (Degraded, vec![IntroductionPoints])
        );
        assert_eq!(verdict(|s| s.introduction_points.have = 0), (Down, vec![IntroductionPoints]));
        assert_eq!(verdict(|s| refuse(&mut s.backends[1])), (Degraded, vec![Backend]));
        assert_eq!(verdict(|s| s.backends.iter_mut().for_each(refuse)), (Down, vec![Backend; 2]));
        let closed = |service: &mut ServiceReport| {
            service.introduction_points.have = 1;
            service.authorized_clients = Some(0);
        };
        assert_eq!(verdict(closed), (Down, vec![Clients, IntroductionPoints]));
    }
}
