//! Splits a torrc into entries: comments, continued lines and quoted values.

use std::path::Path;
use std::sync::Arc;

use super::{Origin, Report};

/// What word processors and web pages put in place of `"` and `'`.
pub const CURLY_QUOTES: [char; 7] = ['“', '”', '„', '‘', '’', '«', '»'];

/// Room for thousands of services, and few enough that comparing each with the others is quick.
pub const MAX_ENTRIES: usize = 20_000;

/// One option as written.
#[derive(Clone, Debug, PartialEq)]
pub struct Entry {
    /// With its `+` or `/`, if it has one.
    pub key: String,
    pub value: Vec<u8>,
    pub origin: Origin,
}

impl Entry {
    /// An option as if it were given on the command line.
    pub fn new(key: &str, value: impl AsRef<std::ffi::OsStr>) -> Self {
        let value = value.as_ref().as_encoded_bytes().to_vec();
        Self { key: key.to_owned(), value, origin: Origin::CommandLine }
    }
}

/// `text` has `\n` line ends. A malformed entry is reported and skipped. A text with too many gives none.
pub fn parse(file: &Path, text: &[u8], report: &mut Report) -> Vec<Entry> {
    let file: Arc<Path> = file.into();
    let mut entries = Vec::new();
    let mut lines = text.split(|&byte| byte == b'\n').zip(1..);
    let mut count = 0;
    while let Some((line, number)) = lines.next() {
        let line = line.trim_ascii_start();
        if line.is_empty() || line.starts_with(b"#") {
            continue;
        }
        let origin = Origin::Line(file.clone(), number);
        count += 1;
        if count > MAX_ENTRIES {
            report.error(&origin, too_many_entries());
            return Vec::new();
        }
        let body = line.strip_suffix(b"\\").unwrap_or(line);
        let key_end = body.iter().position(|&byte| byte.is_ascii_whitespace() || byte == b'#');
        let (key, rest) = line.split_at(key_end.unwrap_or(body.len()));
        let key = String::from_utf8_lossy(key).into_owned();
        let rest = rest.trim_ascii_start();
        let value = if rest.starts_with(b"\"") {
            quoted_value(rest)
        } else {
            Ok(plain_value(rest, lines.by_ref().map(|(line, _)| line)))
        };
        match value {
            Ok(value) => entries.push(Entry { key, value, origin }),
            Err(cause) => report.error(&origin, format!("{}: {cause}", super::quote(&key))),
        }
    }
    entries
}

pub fn too_many_entries() -> String {
    format!(
        "there are over {MAX_ENTRIES} options by here, too many for a torrc; is this the right file?"
    )
}

fn before_comment(line: &[u8]) -> Option<&[u8]> {
    line.iter().position(|&byte| byte == b'#').map(|start| &line[..start])
}

fn plain_value<'a>(first: &'a [u8], rest: impl Iterator<Item = &'a [u8]>) -> Vec<u8> {
    if let Some(value) = before_comment(first) {
        return value.trim_ascii().to_vec();
    }
    let mut value = Vec::new();
    for line in std::iter::once(first).chain(rest) {
        // Once an entry is continued, a comment continues it too, as in tor.
        let continued = before_comment(line).or_else(|| line.strip_suffix(b"\\"));
        value.extend_from_slice(continued.unwrap_or(line));
        if continued.is_none() {
            break;
        }
    }
    value.trim_ascii().to_vec()
}

fn quoted_value(text: &[u8]) -> Result<Vec<u8>, String> {
    let (value, rest) = unquote(text)?;
    match rest.trim_ascii_start() {
        [] | [b'#', ..] => Ok(value),
        _ => Err("there is text after the closing quote; put the whole value in quotes".into()),
    }
}

/// Decodes the C string that `text` starts with, and returns what follows it too.
pub fn unquote(text: &[u8]) -> Result<(Vec<u8>, &[u8]), String> {
    let mut rest = text.strip_prefix(b"\"").ok_or("the opening quote is missing")?;
    let mut value = Vec::new();
    loop {
        let byte;
        (byte, rest) = match rest {
            [b'"', after @ ..] => return Ok((value, after)),
            [b'\\', after @ ..] => escape(after)?,
            [byte, after @ ..] => (*byte, after),
            [] if String::from_utf8_lossy(text).contains(CURLY_QUOTES) => {
                return Err("a curly (smart) quote cannot close a value; retype it as \"".into());
            }
            [] => return Err("the closing quote is missing; add it on the same line".into()),
        };
        if byte == 0 {
            return Err("a value cannot hold a NUL byte; remove that escape".into());
        }
        value.push(byte);
    }
}

