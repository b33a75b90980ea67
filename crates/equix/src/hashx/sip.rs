//! HashX's three uses of the SipHash round.
//!
//! A key serves directly as the state, without SipHash's constants or padding, so a SipHash library
//! cannot compute these.

use super::REGISTERS;

pub(super) type Key = [u64; 4];

/// One block of the generator's random stream.
#[inline(always)]
pub(super) fn block(&[k0, k1, k2, k3]: &Key, number: u64) -> u64 {
    let [a, b, c, d] = round([k0, k1, k2, k3 ^ number]);
    let [a, b, c, d] = round(two_rounds([a ^ number, b, c ^ 0xFF, d]));
    a ^ b ^ c ^ d
}

/// The registers with which the program starts.
#[inline(always)]
pub(super) fn registers(&[k0, k1, k2, k3]: &Key, input: u64) -> [u64; REGISTERS] {
    let [a, b, c, d] = two_rounds([k0, k1 ^ 0xEE, k2, k3 ^ input]);
    let [r0, r1, r2, r3] = two_rounds(two_rounds([a ^ input, b, c ^ 0xEE, d]));
    let [r4, r5, r6, r7] = two_rounds(two_rounds([r0, r1 ^ 0xDD, r2, r3]));
    [r0, r1, r2, r3, r4, r5, r6, r7]
}

/// The hash, from the registers with which the program ends.
#[inline(always)]
pub(super) fn output(&[k0, k1, k2, k3]: &Key, registers: [u64; REGISTERS]) -> [u64; 4] {
    let [r0, r1, r2, r3, r4, r5, r6, r7] = registers;
    let u = round([r0.wrapping_add(k0), r1.wrapping_add(k1), r2, r3]);
    let v = round([r4, r5, r6.wrapping_add(k2), r7.wrapping_add(k3)]);
    [u[0] ^ v[0], u[1] ^ v[1], u[2] ^ v[2], u[3] ^ v[3]]
}

#[inline(always)]
fn two_rounds(state: [u64; 4]) -> [u64; 4] {
    round(round(state))
}

#[inline(always)]
fn round([mut a, mut b, mut c, mut d]: [u64; 4]) -> [u64; 4] {
    a = a.wrapping_add(b);
    b = b.rotate_left(13) ^ a;
    c = c.wrapping_add(d);
    d = d.rotate_left(16) ^ c;
    a = a.rotate_left(32).wrapping_add(d);
    d = d.rotate_left(21) ^ a;
    c = c.wrapping_add(b);
    b = b.rotate_left(17) ^ c;
    [a, b, c.rotate_left(32), d]
}
