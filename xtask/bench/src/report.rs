//! What every benchmark prints: rows of costs, as a table or as JSON.

use std::fmt;

use serde::Serialize;

/// The result of one benchmark.
#[derive(Serialize)]
pub struct Report {
    /// How the figures were taken. It heads the table and is left out of the JSON.
    #[serde(skip)]
    pub method: String,
    /// The figures.
    pub rows: Vec<Row>,
}

/// The cost of one operation. Lower is better.
#[derive(Serialize)]
pub struct Row {
    /// The operation.
    pub name: String,
    /// Its cost in Tearless.
    pub ours: f64,
    /// Its cost in the peer, or NaN (null in JSON) if the peer has no such figure.
    pub peer: f64,
    /// The unit of both costs.
    pub unit: &'static str,
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let width = self.rows.iter().map(|row| row.name.len()).max().unwrap_or(0);
        writeln!(f, "{}\n", self.method)?;
        writeln!(f, "{:width$} {:>9} {:>9} {:>10}  unit", "row", "ours", "peer", "peer/ours")?;
        for Row { name, ours, peer, unit } in &self.rows {
            let [peer, ratio] = [*peer, peer / ours]
                .map(|figure| if figure.is_nan() { "-".into() } else { format!("{figure:.1}") });
            writeln!(f, "{name:width$} {ours:9.1} {peer:>9} {ratio:>10}  {unit}")?;
        }
        Ok(())
    }
}
