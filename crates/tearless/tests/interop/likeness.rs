//! Runs stock tor and Tearless through the same steps, and compares what their guards see.

mod circuits;
mod tap;
mod trace;
mod wire;
