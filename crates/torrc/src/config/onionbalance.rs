//! `HiddenServiceOnionbalanceInstance`, and the `ob_config` file that names the frontends.

use std::path::Path;

use tor_hscrypto::pk::HsId;

use crate::key_text::parse_address;
use crate::{Entry, Report, Setting, quote};

const KEY: &str = "MasterOnionAddress";

/// Empty unless the service's `options` make it an instance.
pub fn frontends(directory: &Path, options: &[Setting], report: &mut Report) -> Vec<HsId> {
    let option = options.iter().rfind(|line| line.name == "HiddenServiceOnionBalanceInstance");
    let Some(option) = option.filter(|line| line.value == b"1") else { return Vec::new() };
    report.warn(
        option,
        "the frontend's descriptors carry neither proof of work nor Onion Pass, so its visitors \
         can use neither defence",
    );
    let path = directory.join("ob_config");
    let entries = crate::entries(&path, report).and_then(|entries| {
        if entries.is_empty() { Err("names no frontend".into()) } else { Ok(entries) }
    });
    let entries = entries.unwrap_or_else(|cause| {
        report.refuse(option, format!("{path:?} {cause}; write {KEY} ADDRESS.onion in it"));
        Vec::new()
    });
    let mut frontends = Vec::new();
    for entry in entries {
        match frontend(&entry) {
            Ok(address) if frontends.contains(&address) => {}
            Ok(address) => frontends.push(address),
            Err(cause) => report.error(&entry.origin, cause),
        }
    }
    frontends
}

fn frontend(Entry { key, value, .. }: &Entry) -> Result<HsId, String> {
    if !key.eq_ignore_ascii_case(KEY) {
        return Err(format!("{} is not {KEY}, the only option of this file", quote(key)));
    }
    parse_address(&String::from_utf8_lossy(value))
        .ok_or_else(|| format!("{KEY}: this is not an onion address; copy the frontend's again"))
}
