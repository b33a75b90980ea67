//! The parts of a command: its keyword, words and quoted strings
//! (<https://spec.torproject.org/control-spec/message-format.html>).

use data_encoding::{BASE64_NOPAD, HEXUPPER_PERMISSIVE};
use zeroize::Zeroizing;

use super::reply::{Code, Reply};

/// Keeps the reply to one command small.
const MAX_WORDS: usize = 1024;

/// One command. It has no `Debug`, because arguments can be secret.
pub(super) struct Command<'a> {
    /// In upper case, with its `+` if it has one.
    pub(super) keyword: String,
    spelling: &'a [u8],
    pub(super) arguments: &'a [u8],
    /// The lines after the first, as they were sent.
    data: &'a [u8],
}

/// Keywords and their values, in the order given.
pub(super) type Options<'a> = Vec<(&'static str, &'a str)>;

#[derive(Debug, PartialEq)]
pub(super) enum BadString {
    NotHex,
    /// There is no closing quote, or there is something after the string.
    Malformed,
}

impl<'a> Command<'a> {
    pub(super) fn parse(bytes: &'a [u8]) -> Self {
        let line = bytes.split(|&byte| byte == b'\n').next().unwrap_or_default();
        let (spelling, arguments) = first_word(line);
        let keyword = String::from_utf8_lossy(spelling).to_ascii_uppercase();
        Self { keyword, spelling, arguments, data: bytes.get(line.len() + 1..).unwrap_or_default() }
    }

    /// The keyword in the letter case in which it came.
    pub(super) fn as_sent(&self) -> String {
        String::from_utf8_lossy(self.spelling).into_owned()
    }

    /// The data of a command that starts with `+`, with plain line ends and its dots unstuffed.
    pub(super) fn data(&self) -> String {
        let text = String::from_utf8_lossy(self.data);
        let lines = text.lines().take_while(|line| *line != ".");
        lines.flat_map(|line| [line.strip_prefix('.').unwrap_or(line), "\n"]).collect()
    }

    /// `N` plain arguments, and then the rest as keywords from `allowed`, each with its value.
    pub(super) fn with_options<const N: usize>(
        &self,
        allowed: &[&'static str],
    ) -> Result<([&'a str; N], Options<'a>), Reply> {
        let words = self.words()?;
        let too_few = || self.misused(&format!("Need at least {N} argument(s)"));
        let (plain, rest) = words.split_first_chunk().ok_or_else(too_few)?;
        let option = |word: &&'a str| {
            // The word is not repeated, as it may be a key in the wrong place.
            let unknown = || self.misused("Cannot parse keyword argument(s)");
            let (name, value) = word.split_once('=').ok_or_else(unknown)?;
            let known = allowed.iter().find(|known| known.eq_ignore_ascii_case(name));
            Ok((*known.ok_or_else(unknown)?, value))
        };
        Ok((*plain, rest.iter().map(option).collect::<Result<_, _>>()?))
    }

    /// The arguments of a command that takes no quoted string.
    pub(super) fn words(&self) -> Result<Vec<&'a str>, Reply> {
        let text =
            str::from_utf8(self.arguments).map_err(|_| self.misused("they are not UTF-8"))?;
        let words: Vec<_> = text.split_ascii_whitespace().take(MAX_WORDS + 1).collect();
        if words.len() > MAX_WORDS { Err(self.misused("there are too many")) } else { Ok(words) }
    }

    /// The arguments of a command that takes just those that `names` describes.
    pub(super) fn exactly<const N: usize>(&self, names: [&str; N]) -> Result<[&'a str; N], Reply> {
        let wanted = |_| self.misused(&format!("give {}", names.join(" and ")));
        self.words()?.try_into().map_err(wanted)
    }

    /// The refusal of this command for a mistake in its arguments.
    pub(super) fn misused(&self, cause: &str) -> Reply {
        Reply::new(Code::Syntax, format!("Bad arguments to {}: {cause}", self.keyword))
    }
}

/// Splits off the first word, and trims the rest.
pub(super) fn first_word(text: &[u8]) -> (&[u8], &[u8]) {
    let end = text.iter().position(u8::is_ascii_whitespace).unwrap_or(text.len());
    let (word, rest) = text.split_at(end);
    (word, rest.trim_ascii())
}

/// Decodes `text`, all of which is one string: in hex, or in quotes, where a backslash makes the
/// next byte stand for itself.
pub(super) fn hex_or_quoted(text: &[u8]) -> Result<Zeroizing<Vec<u8>>, BadString> {
    let Some(mut rest) = text.strip_prefix(b"\"") else {
        if text.iter().any(u8::is_ascii_whitespace) {
            return Err(BadString::Malformed);
        }
        return HEXUPPER_PERMISSIVE.decode(text).map(Into::into).map_err(|_| BadString::NotHex);
    };
    let mut value = Zeroizing::new(Vec::with_capacity(rest.len()));
    loop {
        match rest {
            [b'"'] => return Ok(value),
            [] | [b'"', ..] => return Err(BadString::Malformed),
            [b'\\', byte, after @ ..] | [byte, after @ ..] => {
                value.push(*byte);
                rest = after;
            }
        }
    }
}

/// Decodes a key of `N` bytes from base64, padded or not.
pub(super) fn decode_secret<const N: usize>(text: &str) -> Option<Zeroizing<[u8; N]>> {
    let text = text.trim_end_matches('=').as_bytes();
    let mut key = Zeroizing::new([0; N]);
    let fits = BASE64_NOPAD.decode_len(text.len()) == Ok(N);
    (fits && BASE64_NOPAD.decode_mut(text, &mut *key).is_ok()).then_some(key)
}

/// Encodes a string for a reply, with C's escapes as tor does.
pub(super) fn quoted(bytes: &[u8]) -> String {
    let escape = |&byte: &u8| match byte {
        b'"' | b'\\' => format!("\\{}", char::from(byte)),
        b' '..=b'~' => char::from(byte).to_string(),
        _ => format!("\\{byte:03o}"),
    };
    format!("\"{}\"", bytes.iter().map(escape).collect::<String>())
}
