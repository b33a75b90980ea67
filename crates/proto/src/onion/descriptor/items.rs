//! Tor's document format: lines of a keyword and arguments, each with an optional object
//! (dir-spec, section 1.2).

use data_encoding::BASE64_NOPAD;

use super::DescriptorError;

pub(super) struct Item<'a> {
    pub(super) keyword: &'a str,
    arguments: &'a str,
    /// The object's label and its base64 lines.
    object: Option<(&'a str, &'a str)>,
    /// Where the item starts in its document.
    pub(super) offset: usize,
}

/// Splits a document into items. The final newline may be missing.
pub(super) fn split(text: &str) -> Result<Vec<Item<'_>>, DescriptorError> {
    fn line(text: &str) -> (&str, &str) {
        text.split_once('\n').unwrap_or((text, ""))
    }
    let mut items = Vec::new();
    let mut rest = text;
    while !rest.is_empty() {
        let offset = text.len() - rest.len();
        let first;
        (first, rest) = line(rest);
        if first.is_empty() {
            continue;
        }
        let (keyword, arguments) = first.split_once([' ', '\t']).unwrap_or((first, ""));
        let mut object = None;
        if let Some(begun) = rest.strip_prefix("-----BEGIN ") {
            let malformed = DescriptorError::Malformed("object");
            let (label, begun) = line(begun);
            let (body, ending) = begun.split_once("-----END ").ok_or(malformed)?;
            let end_label;
            (end_label, rest) = line(ending);
            let label = label.strip_suffix("-----").filter(|_| end_label == label);
            object = Some((label.ok_or(malformed)?, body));
        }
        items.push(Item { keyword, arguments, object, offset });
    }
    Ok(items)
}

/// The item with this keyword, which must not occur twice.
pub(super) fn optional<'a, 'b>(
    items: impl IntoIterator<Item = &'a Item<'b>>,
    keyword: &'static str,
) -> Result<Option<&'a Item<'b>>, DescriptorError> {
    let mut found = items.into_iter().filter(|item| item.keyword == keyword);
    match (found.next(), found.next()) {
        (first, None) => Ok(first),
        _ => Err(DescriptorError::Malformed(keyword)),
    }
}

/// Reads the item with this keyword, which must occur exactly once.
pub(super) fn required<'a, 'b: 'a, T>(
    items: impl IntoIterator<Item = &'a Item<'b>>,
    keyword: &'static str,
    read: impl FnOnce(&'a Item<'b>) -> Option<T>,
) -> Result<T, DescriptorError> {
    optional(items, keyword)?.and_then(read).ok_or(DescriptorError::Malformed(keyword))
}

impl<'a> Item<'a> {
    pub(super) fn arguments(&self) -> impl Iterator<Item = &'a str> + use<'a> {
        self.arguments.split_ascii_whitespace()
    }

    pub(super) fn parsed<T: std::str::FromStr>(&self, index: usize) -> Option<T> {
        self.arguments().nth(index)?.parse().ok()
    }

    /// An argument in base64, padded or not.
    pub(super) fn decoded<T: TryFrom<Vec<u8>>>(&self, index: usize) -> Option<T> {
        decode(self.arguments().nth(index)?)?.try_into().ok()
    }

    pub(super) fn object(&self, label: &str) -> Option<Vec<u8>> {
        let (_, body) = self.object.filter(|object| object.0 == label)?;
        decode(&body.replace('\n', ""))
    }
}

fn decode(base64: &str) -> Option<Vec<u8>> {
    BASE64_NOPAD.decode(base64.trim_end_matches('=').as_bytes()).ok()
}
