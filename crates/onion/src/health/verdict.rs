//! The rules that say whether a service is reachable, degraded or down
//! (`docs/reference/monitoring.md`).

use std::cmp::Reverse;
use std::time::Duration;

use tearless_channel::events::{Cause, Health, Problem, State};
use tearless_service::{Count, MemberHealth, Status, TermStage};

/// What all of an instance's services depend on.
pub(super) struct NetworkState {
    pub(super) is_offline: bool,
    /// Why no relay can be reached.
    pub(super) outage: Option<&'static str>,
    pub(super) has_directory: bool,
    pub(super) bootstrapped_percent: u8,
    /// Why the options that choose relays leave no path.
    pub(super) obstacle: Option<&'static str>,
    /// Whether `StrictNodes` is set.
    pub(super) is_strict: bool,
    pub(super) refusing_guards: usize,
    /// How long circuits will yet be paced, if that holds any back.
    pub(super) paced_for: Option<Duration>,
}

/// A problem, and the state that it alone would put the service in.
pub(super) struct Finding {
    state: State,
    pub(super) problem: Problem,
}

impl Finding {
    fn new(state: State, cause: Cause, text: impl Into<String>) -> Self {
        Self { state, problem: Problem { cause, text: text.into() } }
    }

    pub(super) fn degraded(cause: Cause, text: impl Into<String>) -> Self {
        Self::new(State::Degraded, cause, text)
    }

    fn down(cause: Cause, text: impl Into<String>) -> Self {
        Self::new(State::Down, cause, text)
    }
}

/// `load` is what the service's recent losses show.
pub(super) fn judge(
    network: &NetworkState,
    status: &Status,
    admits_nobody: bool,
    load: Vec<Finding>,
) -> Health {
    // Without the network there is nothing to say about publication.
    let mut findings = match why_unconnected(network, status) {
        _ if status.is_draining => {
            vec![Finding::down(Cause::Draining, "it is draining, and takes no new visitors")]
        }
        Some(text) => vec![Finding::down(Cause::Network, text)],
        None if network.is_strict && status.directories.first().is_some_and(|it| it.want == 0) => {
            let text = "ExcludeNodes has every directory of its descriptor, and StrictNodes is set";
            vec![Finding::down(Cause::Directories, text)]
        }
        None => publication(status),
    };
    // This comes first among its equals, since it explains why directories hold nothing.
    findings.splice(..0, delegation(status));
    findings.extend(backends(status));
    if admits_nobody {
        let text = "it is private, and authorized_clients has no usable key";
        findings.push(Finding::down(Cause::Clients, text));
    }
    if let Some(cause) = status.cluster.as_ref().and_then(|cluster| cluster.store_error.as_ref()) {
        let text = format!("the cluster's store cannot be used: {cause}");
        findings.push(Finding::degraded(Cause::Store, text));
    }
    let mut members = status.cluster.iter().flat_map(|cluster| &cluster.members);
    if members.any(|member| member.health == MemberHealth::Mismatched) {
        // Whichever machine publishes next would put its own list in force, and undo a revocation.
        let text = "the cluster's machines differ in their authorised clients or their defences; \
                    give them all the same, and reload";
        findings.push(Finding::degraded(Cause::Clients, text));
    }
    findings.extend(guards(network));
    findings.extend(load);
    findings.sort_by_key(|finding| Reverse(finding.state));
    Health {
        state: findings.first().map_or(State::Reachable, |worst| worst.state),
        problems: findings.into_iter().map(|finding| finding.problem).collect(),
    }
}

fn why_unconnected(network: &NetworkState, status: &Status) -> Option<String> {
    match network.bootstrapped_percent {
        _ if network.is_offline => Some("DisableNetwork is set".into()),
        _ if network.obstacle.is_some() => {
            network.obstacle.map(|cause| format!("no circuit can be built: {cause}"))
        }
        // Without padding, the links of introduction points that work can be silent.
        _ if network.outage.is_some() && status.introduction_points.have == 0 => {
            network.outage.map(|cause| format!("no relay can be reached: {cause}"))
        }
        _ if network.has_directory => None,
        100 => Some("the consensus has expired; check the connection and the clock".into()),
        percent => Some(format!("the daemon is joining the network ({percent}%)")),
    }
}

