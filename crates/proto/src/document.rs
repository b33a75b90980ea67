//! Writes and reads Tor's text documents (<https://spec.torproject.org/dir-spec/netdoc.html>). A
//! document is a list of items, each of which is a line of a keyword and its arguments, with an
//! optional object in base64.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::time::SystemTime;

use data_encoding::{BASE64, BASE64_NOPAD};

/// An object in base64 between its two marker lines, without the final newline.
pub fn object(label: &str, bytes: &[u8]) -> String {
    let lines: String = bytes.chunks(48).map(|line| BASE64.encode(line) + "\n").collect();
    format!("-----BEGIN {label}-----\n{lines}-----END {label}-----")
}

/// An item's line and its object, without the final newline.
pub fn with_object(line: &str, label: &str, bytes: &[u8]) -> String {
    format!("{line}\n{}", object(label, bytes))
}

/// A time as `YYYY-MM-DD HH:MM:SS`, in UTC.
pub fn time(time: SystemTime) -> String {
    humantime::format_rfc3339_seconds(time).to_string().replace('T', " ").replace('Z', "")
}

/// Names the item that is missing, repeated or unreadable.
#[derive(Clone, Copy, Debug)]
pub(crate) struct BadItem(pub(crate) &'static str);

/// A keyword line and the object that may follow it, borrowed from a document.
pub(crate) struct Item<'a> {
    pub(crate) keyword: &'a str,
    arguments: &'a str,
    /// The object's label and its base64 lines.
    object: Option<(&'a str, &'a str)>,
    /// Where the item starts in its document.
    pub(crate) offset: usize,
}

/// Splits a document into items. The final newline may be missing.
pub(crate) fn split(text: &str) -> Result<Vec<Item<'_>>, BadItem> {
    fn line(text: &str) -> (&str, &str) {
        text.split_once('\n').unwrap_or((text, ""))
    }
    let mut items = Vec::new();
    let mut rest = text;
    while !rest.is_empty() {
        let offset = text.len() - rest.len();
        let (first, after_line) = line(rest);
        rest = after_line;
        if first.is_empty() {
            continue;
        }
        let (keyword, arguments) = first.split_once([' ', '\t']).unwrap_or((first, ""));
        let mut object = None;
        if let Some(begun) = rest.strip_prefix("-----BEGIN ") {
            let malformed = BadItem("object");
            let (label, begun) = line(begun);
            let (body, ending) = begun.split_once("-----END ").ok_or(malformed)?;
            let (end_label, after_object) = line(ending);
            rest = after_object;
            let label = label.strip_suffix("-----").filter(|_| end_label == label);
            object = Some((label.ok_or(malformed)?, body));
        }
        items.push(Item { keyword, arguments, object, offset });
    }
    Ok(items)
}

/// The item with this keyword, which must not occur twice.
pub(crate) fn optional<'a, 'b>(
    items: impl IntoIterator<Item = &'a Item<'b>>,
    keyword: &'static str,
) -> Result<Option<&'a Item<'b>>, BadItem> {
    let mut found = items.into_iter().filter(|item| item.keyword == keyword);
    match (found.next(), found.next()) {
        (first, None) => Ok(first),
        _ => Err(BadItem(keyword)),
    }
}

/// Reads the item with this keyword, which must occur exactly once.
pub(crate) fn required<'a, 'b: 'a, T>(
    items: impl IntoIterator<Item = &'a Item<'b>>,
    keyword: &'static str,
    read: impl FnOnce(&'a Item<'b>) -> Option<T>,
) -> Result<T, BadItem> {
    optional(items, keyword)?.and_then(read).ok_or(BadItem(keyword))
}

impl<'a> Item<'a> {
    pub(crate) fn arguments(&self) -> impl Iterator<Item = &'a str> + use<'a> {
        self.arguments.split_ascii_whitespace()
    }

    pub(crate) fn parsed<T: std::str::FromStr>(&self, index: usize) -> Option<T> {
        self.arguments().nth(index)?.parse().ok()
    }

    /// An argument in base64, padded or not.
    pub(crate) fn decoded<T: TryFrom<Vec<u8>>>(&self, index: usize) -> Option<T> {
        decode(self.arguments().nth(index)?)?.try_into().ok()
    }

    pub(crate) fn object(&self, label: &str) -> Option<Vec<u8>> {
        let (_, body) = self.object.filter(|&(found, _)| found == label)?;
        decode(&body.replace('\n', ""))
    }
}

fn decode(base64: &str) -> Option<Vec<u8>> {
    BASE64_NOPAD.decode(base64.trim_end_matches('=').as_bytes()).ok()
}

/// The `params` line of a consensus, which tunes the whole network
/// (<https://spec.torproject.org/param-spec.html>).
#[derive(Clone, Debug, Default)]
pub struct Params(BTreeMap<String, i32>);

impl Params {
    /// The parameter's value, or `default` if it has none, clamped to `range`.
    pub fn get(&self, name: &str, default: u32, range: RangeInclusive<u32>) -> u32 {
        let value = self.0.get(name).map_or(default, |&value| u32::try_from(value).unwrap_or(0));
        value.clamp(*range.start(), *range.end())
    }
}

impl<S: Into<String>> FromIterator<(S, i32)> for Params {
    fn from_iter<I: IntoIterator<Item = (S, i32)>>(pairs: I) -> Self {
        Self(pairs.into_iter().map(|(name, value)| (name.into(), value)).collect())
    }
}
