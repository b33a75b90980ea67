//! Our keys to private services: those in `ClientOnionAuthDir`, and those that controllers give
//! (<https://spec.torproject.org/rend-spec/restricted-discovery.html>).

use std::collections::HashMap;
use std::sync::Mutex;

use tearless_host::lock;
use tearless_onion::keys::ClientKey;
use tearless_onion::{HsId, Tor};
use tearless_torrc::ClientKeys;

/// Keeps the library's keys in step with the files and the controllers.
pub(crate) struct Keyring {
    tor: Tor,
    keys: Mutex<HashMap<HsId, Credential>>,
}

/// A key, and what a controller can learn about it.
#[derive(Clone)]
pub(crate) struct Credential {
    pub(crate) key: ClientKey,
    pub(crate) name: Option<String>,
    /// Whether a file holds it.
    pub(crate) is_permanent: bool,
}

impl Keyring {
    pub(crate) fn new(tor: Tor) -> Self {
        Self { tor, keys: Mutex::default() }
    }

    /// Makes the permanent keys those that were `stored`. A controller's own key takes precedence.
    pub(crate) fn follow(&self, stored: &ClientKeys) {
        let mut keys = lock(&self.keys);
        let is_stored = |address| stored.keys.iter().any(|key| key.address == address);
        for (address, _) in keys.extract_if(|address, old| old.is_permanent && !is_stored(*address))
        {
            self.tor.set_client_key(address, None);
        }
        for file in &stored.keys {
            let old = keys.get(&file.address);
            if old.is_none_or(|old| old.is_permanent) {
                let key = ClientKey::from_bytes(&file.secret);
                let name = old.and_then(|old| old.name.clone());
                self.tor.set_client_key(file.address, Some(key.clone()));
                keys.insert(file.address, Credential { key, name, is_permanent: true });
            }
        }
    }

    /// Sets or removes a key, and returns whether there was one.
    pub(crate) fn set(&self, address: HsId, credential: Option<Credential>) -> bool {
        let mut keys = lock(&self.keys);
        self.tor.set_client_key(address, credential.as_ref().map(|new| new.key.clone()));
        match credential {
            Some(credential) => keys.insert(address, credential).is_some(),
            None => keys.remove(&address).is_some(),
        }
    }

    pub(crate) fn all(&self) -> HashMap<HsId, Credential> {
        lock(&self.keys).clone()
    }
}
