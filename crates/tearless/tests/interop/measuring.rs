//! The probe, and the latency experiments.
