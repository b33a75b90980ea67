//! Prometheus's text format, version 0.0.4
//! (<https://prometheus.io/docs/instrumenting/exposition_formats/>).
//!
//! It is written here because the client libraries add `_total` to a counter's name, and tor's names
//! must stay as they are.

use std::fmt::Display;

/// Names and values. A value is an onion address or a word of ours, so none needs escaping.
pub(super) type Labels<'a> = [(&'a str, &'a str)];

#[derive(Default)]
pub(super) struct Exposition {
    pub text: String,
    family: &'static str,
}

#[derive(Clone)]
pub(super) struct Histogram {
    /// Each upper bound, and how many values were within it.
    buckets: Vec<(f64, u64)>,
    sum: f64,
    count: u64,
}

impl Histogram {
    pub(super) fn new(bounds: &[f64]) -> Self {
        Self { buckets: bounds.iter().map(|&bound| (bound, 0)).collect(), sum: 0.0, count: 0 }
    }

    pub(super) fn observe(&mut self, value: f64) {
        for (bound, count) in &mut self.buckets {
            *count += u64::from(value <= *bound);
        }
        self.sum += value;
        self.count += 1;
    }
}

impl Exposition {
    /// Begins the samples called `name`, whose type follows from that name. Prometheus keeps
    /// `_count` for histograms, so tor's other series with that ending go untyped.
    pub(super) fn family(&mut self, name: &'static str, help: &str) {
        let kind = match name.rsplit('_').next() {
            Some("total") => "counter",
            Some("count") => "untyped",
            _ if name.ends_with("_age_seconds") => "gauge",
            Some("time" | "seconds") => "histogram",
            _ => "gauge",
        };
        self.text += &format!("# HELP {name} {help}\n# TYPE {name} {kind}\n");
        self.family = name;
    }

    pub(super) fn sample(&mut self, labels: &Labels<'_>, value: impl Display) {
        self.line("", labels, value);
    }

    pub(super) fn histogram(&mut self, labels: &Labels<'_>, histogram: &Histogram) {
        let finite = histogram.buckets.iter().map(|(bound, count)| (format!("{bound:.2}"), *count));
        for (bound, count) in finite.chain([("+Inf".into(), histogram.count)]) {
            self.line("_bucket", &[labels, &[("le", &*bound)]].concat(), count);
        }
        self.line("_sum", labels, histogram.sum);
        self.line("_count", labels, histogram.count);
    }

    fn line(&mut self, suffix: &str, labels: &Labels<'_>, value: impl Display) {
        let pairs: Vec<_> =
            labels.iter().map(|(name, text)| format!("{name}=\"{text}\"")).collect();
        let labels =
            if pairs.is_empty() { String::new() } else { format!("{{{}}}", pairs.join(",")) };
        self.text += &format!("{}{suffix}{labels} {value}\n", self.family);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn buckets_are_cumulative_and_include_their_bound() {
        let mut page = Exposition::default();
        let mut histogram = Histogram::new(&[1.0, 2.0]);
        [1.0, 1.5, 7.0].into_iter().for_each(|value| histogram.observe(value));
        page.family("a_seconds", "A.");
        page.histogram(&[("b", "c")], &histogram);
        assert_eq!(
            page.text,
            "# HELP a_seconds A.\n# TYPE a_seconds histogram\n\
             a_seconds_bucket{b=\"c\",le=\"1.00\"} 1\na_seconds_bucket{b=\"c\",le=\"2.00\"} 2\n\
             a_seconds_bucket{b=\"c\",le=\"+Inf\"} 3\n\
             a_seconds_sum{b=\"c\"} 9.5\na_seconds_count{b=\"c\"} 3\n"
        );
    }
}
