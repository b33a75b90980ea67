//! The consensus as controllers read it: the router status entries of `ns/all` and NEWCONSENSUS
//! (<https://spec.torproject.org/control-spec/commands.html#getinfo>).

use data_encoding::BASE64_NOPAD;
use tearless_onion::inspect::Inspector;

/// The entries of the relays that `is_wanted` by nickname and identity.
pub(super) fn statuses(
    inspector: &Inspector,
    is_wanted: impl Fn(&str, &[u8]) -> bool,
) -> Vec<String> {
    entries(&inspector.consensus().unwrap_or_default(), is_wanted)
}

/// Controllers expect the entries of the full consensus, which have a descriptor's digest after the
/// identity. Like tor, this puts the start of the microdescriptor's digest there.
pub(super) fn entries(consensus: &str, is_wanted: impl Fn(&str, &[u8]) -> bool) -> Vec<String> {
    let entry = |text: &str| {
        let (nickname, rest) = text.lines().next()?.split_once(' ')?;
        let (identity, rest) = rest.split_once(' ')?;
        if !is_wanted(nickname, &BASE64_NOPAD.decode(identity.as_bytes()).ok()?) {
            return None;
        }
        let digest = text.lines().find_map(|line| line.strip_prefix("m "))?;
        let digest = BASE64_NOPAD.decode(digest.as_bytes()).ok()?;
        let digest = BASE64_NOPAD.encode(digest.get(..20)?);
        let is_shown = |line: &&str| ["a ", "s ", "w "].iter().any(|start| line.starts_with(start));
        let mut lines = vec![format!("r {nickname} {identity} {digest} {rest}")];
        lines.extend(text.lines().skip(1).filter(is_shown).map(String::from));
        Some(lines)
    };
    consensus.split("\nr ").skip(1).filter_map(entry).flatten().collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_entry_gains_a_digest_and_keeps_its_addresses_flags_and_weight() {
        let identity = BASE64_NOPAD.encode(&[1; 20]);
        let digest = BASE64_NOPAD.encode(&[2; 32]);
        let place = "2038-01-01 00:00:00 10.0.0.1 9001 0";
        let relay = |name| {
            format!(
                "r {name} {identity} {place}\na [::1]:1\nm {digest}\ns Fast\nv Tor\nw Bandwidth=7\n"
            )
        };
        let consensus =
            format!("vote-status consensus\n{}{}directory-footer\n", relay("a"), relay("s"));
        let first = format!("r s {identity} {} {place}", BASE64_NOPAD.encode(&[2; 20]));
        assert_eq!(
            entries(&consensus, |name, identity| name == "s" && identity == [1; 20]),
            [&first, "a [::1]:1", "s Fast", "w Bandwidth=7"]
        );
    }
}
