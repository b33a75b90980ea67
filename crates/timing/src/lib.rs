//! The measured times that `tearless probe` and the lab both report.
//!
//! [`steps`] turns a client's events into the steps of a visit. A [`Series`] holds the samples of
//! one time, and [`table`] and [`waterfall`] show them in a terminal. The statistics are those of
//! "Tor Hidden Service Performance Analysis" by Dingledine, Loesing, Murdoch and Wilms, with the
//! 90th percentile added. Unlike the paper's, they keep outliers.

mod series;
pub mod steps;
mod summary;
pub mod text;

pub use series::{Sample, Series, Span, rounded, seconds};
pub use summary::{Statistic, Summary};
pub use text::{table, waterfall};