/// Whether `value` would not be read back as it is from a line without quotes.
pub fn needs_quotes(value: &[u8]) -> bool {
    matches!(value, [b'"' | b' ', ..] | [.., b'\\' | b' '])
        || value.iter().any(|&byte| byte == b'#' || !matches!(byte, b' '..=b'~'))
}

/// One line, whatever `value` holds.
pub fn write(key: &str, value: &[u8]) -> String {
    if needs_quotes(value) {
        format!("{key} \"{}\"", value.escape_ascii())
    } else {
        format!("{key} {}", String::from_utf8_lossy(value))
    }
}

/// `text` is what follows a backslash.
fn escape(text: &[u8]) -> Result<(u8, &[u8]), String> {
    let number =
        |digits: &[u8], radix| u8::from_str_radix(str::from_utf8(digits).ok()?, radix).ok();
    let decoded = match text {
        [b'n', rest @ ..] => Some((b'\n', rest)),
        [b'r', rest @ ..] => Some((b'\r', rest)),
        [b't', rest @ ..] => Some((b'\t', rest)),
        [byte @ (b'"' | b'\'' | b'\\'), rest @ ..] => Some((*byte, rest)),
        [b'x' | b'X', high, low, rest @ ..] if high.is_ascii_hexdigit() => {
            number(&[*high, *low], 16).map(|byte| (byte, rest))
        }
        _ => {
            let count = text.iter().take(3).take_while(|byte| matches!(byte, b'0'..=b'7')).count();
            let (digits, rest) = text.split_at(count);
            number(digits, 8).map(|byte| (byte, rest))
        }
    };
    decoded.ok_or_else(|| {
        r#"a backslash in quotes must start \n, \r, \t, \", \', \xNN or an octal byte; write \\ for a backslash itself"#
            .into()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(text: &str) -> (Vec<String>, Vec<String>) {
        let mut report = Report::default();
        let entries = parse(Path::new("f"), text.as_bytes(), &mut report);
        let show = |e: &Entry| format!("{}|{}|{}", e.origin, e.key, e.value.escape_ascii());
        (entries.iter().map(show).collect(), report.errors())
    }

    #[test]
    fn comments_and_blank_lines_keep_their_line_numbers() {
        let (entries, _) = read("# a\n\n\tA\t1  2#x\nB#y\nC 3 # z \\\nD 4");
        assert_eq!(entries, ["f line 3|A|1  2", "f line 4|B|", "f line 5|C|3", "f line 6|D|4"]);
    }

    #[test]
    fn a_continued_entry_runs_on_through_comments() {
        let (entries, _) = read("A 1,\\\n# c\n2, # d\n3\nB\\\n 4\nC 5\\");
        assert_eq!(entries, ["f line 1|A|1,2, 3", "f line 5|B|4", "f line 7|C|5"]);
    }

    #[test]
    fn quotes_protect_hashes_and_decode_escapes() {
        let (entries, _) = read(r#"A " #\x41\101\7\t\\" # comment"#);
        assert_eq!(entries, [r"f line 1|A| #AA\x07\t\\"]);
    }

    #[test]
    fn reading_goes_on_after_a_bad_quote() {
        let (entries, errors) =
            read("A \"x\nB \"x\" y\nC \"C:\\Users\"\nD \"\\400\"\nE \"\\0\"\nF \"x”\nG 1");
        assert_eq!(entries, ["f line 7|G|1"]);
        let causes = ["missing", "after the closing", "backslash", "backslash", "NUL", "curly"];
        assert_eq!(errors.len(), causes.len());
        for ((error, cause), line) in errors.iter().zip(causes).zip(1..) {
            assert!(error.contains(cause) && error.contains(&format!("line {line}:")), "{error}");
        }
    }
}
