//! POLYVAL's field (<https://www.rfc-editor.org/rfc/rfc8452#section-3>), with one element in each
//! lane. A product is `a * b / x^128`. Carry-less multiplication is the scarcest instruction, so
//! each choice here spends others to save it.

use super::{Cpu, Single, Vector};

/// The terms x^127 + x^126 + x^121 of the modulus, divided by x^64.
pub(in crate::uiv) const MODULUS_MIDDLE: u64 = 0xC2 << 56;

#[inline(always)]
fn modulus_multiple<V: Vector>(value: V) -> V {
    value.multiply_low(Cpu::of(value).constant(MODULUS_MIDDLE.into()))
}

/// Divides by x^64, by first adding the multiple of the modulus that clears the low half.
#[inline(always)]
pub(in crate::uiv) fn fold<V: Vector>(value: V) -> V {
    value.swap_halves() ^ modulus_multiple(value)
}

/// In characteristic 2 the middle terms of a square cancel.
#[inline(always)]
pub(in crate::uiv) fn square<V: Vector>(value: V) -> V {
    let folded = fold(value.multiply_low(value));
    (value.multiply_high(value) ^ folded.swap_halves()).pin() ^ modulus_multiple(folded)
}

/// Prepares `factor` for [`multiply_prepared`]: the low halves of it and of its fold, and then
/// their high halves.
#[inline(always)]
pub(super) fn prepare<S: Single>(factor: S) -> [S; 2] {
    fold(factor).transpose(factor)
}

/// This takes as many multiplications as a reduced [`Product`] but one fold fewer, and so is done
/// sooner.
#[inline(always)]
pub(super) fn multiply_prepared<V: Vector>(value: V, [lows, highs]: [V; 2]) -> Sum<V> {
    let low = (value.multiply_low(lows) ^ value.multiply_high(lows)).pin();
    let high = (value.multiply_low(highs) ^ value.multiply_high(highs)).pin();
    Sum { early: (high ^ low.swap_halves()).pin(), late: modulus_multiple(low) }
}

#[inline(always)]
pub(super) fn sum_halves<V: Vector>(value: V) -> V {
    value ^ value.swap_halves()
}

/// A result short of its last addition, so that other addends need not wait for all of it.
#[derive(Clone, Copy)]
pub(super) struct Sum<V> {
    pub(super) early: V,
    pub(super) late: V,
}

impl<V: Vector> Sum<V> {
    #[inline(always)]
    pub(super) fn total(self) -> V {
        self.early ^ self.late
    }
}

/// A sum of unreduced products, from three multiplications each instead of four (Karatsuba).
#[derive(Clone, Copy)]
pub(super) struct Product<V> {
    low: V,
    sums: V,
    high: V,
}

impl<V: Vector> Product<V> {
    /// Each factor comes with a vector whose low half is the sum of its halves.
    #[inline(always)]
    pub(super) fn new([a, a_sum]: [V; 2], [b, b_sum]: [V; 2]) -> Self {
        Self { low: a.multiply_low(b), high: a.multiply_high(b), sums: a_sum.multiply_low(b_sum) }
    }

    /// Two products. Each side has the low halves of its two factors, their high halves, and the sum
    /// of those.
    #[inline(always)]
    pub(super) fn pair(a: [V; 3], b: [V; 3]) -> [Self; 2] {
        let ([a_lows, a_highs, a_sums], [b_lows, b_highs, b_sums]) = (a, b);
        let first = Self {
            low: a_lows.multiply_low(b_lows),
            high: a_highs.multiply_low(b_highs),
            sums: a_sums.multiply_low(b_sums),
        };
        let second = Self {
            low: a_lows.multiply_high(b_lows),
            high: a_highs.multiply_high(b_highs),
            sums: a_sums.multiply_high(b_sums),
        };
        [first, second]
    }

    #[inline(always)]
    pub(super) fn add(self, other: Self) -> Self {
        Self {
            low: (self.low ^ other.low).pin(),
            high: (self.high ^ other.high).pin(),
            sums: (self.sums ^ other.sums).pin(),
        }
    }

    /// The term at x^64, with the one below it folded in.
    #[inline(always)]
    fn middle(self) -> V {
        let from_low = (sum_halves(self.low) ^ self.high).pin();
        (from_low ^ self.sums).pin() ^ modulus_multiple(self.low)
    }

    #[inline(always)]
    pub(super) fn reduce(self) -> V {
        let middle = self.middle();
        (self.high ^ middle.swap_halves()).pin() ^ modulus_multiple(middle)
    }

    /// The sum over all lanes, in every lane, plus `addend`.
    #[inline(always)]
    pub(super) fn reduce_lanes(self, addend: V) -> Sum<V> {
        let middle = self.middle().sum_lanes();
        let late = modulus_multiple(middle);
        let high = (self.high.sum_lanes() ^ addend).pin();
        Sum { early: (high ^ middle.swap_halves()).pin(), late }
    }
}