fn publication(status: &Status) -> Vec<Finding> {
    let Count { have, want } = status.introduction_points;
    if have == 0 {
        return vec![Finding::down(Cause::IntroductionPoints, "no introduction point is up")];
    }
    let mut findings = Vec::new();
    if have < want {
        let text = format!("{have} of {want} introduction points are up");
        findings.push(Finding::degraded(Cause::IntroductionPoints, text));
    }
    findings.extend(directories(&status.directories));
    findings
}

/// `periods` has the current time period first.
fn directories(periods: &[Count]) -> Option<Finding> {
    if periods.first().is_none_or(|current| current.have == 0) {
        return Some(Finding::down(Cause::Directories, "no directory holds its descriptor"));
    }
    // On the public network some directory is often away, and visitors just ask the next.
    let short = periods.iter().position(|held| held.have * 4 < held.want * 3)?;
    let Count { have, want } = periods[short];
    let descriptor = if short == 0 { "its descriptor" } else { "its other period's descriptor" };
    let text = format!("{have} of {want} directories hold {descriptor}");
    Some(Finding::degraded(Cause::Directories, text))
}

fn delegation(status: &Status) -> Option<Finding> {
    let term = status.delegation?;
    let state = match term.stage {
        TermStage::Valid => return None,
        TermStage::Ending => State::Degraded,
        TermStage::Ended | TermStage::Unsuited => State::Down,
    };
    Some(Finding::new(state, Cause::Delegation, term.to_string()))
}

fn backends(status: &Status) -> Vec<Finding> {
    let are_all_failing = status.backends.iter().all(|(_, _, error)| error.is_some());
    let state = if are_all_failing { State::Down } else { State::Degraded };
    let mut findings = Vec::new();
    for (port, backend, error) in &status.backends {
        if let Some(error) = error {
            let text = format!("port {port} cannot reach {backend}: {error}");
            findings.push(Finding::new(state, Cause::Backend, text));
        }
    }
    findings
}

fn guards(network: &NetworkState) -> Vec<Finding> {
    let mut findings = Vec::new();
    if let count @ 1.. = network.refusing_guards {
        let text = format!("circuits keep being refused by {count} of its guards; see the log");
        findings.push(Finding::degraded(Cause::Network, text));
    }
    if let Some(left) = network.paced_for {
        let text = format!(
            "a guard may still count a dropped link, so circuits are paced for {} s more",
            left.as_secs()
        );
        findings.push(Finding::degraded(Cause::Network, text));
    }
    findings
}

#[cfg(test)]
mod tests {
    use tearless_service::Backend;

    use super::Cause::*;
    use super::State::*;
    use super::*;

    const CONNECTED: NetworkState = NetworkState {
        is_offline: false,
        outage: None,
        has_directory: true,
        bootstrapped_percent: 100,
        obstacle: None,
        is_strict: false,
        refusing_guards: 0,
        paced_for: None,
    };

    fn sound() -> Status {
        let mut status = Status::default();
        status.introduction_points = Count { have: 3, want: 3 };
        status.directories = vec![Count { have: 8, want: 8 }; 2];
        status.backends = vec![(80, Backend::Accept, None); 2];
        status
    }

    fn verdict(spoil: impl FnOnce(&mut Status)) -> (State, Vec<Cause>) {
        let mut status = sound();
        spoil(&mut status);
        let health = judge(&CONNECTED, &status, false, Vec::new());
        (health.state, health.causes())
    }

    #[test]
    fn guards_that_refuse_or_are_paced_degrade_a_service() {
        let paced_for = Some(Duration::from_secs(90));
        let network = NetworkState { refusing_guards: 1, paced_for, ..CONNECTED };
        let health = judge(&network, &sound(), false, Vec::new());
        assert_eq!((health.state, health.causes()), (Degraded, vec![Network; 2]));
        assert!(health.summary().contains("refused by 1") && health.summary().contains("90 s"));
    }

    #[test]
    fn each_fault_has_its_state() {
        let fail = |status: &mut Status, count| {
            for (_, _, error) in status.backends.iter_mut().take(count) {
                *error = Some("refused".into());
            }
        };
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
        assert_eq!(verdict(|s| fail(s, 1)), (Degraded, vec![Cause::Backend]));
        assert_eq!(verdict(|s| fail(s, 2)), (Down, vec![Cause::Backend; 2]));
    }

    #[test]
    fn the_worst_problem_comes_first() {
        let mut status = sound();
        status.introduction_points.have = 1;
        let health = judge(&CONNECTED, &status, true, Vec::new());
        assert_eq!((health.state, health.causes()), (Down, vec![Clients, IntroductionPoints]));
    }
}
