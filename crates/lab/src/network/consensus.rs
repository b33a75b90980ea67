//! The few facts that the lab reads from a consensus
//! (<https://spec.torproject.org/dir-spec/consensus-formats.html>). It checks no signature.

use std::time::UNIX_EPOCH;

use data_encoding::BASE64_NOPAD;

/// What a node needs to be fit for every position but the exit.
const WANTED_FLAGS: [&str; 7] = ["Fast", "Guard", "HSDir", "Running", "Stable", "V2Dir", "Valid"];

/// The text of a consensus or a vote.
#[derive(Clone, Debug)]
pub struct Consensus(String);

impl From<String> for Consensus {
    fn from(text: String) -> Self {
        Self(text)
    }
}

impl Consensus {
    /// What follows `keyword` on each line that starts with it.
    pub fn values<'a>(&'a self, keyword: &'a str) -> impl Iterator<Item = &'a str> {
        self.0.lines().filter_map(move |line| line.strip_prefix(keyword)?.strip_prefix(' '))
    }

    /// The nickname of the relay whose RSA identity has the digest `rsa`.
    pub fn nickname(&self, rsa: &[u8; 20]) -> Option<&str> {
        let identity = BASE64_NOPAD.encode(rsa);
        let mut entries = self.values("r").filter_map(|entry| entry.split_once(' '));
        entries.find(|(_, rest)| rest.starts_with(&identity)).map(|(nickname, _)| nickname)
    }

    /// The flags of the relay called `nickname`, if it is listed.
    pub fn flags(&self, nickname: &str) -> Option<Vec<&str>> {
        let (_, entry) = self.0.split_once(&format!("\nr {nickname} "))?;
        let mut lines = entry.lines().map(|line| line.split(' ').collect::<Vec<_>>());
        lines.find_map(|words| Some(words.strip_prefix(&["s"])?.to_vec()))
    }

    /// The number of the onion service time period, as tor counts it on a test network.
    pub fn time_period(&self) -> Option<u64> {
        let valid_after = self.time("valid-after")?;
        let interval = self.time("fresh-until")?.checked_sub(valid_after)?;
        (valid_after / 60).checked_sub(12 * interval / 60)?.checked_div(24 * interval / 60)
    }

    fn time(&self, keyword: &str) -> Option<u64> {
        let time = humantime::parse_rfc3339_weak(self.values(keyword).next()?).ok()?;
        Some(time.duration_since(UNIX_EPOCH).ok()?.as_secs())
    }

    /// Whether it has both shared random values, and lists `nodes` nodes fit for use.
    pub(super) fn is_complete(&self, nodes: usize) -> bool {
        let fit = |flags: &&str| WANTED_FLAGS.iter().all(|f| flags.split(' ').any(|has| has == *f));
        self.values("s").filter(fit).count() == nodes
            && self.values("shared-rand-previous-value").next().is_some()
            && self.values("shared-rand-current-value").next().is_some()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hourly_votes_give_the_period_numbers_of_the_specification() {
        let period = |from: &str, until: &str| {
            Consensus(format!("valid-after 2016-04-13 {from}\nfresh-until 2016-04-13 {until}\n"))
                .time_period()
        };
        assert_eq!(period("11:00:00", "12:00:00"), Some(16903));
        assert_eq!(period("12:00:00", "13:00:00"), Some(16904));
    }
}
