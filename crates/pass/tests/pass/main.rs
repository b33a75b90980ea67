//! Onion Pass through its public interface: each defence, with the attack that it stops.

#![cfg(test)]

mod issuing;
mod known_answers;
mod parsers;
mod parties;
mod redeeming;
mod rotating;
mod wallet;
