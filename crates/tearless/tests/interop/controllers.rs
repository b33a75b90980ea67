//! The tools that drive tor, and those that watch it.
