//! The statistics of one series.

/// A column of the table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Statistic {
    Minimum,
    FirstQuartile,
    Median,
    Mean,
    ThirdQuartile,
    Ninetieth,
    Maximum,
    Deviation,
}

impl Statistic {
    /// The columns, in order.
    pub const ALL: [Self; 8] = [
        Self::Minimum,
        Self::FirstQuartile,
        Self::Median,
        Self::Mean,
        Self::ThirdQuartile,
        Self::Ninetieth,
        Self::Maximum,
        Self::Deviation,
    ];

    /// Its heading in a table for people.
    pub fn heading(self) -> &'static str {
        ["Min.", "1st Qu.", "Median", "Mean", "3rd Qu.", "90%", "Max.", "StdDev"][self as usize]
    }

    /// Its name in CSV and JSON.
    pub fn key(self) -> &'static str {
        ["min", "q1", "median", "mean", "q3", "p90", "max", "stddev"][self as usize]
    }
}

/// The statistics of at least one number. Quantiles are interpolated and the deviation is a
/// sample's, as in R.
#[derive(Clone, Debug)]
pub struct Summary(Vec<f64>);

impl Summary {
    /// Returns `None` if there are no values.
    pub fn of(mut values: Vec<f64>) -> Option<Self> {
        values.sort_unstable_by(f64::total_cmp);
        (!values.is_empty()).then_some(Self(values))
    }

    /// One statistic, in the unit of the values.
    pub fn get(&self, statistic: Statistic) -> f64 {
        let count = self.0.len() as f64;
        match statistic {
            Statistic::Minimum => self.quantile(0.0),
            Statistic::FirstQuartile => self.quantile(0.25),
            Statistic::Median => self.quantile(0.5),
            Statistic::ThirdQuartile => self.quantile(0.75),
            Statistic::Ninetieth => self.quantile(0.9),
            Statistic::Maximum => self.quantile(1.0),
            Statistic::Mean => self.0.iter().sum::<f64>() / count,
            Statistic::Deviation => {
                let mean = self.get(Statistic::Mean);
                let squares: f64 = self.0.iter().map(|value| (value - mean).powi(2)).sum();
                (squares / (count - 1.0).max(1.0)).sqrt()
            }
        }
    }

    fn quantile(&self, share: f64) -> f64 {
        let place = share * (self.0.len() - 1) as f64;
        let below = self.0[place.floor() as usize];
        let above = self.0[place.ceil() as usize];
        below + (above - below) * place.fract()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn all(values: &[f64]) -> [f64; 8] {
        let summary = Summary::of(values.to_vec()).unwrap();
        Statistic::ALL.map(|statistic| (summary.get(statistic) * 1e4).round() / 1e4)
    }

    #[test]
    fn the_statistics_are_the_known_ones_and_keep_outliers() {
        // From Python's statistics.quantiles(method="inclusive"), mean and stdev.
        assert_eq!(
            all(&[7.0, 1.0, 1000.0, 4.0, 2.0, 11.0]),
            [1.0, 2.5, 5.5, 170.8333, 10.0, 505.5, 1000.0, 406.2233]
        );
    }

    #[test]
    fn one_value_is_every_statistic_and_none_has_no_summary() {
        assert_eq!(all(&[3.0]), [3.0, 3.0, 3.0, 3.0, 3.0, 3.0, 3.0, 0.0]);
        assert!(Summary::of(Vec::new()).is_none());
    }
}
