//! Figures, paragraphs and tables as Markdown.

/// The column after which a paragraph's lines are broken.
const LINE_WIDTH: usize = 120;

/// Three significant digits or a whole number, with commas between thousands.
pub(super) fn figure(value: f64) -> String {
    let size = value.abs();
    let decimals = match size {
        _ if size >= 100.0 || value.fract() == 0.0 => 0,
        10.0.. => 1,
        _ => 2,
    };
    let mut text = format!("{size:.decimals$}");
    let whole_digits = text.find('.').unwrap_or(text.len());
    for position in (1..whole_digits).rev().skip(2).step_by(3) {
        text.insert(position, ',');
    }
    if value < 0.0 { format!("-{text}") } else { text }
}

/// A page or a part of one, as blocks with a blank line after each.
#[derive(Default)]
pub(super) struct Markdown(pub(super) String);

impl Markdown {
    /// Adds a heading, a command or an image, which must stay on one line.
    pub(super) fn line(&mut self, text: &str) {
        self.0 += text;
        self.0 += "\n\n";
    }

    pub(super) fn paragraph(&mut self, text: &str) {
        let mut lines: Vec<String> = Vec::new();
        for word in text.split_whitespace() {
            match lines.last_mut() {
                Some(line) if line.len() + word.len() < LINE_WIDTH => *line += &format!(" {word}"),
                _ => lines.push(word.into()),
            }
        }
        self.line(&lines.join("\n"));
    }

    /// The first `text_columns` columns are aligned left, and the others right.
    pub(super) fn table(&mut self, headings: &[&str], text_columns: usize, rows: &[Vec<String>]) {
        let rule = |column| if column < text_columns { "---|" } else { "--:|" };
        let rules: String = (0..headings.len()).map(rule).collect();
        self.0 += &format!("| {} |\n|{rules}\n", headings.join(" | "));
        for row in rows {
            self.0 += &format!("| {} |\n", row.join(" | "));
        }
        self.0 += "\n";
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_figure_has_three_significant_digits_and_commas() {
        let figures = [0.474, 5.678, 12.34, 7.0, 999.7, 1_234_567.8, -2007.2].map(figure);
        assert_eq!(figures, ["0.47", "5.68", "12.3", "7", "1,000", "1,234,568", "-2,007"]);
    }
}
