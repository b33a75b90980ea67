//! Writes the parts of Tor's text documents (dir-spec, section 1.2).

use std::time::SystemTime;

use data_encoding::BASE64;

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
