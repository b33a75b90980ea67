//! A HashX program.
//!
//! Every program that the generator accepts has the same shape: 16 segments, each with one branch.
//! So the branch and its target are not instructions here, but places in a segment.

pub(super) const SEGMENTS: usize = 16;
pub(super) type Program = [Segment; SEGMENTS];

/// ```text
/// M | M x x  M x x  M x x  W x  M x x  M | M x x  W x  M x x  M x x  M x x
///   ^ target                             ^ branch
/// ```
///
/// `M` is a multiplication, `W` a wide one, and `x` anything else.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Segment {
    pub(super) instructions: [Instruction; 30],
    /// The branch is taken if the tested product has none of these four bits, and if this input has
    /// not taken a branch before.
    pub(super) branch_mask: u32,
}

impl Segment {
    const TARGET: usize = 1;
    const TESTED: usize = 10;
    const BRANCH: usize = 16;

    /// What comes before the branch's target.
    pub(super) fn head(&self) -> &[Instruction] {
        &self.instructions[..Self::TARGET]
    }

    /// What a taken branch runs a second time.
    pub(super) fn body(&self) -> &[Instruction] {
        &self.instructions[Self::TARGET..Self::BRANCH]
    }

    /// The body, cut after the wide multiplication whose result the branch tests.
    pub(super) fn split_body(&self) -> (&[Instruction], &[Instruction]) {
        self.body().split_at(Self::TESTED + 1 - Self::TARGET)
    }

    /// The register that holds that result at the cut.
    pub(super) fn tested_register(&self) -> u8 {
        self.instructions[Self::TESTED].destination
    }

    /// What comes after the branch.
    pub(super) fn tail(&self) -> &[Instruction] {
        &self.instructions[Self::BRANCH..]
    }
}

/// Registers are numbered 0 to 7. A field that the opcode does not use is 0.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Instruction {
    pub(super) opcode: Opcode,
    pub(super) destination: u8,
    pub(super) source: u8,
    pub(super) constant: u32,
}

/// `D` is the destination, `S` the source and `k` the constant.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Opcode {
    /// `D *= S`
    #[default]
    Multiply,
    /// `D` becomes the high half of the unsigned product `D * S`.
    UnsignedHigh,
    /// `D` becomes the high half of the signed product `D * S`.
    SignedHigh,
    /// `D -= S`
    Subtract,
    /// `D += S << k`, with `k` from 0 to 3.
    AddShifted,
    /// `D ^= S`
    Xor,
    /// `D` is rotated right by `k`, from 1 to 63.
    Rotate,
    /// `D += k`, sign-extended.
    AddConstant,
    /// `D ^= k`, sign-extended.
    XorConstant,
}

impl Instruction {
    pub(super) fn extended_constant(&self) -> u64 {
        self.constant as i32 as u64
    }
}
