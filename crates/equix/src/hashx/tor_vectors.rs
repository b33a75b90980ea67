//! Programs and hashes from tor's HashX, on every code path.

use serde_json::Value;

use super::program::{Instruction, Opcode, Program};
use super::{HashX, generator, keys, stream};
use crate::tor_vectors::{bytes, for_each_vector};

fn integer(value: &Value) -> u64 {
    u64::from_str_radix(value.as_str().unwrap(), 16).unwrap()
}

fn assert_matches(function: Option<HashX>, vector: &Value) {
    assert_eq!(function.is_some(), vector["accepted"]);
    let Some(function) = function else { return };
    let hashes = vector["hashes"].as_array().unwrap();
    for hash in hashes {
        assert_eq!(function.hash(integer(&hash["input"]))[..], bytes(&hash["output"]));
    }
    // Side by side, where the lanes branch in different places.
    let in_lane = |lane: usize| &hashes[lane % hashes.len()];
    let outputs =
        function.hash_lanes(&std::array::from_fn(|lane| integer(&in_lane(lane)["input"])));
    for (lane, output) in outputs.into_iter().enumerate() {
        assert_eq!(output.to_le_bytes(), bytes(&in_lane(lane)["output"])[..8]);
    }
}

#[test]
#[ignore = "needs the reference data"]
fn seeds_are_refused_or_hash_as_in_tor() {
    for_each_vector("hashx.json", "seeds", |path, vector| {
        assert_matches(HashX::on(path, &bytes(&vector["seed"])).ok(), vector);
    });
}

/// Clearing most bits of the stream makes zero constants and equal labels common.
#[test]
#[ignore = "needs the reference data"]
fn the_rarest_draws_are_handled_as_in_tor() {
    for_each_vector("hashx.json", "masked_stream", |path, vector| {
        let (generator_key, key) = keys(&bytes(&vector["seed"]));
        let mask = integer(&vector["block_mask"]);
        let program = generator::generate(|first, window| {
            stream::fill(path, &generator_key, first, window);
            for [high, low] in window {
                *high &= (mask >> 32) as u32;
                *low &= mask as u32;
            }
        });
        assert_matches(program.map(|program| HashX { path, key, program }), vector);
    });
}

fn listing(program: &Program) -> Vec<String> {
    let line = |&Instruction { opcode, destination: d, source: s, constant: k }| match opcode {
        Opcode::Multiply => format!("MUL r{d} r{s}"),
        Opcode::UnsignedHigh => format!("UMULH r{d} r{s}"),
        Opcode::SignedHigh => format!("SMULH r{d} r{s}"),
        Opcode::Subtract => format!("SUB r{d} r{s}"),
        Opcode::AddShifted => format!("ADDSH r{d} r{s} {k}"),
        Opcode::Xor => format!("XOR r{d} r{s}"),
        Opcode::Rotate => format!("ROR r{d} {k}"),
        Opcode::AddConstant => format!("ADDC r{d} {k:#010x}"),
        Opcode::XorConstant => format!("XORC r{d} {k:#010x}"),
    };
    let mut lines = Vec::new();
    for segment in program {
        lines.extend(segment.head().iter().map(line));
        lines.push("TARGET".into());
        lines.extend(segment.body().iter().map(line));
        lines.push(format!("BRANCH {:#010x}", segment.branch_mask));
        lines.extend(segment.tail().iter().map(line));
    }
    lines
}

#[test]
#[ignore = "needs the reference data"]
fn programs_match_instruction_for_instruction() {
    for_each_vector("hashx.json", "listings", |path, vector| {
        let function = HashX::on(path, &bytes(&vector["seed"])).unwrap();
        assert_eq!(listing(&function.program), vector["program"].as_array().unwrap()[..]);
    });
}
