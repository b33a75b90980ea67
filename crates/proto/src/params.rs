//! The network's tunable numbers (param-spec).

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

/// The `params` line of a consensus.
#[derive(Clone, Debug, Default)]
pub struct Params(BTreeMap<String, i32>);

impl Params {
    /// The parameter's value, or `default` if it has none, clamped to `range`.
    pub fn get(&self, name: &str, default: u32, range: RangeInclusive<u32>) -> u32 {
        let value = self.0.get(name).map_or(default, |&value| u32::try_from(value).unwrap_or(0));
        value.clamp(*range.start(), *range.end())
    }
}

impl<S: Into<String>> FromIterator<(S, i32)> for Params {
    fn from_iter<I: IntoIterator<Item = (S, i32)>>(pairs: I) -> Self {
        Self(pairs.into_iter().map(|(name, value)| (name.into(), value)).collect())
    }
}
