//! What must hold of a circuit's streams at any time, for the fuzzer to check.

use super::*;

impl Streams {
    /// Whether this is the end that opens them.
    pub(in crate::circuit) fn opens(&self) -> bool {
        self.accepts == Accepts::Nothing
    }

    pub(in crate::circuit) fn audit(&self, now: Instant) {
        let held = |stream: &Stream| stream.inbound.len() + stream.outbound.len();
        assert_eq!(self.buffered, self.all.values().map(|stream| held(stream)).sum::<usize>());
        let in_use = self.all.values().filter(|stream| stream.released.is_none());
        assert!(self.in_use == in_use.count() && self.in_use <= MAX_IN_USE);
        assert_eq!(self.paced.is_empty(), self.paced_until.is_none());
        for (id, stream) in &self.all {
            assert!(stream.outbound.len() <= OUTBOUND_BYTES);
            assert!(stream.end.is_none() || stream.outbound.is_empty(), "data would follow END");
            if let StreamFlow::Windows { .. } = stream.flow {
                assert!(stream.inbound.len() <= 500 * 498, "it holds more than its window");
            }
            if let Some(until) = stream.released {
                assert!(held(stream) == 0 && self.half_closed.contains(&(until, *id)), "it leaks");
            }
            if !stream.outbound.is_empty() && !matches!(stream.flow.permit(now), Permit::Blocked) {
                assert!(self.turns.contains(id) || self.paced.contains(id), "it has stalled");
            }
            let has_finished = stream.finishing.is_some() && stream.outbound.is_empty();
            assert!(!has_finished || stream.end.is_some(), "its END is lost");
        }
    }
}
