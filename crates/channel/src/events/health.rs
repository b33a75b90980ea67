//! What visitors to a service would find, as far as the service can tell, and why
//! (`docs/reference/monitoring.md`).

use std::fmt;

use serde::{Deserialize, Serialize};

/// A service's state, and the reasons for it. It names no onion address.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Health {
    /// The state that its worst problem puts it in.
    pub state: State,
    /// Why it is not simply reachable, the worst first.
    pub problems: Vec<Problem>,
}

/// What a visitor would find. The worst is the greatest.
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
pub enum Cause {
    /// The consensus, the guards, or the circuits to rendezvous points.
    Network,
    /// Too few introduction points are up.
    IntroductionPoints,
    /// Too few directories hold the descriptor.
    Directories,
    /// A local server does not answer.
    Backend,
    /// The service is private, and authorises nobody.
    Clients,
    /// It has more requests or streams than it can serve.
    Load,
    /// Requests come faster than its link to the guard can carry them.
    Link,
    /// Its delegation ends soon, has ended, or does not suit the network.
    Delegation,
    /// It takes no new visitors, and is about to stop.
    Draining,
    /// It cannot use the store of its cluster.
    Store,
}

/// One thing that is wrong with a service.
#[derive(Clone, Debug, Deserialize, Serialize, PartialEq, Eq)]
pub struct Problem {
    /// What it is with.
    pub cause: Cause,
    /// The problem in words, for the operator.
    pub text: String,
}

impl Health {
    /// The cause of each problem.
    pub fn causes(&self) -> Vec<Cause> {
        self.problems.iter().map(|problem| problem.cause).collect()
    }

    /// All of its problems in words.
    pub fn summary(&self) -> String {
        let texts: Vec<_> = self.problems.iter().map(|problem| problem.text.as_str()).collect();
        texts.join("; ")
    }
}

/// The state, and any problems after a colon.
impl fmt::Display for Health {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let colon = if self.problems.is_empty() { "" } else { ": " };
        write!(f, "{}{colon}{}", self.state, self.summary())
    }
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
