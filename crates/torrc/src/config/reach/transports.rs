//! `ClientTransportPlugin`: what provides a pluggable transport
//! (<https://spec.torproject.org/pt-spec/>).

use tearless_onion::config::reach::{SocksVersion, TransportPlugin, is_transport_name};

use super::proxy;
use crate::report::quote;

const FORMS: &str = "write NAME exec FILE, or NAME socks5 ADDRESS:PORT";

/// As in tor, words are parted by blanks, and nothing quotes one. The program need not exist, since
/// launchers name every transport that they might need.
pub(super) fn parse(text: &str) -> Result<TransportPlugin, String> {
    let words = Vec::from_iter(text.split_ascii_whitespace());
    let [names, kind, place, rest @ ..] = &words[..] else {
        return Err(format!("there are too few words; {FORMS}"));
    };
    let names = Vec::from_iter(names.split(',').filter(|name| !name.is_empty()).map(str::to_owned));
    if let Some(name) = names.iter().find(|name| !is_transport_name(name)) {
        let rule = "use letters, digits and _, and no digit first";
        return Err(format!("{} is not a transport's name; {rule}", quote(name)));
    }
    let version = match *kind {
        _ if names.is_empty() => return Err(format!("no transport is named; {FORMS}")),
        "exec" => {
            let arguments = rest.iter().map(|word| word.to_string()).collect();
            return Ok(TransportPlugin::Managed { names, program: (*place).into(), arguments });
        }
        "socks4" => SocksVersion::Four,
        "socks5" => SocksVersion::Five,
        _ => return Err(format!("{} is not exec, socks4 or socks5", quote(kind))),
    };
    let Ok([name]) = <[String; 1]>::try_from(names) else {
        return Err("a SOCKS server provides one transport; give each a line".into());
    };
    Ok(TransportPlugin::Unmanaged { name, version, address: proxy::address(place, None)? })
}
