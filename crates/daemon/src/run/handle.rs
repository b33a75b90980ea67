//! Lets the program that started the daemon change its options while it runs.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::sync::Arc;

use anyhow::anyhow;
use tokio::runtime;

use crate::daemon::Daemon;
use tearless_torrc::{Entry, Origin};

/// What is called once the daemon has started.
pub(crate) type OnStart = Box<dyn FnOnce(Handle)>;

/// A running daemon. Its calls block.
pub struct Handle {
    pub(super) daemon: Arc<Daemon>,
    pub(super) runtime: runtime::Handle,
}

impl Handle {
    /// Applies `options` as if they were on the command line, so that services among them replace
    /// all services. After an error nothing has changed.
    pub fn set_options(&self, options: Vec<(&str, OsString)>) -> anyhow::Result<()> {
        let entry = |(name, value): (&str, OsString)| Entry {
            key: name.to_owned(),
            value: value.into_vec(),
            origin: Origin::CommandLine,
        };
        let _inside = self.runtime.enter();
        self.daemon.change(|change| {
            let candidate =
                self.daemon.current.change(Vec::from_iter(options.into_iter().map(entry)).into());
            change.apply(candidate.map_err(|refusal| anyhow!("{refusal}"))?)
        })
    }
}
