//! POLYVAL over the tweak and the right part, in steps, so that other work can go between them.
//! `H` is the hash key.

use std::ops::Range;

use zeroize::Zeroize;

use super::field::{Product, Sum, square, sum_halves};
use super::{Cpu, Single, Vector};
use crate::uiv::{BLOCK_LEN, RIGHT_LEN, Right};

const TWEAK_LEN: usize = BLOCK_LEN + 1;
/// The blocks that are hashed. With as many powers of `H`, a hash needs one reduction.
pub(super) const ALL: usize = 32;
/// The powers for a key that hashes once. More would cost more than they save.
pub(super) const FEW: usize = 8;
/// The blocks that can be taken in pairs, since they lie whole in the right part.
const PAIRED: Range<usize> = 2..ALL - 2;

/// `H^32` down to `H^1`, in the order of the blocks that they multiply. Those not computed are zero.
/// Where blocks are taken in pairs, [`Self::complete`] rearranges those in [`PAIRED`].
#[derive(Zeroize)]
#[repr(align(32))]
pub(super) struct Powers<S: Single> {
    values: [S; ALL],
    /// Each one's [`sum_halves`].
    sums: [S; ALL],
}

/// The powers so far, lowest first, in registers. Each doubling waits for the one before, and would
/// wait longer for memory.
pub(super) struct Fresh<V>([V; FEW]);

impl<S: Single> Powers<S> {
    #[inline(always)]
    pub(super) fn filled(block: S) -> Self {
        Self { values: [block; ALL], sums: [block; ALL] }
    }

    /// Starts again with `H^2` and `H`.
    #[inline(always)]
    pub(super) fn start<V: Vector<Single = S>>(&mut self, cpu: Cpu<V>, key: S) -> Fresh<V> {
        let first = [square(key).pin(), key];
        let mut fresh = Fresh([cpu.spread(key); _]);
        for i in 0..2 / V::LANES {
            let index = 2 - (i + 1) * V::LANES;
            fresh.0[i] = gather(cpu, &first[index..]);
            self.put(ALL - 2 + index, fresh.0[i]);
        }
        fresh
    }

    /// Goes from `known` powers, which are two or four, to twice as many.
    #[inline(always)]
    pub(super) fn double<V: Vector<Single = S>>(&mut self, fresh: &mut Fresh<V>, known: usize) {
        let vectors = known / V::LANES;
        let highest = Cpu::of(fresh.0[0]).spread(fresh.0[vectors - 1].lane(0));
        let highest = [highest, sum_halves(highest)];
        for i in 0..vectors {
            let lower = fresh.0[i];
            fresh.0[vectors + i] = Product::new([lower, sum_halves(lower)], highest).reduce().pin();
            self.put(ALL - known - (i + 1) * V::LANES, fresh.0[vectors + i]);
        }
    }

    /// Goes from [`FEW`] powers to [`ALL`]. Those that are taken in pairs are left as
    /// [`Product::pair`] needs them.
    #[inline(always)]
    pub(super) fn complete<V: Vector<Single = S>>(&mut self, cpu: Cpu<V>) {
        for known in [FEW, 2 * FEW] {
            let highest = self.spread(cpu, ALL - known);
            for i in (ALL - known..ALL).step_by(V::LANES) {
                self.put(i - known, Product::new(self.get(cpu, i), highest).reduce());
            }
        }
        if V::RUN > 1 {
            for i in PAIRED.step_by(2) {
                let [lows, highs] = self.values[i].transpose(self.values[i + 1]);
                (self.values[i], self.values[i + 1], self.sums[i]) = (lows, highs, lows ^ highs);
            }
        }
    }

    /// Overwrites some powers, counted from the lowest.
    #[inline(always)]
    pub(super) fn clear<V: Vector<Single = S>>(&mut self, cpu: Cpu<V>, powers: Range<usize>) {
        // The pin keeps this from becoming a call of `memset`.
        let zero = cpu.constant(0).pin();
        for i in (ALL - powers.end..ALL - powers.start).step_by(V::LANES) {
            zero.store_lanes(&mut self.values[i..]);
            zero.store_lanes(&mut self.sums[i..]);
        }
    }

    #[inline(always)]
    fn put<V: Vector<Single = S>>(&mut self, index: usize, powers: V) {
        powers.store_lanes(&mut self.values[index..]);
        sum_halves(powers).store_lanes(&mut self.sums[index..]);
    }

    #[inline(always)]
    fn get<V: Vector<Single = S>>(&self, cpu: Cpu<V>, index: usize) -> [V; 2] {
        [gather(cpu, &self.values[index..]), gather(cpu, &self.sums[index..])]
    }

