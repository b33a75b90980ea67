//! Whether a circuit may be extended as its origin asks (tor-spec, section 5.1.2).

use tearless_dir::is_internal;
use tearless_proto::{LinkSpecifiers, RelayIdentity};

/// Why `next` may not follow us on a circuit that came from `previous`, if it may not.
pub(super) fn objection(
    next: &LinkSpecifiers,
    ourselves: &RelayIdentity,
    previous: Option<&RelayIdentity>,
    allow_private: bool,
) -> Option<&'static str> {
    let wanted = next.identity();
    let is = |relay: &RelayIdentity| {
        relay.rsa == wanted.rsa || (wanted.ed25519.is_some() && relay.ed25519 == wanted.ed25519)
    };
    let addresses = || next.addresses().iter();
    if wanted.rsa == [0; 20] {
        Some("it names no relay")
    } else if is(ourselves) || previous.is_some_and(is) {
        Some("it would loop")
    } else if addresses().any(|address| {
        address.port() == 0 || address.ip().is_unspecified() || address.ip().is_multicast()
    }) {
        Some("no relay can be at that address")
    } else if !allow_private && addresses().any(|address| is_internal(address.ip())) {
        Some("the address is private")
    } else {
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn loops_and_private_addresses_are_refused() {
        let identity =
            |rsa, ed25519| RelayIdentity { rsa: [rsa; 20], ed25519: Some([ed25519; 32]) };
        let allowed = |address: &str, next, private| {
            let next = LinkSpecifiers::new(&[address.parse().unwrap()], next);
            objection(&next, &identity(1, 1), Some(&identity(2, 2)), private).is_none()
        };
        assert!(
            allowed("192.0.2.1:1", identity(3, 3), false)
                && allowed("10.0.0.1:1", identity(3, 3), true)
        );
        for next in [identity(0, 3), identity(1, 3), identity(3, 1), identity(2, 3), identity(3, 2)]
        {
            assert!(!allowed("192.0.2.1:1", next, true), "{next:?}");
        }
        for address in
            ["192.0.2.1:0", "0.0.0.0:1", "127.0.0.1:1", "169.254.0.1:1", "[::ffff:10.0.0.1]:1"]
        {
            assert!(!allowed(address, identity(3, 3), false), "{address}");
        }
    }
}
