//! Gives the table's verdict on a line that will have no effect.
//!
//! These messages never repeat a well-formed value, because some values are passwords.

use crate::report::{Report, quote};
use crate::row::{Kind, Scope, Support};
use crate::setting::Setting;
use crate::value;

const WITHOUT_RELAY: &str = "has no effect without a relay";

/// Refuses `line` or remarks on it, unless it is obeyed or asks for nothing.
pub(super) fn judge(line: &Setting, has_relay: bool, report: &mut Report) {
    let row = line.row;
    let decides_on_relay = matches!(row.name, "ORPort" | "ClientOnly");
    let lacks_its_relay = row.scope == Scope::Relay && !has_relay && !decides_on_relay;
    if row.support == Support::Obeyed && !lacks_its_relay {
        return;
    }
    let text = String::from_utf8_lossy(&line.value);
    // A malformed value is a mistake even where it has no effect, and tor would not start with it.
    if let Err(cause) = check_form(row.kind, &text) {
        return report.refuse(line, cause);
    }
    match row.support {
        Support::Obeyed => report.notice(line, WITHOUT_RELAY),
        Support::Ignored(reason) if row.kind == Kind::Obsolete => {
            report.warn(line, format!("has no effect: {reason}"));
        }
        Support::Ignored(reason) => report.notice(line, format!("has no effect: {reason}")),
        _ if row.harmless_values().iter().any(|harmless| is_same(harmless, &text)) => {}
        Support::RefusedInRelay(_) if !has_relay => report.notice(line, WITHOUT_RELAY),
        Support::Refused(consequence) | Support::RefusedInRelay(consequence) => {
            let cause = format!("not implemented, so {consequence}; remove it if you accept that");
            report.refuse(line, cause);
        }
        Support::Warned(consequence) => {
            report.warn(line, format!("not implemented, so {consequence}"));
        }
    }
}

/// Only the first word of `written` counts, since flags or a unit may follow a 0. A controller may
/// write a fraction with zeros after the point.
fn is_same(harmless: &str, written: &str) -> bool {
    let (word, _) = value::first_word(written);
    let word =
        if word.contains('.') { word.trim_end_matches('0').trim_end_matches('.') } else { word };
    word.eq_ignore_ascii_case(harmless)
}

fn check_form(kind: Kind, text: &str) -> Result<(), String> {
    match kind {
        Kind::Flag => value::flag(text).map(drop),
        Kind::AutoFlag => value::auto_flag(text).map(drop),
        Kind::Interval => value::interval(text).map(drop),
        Kind::Milliseconds => value::milliseconds(text).map(drop),
        Kind::Size => value::size(text).map(drop),
        Kind::Number | Kind::Fraction => {
            text.parse::<f64>().map(drop).map_err(|_| format!("{} is not a number", quote(text)))
        }
        Kind::Text | Kind::Path | Kind::Commas | Kind::Relays => Ok(()),
        Kind::List | Kind::Obsolete => Ok(()),
    }
}