    #[inline(always)]
    fn spread<V: Vector<Single = S>>(&self, cpu: Cpu<V>, index: usize) -> [V; 2] {
        [cpu.spread(self.values[index]), cpu.spread(self.sums[index])]
    }
}

#[inline(always)]
fn gather<V: Vector>(cpu: Cpu<V>, blocks: &[V::Single]) -> V {
    V::from_lanes(
        cpu,
        #[inline(always)]
        |lane| blocks[lane],
    )
}

/// A hash under way, by Horner's rule on groups of `POWERS` blocks.
///
/// Each group but the last is multiplied by the same power in all lanes, which moves it onto the
/// first vector of the next group. Only the last group has to tell the lanes apart.
pub(super) struct Hash<V: Vector, const POWERS: usize> {
    cpu: Cpu<V>,
    previous_tag: V::Single,
    command: u8,
    /// The sum of the groups before this one.
    carried: Option<V>,
    group: Option<Product<V>>,
}

impl<V: Vector, const POWERS: usize> Hash<V, POWERS> {
    pub(super) const STEPS: usize = ALL / V::LANES;
    const GROUP: usize = POWERS / V::LANES;

    #[inline(always)]
    pub(super) fn new(cpu: Cpu<V>, previous_tag: V::Single, command: u8) -> Self {
        Self { cpu, previous_tag, command, carried: None, group: None }
    }

    /// Takes in one vector, after the steps before this one. It reads no vector of the right part
    /// past `step + 1`, or with [`FEW`] powers past the end of its group.
    #[inline(always)]
    pub(super) fn step(&mut self, powers: &Powers<V::Single>, right: &Right, step: usize) {
        // A group's first vector comes last, since it waits for the tag or for the group before.
        // Few powers may still be on their way, the highest last.
        let place = match POWERS {
            FEW => Self::GROUP - 1 - step % Self::GROUP,
            _ => (step + 1) % Self::GROUP,
        };
        let index = step - step % Self::GROUP + place;
        if V::RUN > 1 && POWERS == ALL && PAIRED.contains(&index) {
            if index % 2 == 1 {
                self.take_pair(powers, right, index - 1);
            }
            return;
        }
        let mut data = self.data(right, index);
        if let (0, Some(carried)) = (place, self.carried) {
            data = data ^ carried;
        }
        let is_last_group = step + Self::GROUP >= Self::STEPS;
        let power = ALL - POWERS + place * V::LANES;
        let power = match is_last_group {
            true => powers.get(self.cpu, power),
            false => powers.spread(self.cpu, power),
        };
        let product = Product::new([data, sum_halves(data)], power);
        let sum = match self.group {
            Some(sum) => sum.add(product),
            None => product,
        };
        self.group = Some(sum);
        if place == 0 && !is_last_group {
            self.carried = Some(sum.reduce().pin());
            self.group = None;
        }
    }

    /// Takes in two blocks from `first` on. A vector must be one block.
    #[inline(always)]
    fn take_pair(&mut self, powers: &Powers<V::Single>, right: &Right, first: usize) {
        let cpu = self.cpu;
        let [lows, highs] = V::load_halves(cpu, &right[first * BLOCK_LEN - TWEAK_LEN..]);
        let [low_powers, power_sums] = powers.spread(cpu, first);
        let [first, second] = Product::pair(
            [cpu.spread(lows), cpu.spread(highs), cpu.spread(lows ^ highs)],
            [low_powers, cpu.spread(powers.values[first + 1]), power_sums],
        );
        self.group = Some(self.group.expect("block 1 comes first").add(first).add(second));
    }

    /// The hash plus `addend`, in every lane.
    #[inline(always)]
    pub(super) fn finish(self, addend: V) -> Sum<V> {
        self.group.expect("every step has been taken").reduce_lanes(addend)
    }

    /// One vector of the previous tag, the command, the right part and the padding.
    #[inline(always)]
    fn data(&self, right: &Right, index: usize) -> V {
        let first = index * V::LANES;
        if first > 1 && first + V::LANES < ALL {
            return self.cpu.load(&right[first * BLOCK_LEN - TWEAK_LEN..]);
        }
        let cpu = self.cpu.single();
        V::from_lanes(
            self.cpu,
            #[inline(always)]
            |lane| match first + lane {
                0 => self.previous_tag,
                1 => cpu.constant(u128::from(self.command) << 120).window::<15>(cpu.load(right)),
                block if block < ALL - 1 => cpu.load(&right[block * BLOCK_LEN - TWEAK_LEN..]),
                _ => cpu.load(&right[RIGHT_LEN - BLOCK_LEN..]).window::<2>(cpu.constant(0)),
            },
        )
    }
}
