//! Splits a torrc into entries: comments, continued lines and quoted values.
//!
//! The grammar is that of `doc/torrc_format.txt` in tor's source.

use std::path::Path;
use std::sync::Arc;

use crate::report::{CURLY_QUOTES, Report, quote};
use crate::setting::{Entry, Origin};
use crate::text::{self, NulInLine, UNDECODABLE};

/// This is room for thousands of services, and few enough that comparing them all is quick.
pub(crate) const MAX_ENTRIES: usize = 20_000;

const NOT_DECODED: &str = "the line has bytes that are not UTF-8, perhaps Latin-1 or Windows-1252; \
                           save the file as UTF-8, or write each such byte as \\xNN in quotes";

/// The entries of one file, with its `%include` lines left as they are. An error completes a sentence
/// about the file.
pub(crate) fn read(file: &Path, report: &mut Report) -> Result<Vec<Entry>, String> {
    let bytes = text::read_file(file).map_err(|error| format!("cannot be read: {error}"))?;
    parse(file, &bytes, report)
}

/// The same for `bytes` that were read from `file`. A malformed entry is reported and skipped, and a
/// file with too many entries gives none.
pub(crate) fn parse(file: &Path, bytes: &[u8], report: &mut Report) -> Result<Vec<Entry>, String> {
    let text = text::decode(bytes).map_err(|NulInLine(line)| {
        format!(
            "has a NUL byte in line {line}, so it is damaged, or is UTF-16 without a byte order \
             mark; save it as UTF-8"
        )
    })?;
    let file: Arc<Path> = file.into();
    let mut entries = Vec::new();
    let mut lines = text::lines(&text).zip(1..);
    let mut count = 0;
    while let Some((line, number)) = lines.next() {
        let line = line.trim_ascii_start();
        if line.is_empty() || line.starts_with('#') {
            continue;
        }
        let origin = Origin::Line(file.clone(), number);
        count += 1;
        if count > MAX_ENTRIES {
            report.error(&origin, too_many_entries());
            return Ok(Vec::new());
        }
        let (key, rest) = split_key(line);
        let value = if rest.starts_with('"') {
            quoted_value(rest)
        } else {
            plain_value(rest, lines.by_ref().map(|(line, _)| line))
        };
        match check_is_decoded(key).and(value) {
            Ok(value) => entries.push(Entry { key: key.to_owned(), value, origin }),
            Err(cause) => report.error(&origin, format!("{}: {cause}", quote(key))),
        }
    }
    Ok(entries)
}

pub(crate) fn too_many_entries() -> String {
    format!(
        "there are over {MAX_ENTRIES} options by here, too many for a torrc; is this the right file?"
    )
}

/// The key ends at a blank, at a comment, or at the backslash that continues the line.
fn split_key(line: &str) -> (&str, &str) {
    let body = line.strip_suffix('\\').unwrap_or(line);
    let end = body.find(|c: char| c.is_ascii_whitespace() || c == '#').unwrap_or(body.len());
    let (key, rest) = line.split_at(end);
    (key, rest.trim_ascii_start())
}

fn check_is_decoded(text: &str) -> Result<(), String> {
    if text.contains(UNDECODABLE) { Err(NOT_DECODED.into()) } else { Ok(()) }
}

fn before_comment(line: &str) -> Option<&str> {
    line.split_once('#').map(|(before, _)| before)
}

fn plain_value<'a>(
    first: &'a str,
    following: impl Iterator<Item = &'a str>,
) -> Result<Vec<u8>, String> {
    let mut value = String::new();
    if let Some(whole) = before_comment(first) {
        value += whole;
    } else {
        for line in std::iter::once(first).chain(following) {
            // Once an entry is continued, a comment continues it too, as in tor.
            let continued = before_comment(line).or_else(|| line.strip_suffix('\\'));
            value += continued.unwrap_or(line);
            if continued.is_none() {
                break;
            }
        }
    }
    check_is_decoded(&value)?;
    Ok(value.trim_ascii().into())
}

fn quoted_value(text: &str) -> Result<Vec<u8>, String> {
    let (value, rest) = unquote(text.as_bytes())?;
    check_is_decoded(&text[..text.len() - rest.len()])?;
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
pub(crate) fn needs_quotes(value: &[u8]) -> bool {
    matches!(value, [b'"' | b' ', ..] | [.., b'\\' | b' '])
        || value.iter().any(|&byte| byte == b'#' || !matches!(byte, b' '..=b'~'))
}

/// Writes an entry on one line, whatever `value` holds.
pub(crate) fn write(key: &str, value: &[u8]) -> String {
    if needs_quotes(value) {
        format!("{key} \"{}\"", value.escape_ascii())
    } else {
        format!("{key} {}", String::from_utf8_lossy(value))
    }
}

/// Decodes the escape whose backslash comes just before `text`, and returns what follows it too.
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

    fn read(text: impl AsRef<[u8]>) -> (Vec<String>, Vec<String>) {
        let mut report = Report::default();
        let entries = parse(Path::new("f"), text.as_ref(), &mut report).unwrap();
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
    fn latin_1_is_harmless_in_a_comment_and_refused_anywhere_else() {
        let (entries, errors) = read(
            b"# caf\xe9\nA 1 # \xe9\nB \"\\xe9\" # \xe9\nC /caf\xe9\nD \"\xe9\"\nE\xa01\nF \\\n\x93",
        );
        assert_eq!(entries, ["f line 2|A|1", r"f line 3|B|\xe9"]);
        assert_eq!(errors.len(), 4, "{errors:?}");
        for (error, line) in errors.iter().zip(4..) {
            assert!(
                error.contains(&format!("line {line}:")) && error.contains("Latin-1"),
                "{error}"
            );
        }
    }

    #[test]
    fn utf_16_without_its_mark_is_named() {
        let cause = parse(Path::new("f"), b"A\0 \x001\0", &mut Report::default()).unwrap_err();
        assert!(cause.contains("UTF-16 without a byte order mark; save it as UTF-8"), "{cause}");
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
