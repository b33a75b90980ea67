//! HSFETCH and HSPOST, on which Onionbalance is built
//! (<https://spec.torproject.org/control-spec/commands.html#hsfetch>).
//!
//! Both answer at once, and events tell how they went.

use std::sync::Arc;
use std::time::Duration;

use data_encoding::HEXUPPER_PERMISSIVE;
use tearless_onion::config::RelayIdentity;
use tearless_onion::inspect::Inspector;
use tearless_torrc::key_text::parse_address;
use tearless_torrc::quote;
use tokio::sync::Semaphore;

use super::reply::{Code, Reply};
use super::syntax::{Command, Options};

/// Onionbalance asks for all the instances of all its services at once.
pub(super) const MAX_TRANSFERS: usize = 256;
const MAX_SERVERS: usize = 32;
/// Without a limit, a transfer would wait for as long as the network is away.
const TRANSFER_TIMEOUT: Duration = Duration::from_secs(300);

/// Bounds one controller's transfers. They outlast its connection, as a script may post and hang up.
pub(super) struct Transfers(Arc<Semaphore>);

impl Default for Transfers {
    fn default() -> Self {
        Self(Arc::new(Semaphore::new(MAX_TRANSFERS)))
    }
}

impl Transfers {
    pub(super) fn fetch(
        &self,
        command: &Command<'_>,
        inspector: &Inspector,
    ) -> Result<Reply, Reply> {
        let ([word], options) = command.with_options(&["SERVER"])?;
        let invalid = || Reply::new(Code::BadArgument, format!("Invalid argument {}", quote(word)));
        let address = parse_address(word).ok_or_else(invalid)?;
        self.start(inspector.fetch_descriptor(address, servers(command, &options, inspector)?))
    }

    pub(super) fn post(
        &self,
        command: &Command<'_>,
        inspector: &Inspector,
    ) -> Result<Reply, Reply> {
        let ([], options) = command.with_options(&["SERVER", "HSADDRESS"])?;
        let servers = servers(command, &options, inspector)?;
        let address = options.iter().rfind(|(name, _)| *name == "HSADDRESS").map(|(_, word)| {
            parse_address(word).ok_or_else(|| Reply::new(Code::Syntax, "Malformed onion address"))
        });
        let text = command.data().trim_end().to_owned() + "\n";
        match inspector.post_descriptor(text, address.transpose()?, servers) {
            Some(upload) => self.start(upload),
            None => Err(Reply::new(Code::InvalidDescriptor, "Invalid descriptor")),
        }
    }

    fn start(&self, transfer: impl Future<Output = ()> + Send + 'static) -> Result<Reply, Reply> {
        let permit = self.0.clone().try_acquire_owned();
        let permit =
            permit.map_err(|_| Reply::new(Code::Failed, "Too many transfers under way"))?;
        tokio::spawn(async move {
            let _offline = tokio::time::timeout(TRANSFER_TIMEOUT, transfer).await;
            drop(permit);
        });
        Ok(Reply::ok())
    }
}

/// The relays that the command's `SERVER` arguments name. Each must be in the consensus.
fn servers(
    command: &Command<'_>,
    options: &Options<'_>,
    inspector: &Inspector,
) -> Result<Vec<RelayIdentity>, Reply> {
    let named = options.iter().filter(|(name, _)| *name == "SERVER");
    if named.clone().count() > MAX_SERVERS {
        return Err(command.misused("there are too many servers"));
    }
    let find = |word: &str| {
        let listed = fingerprint(word).and_then(|relay| inspector.listed_relay(&relay));
        listed.ok_or_else(|| {
            Reply::new(Code::UnknownEntity, format!("Server {} not found", quote(word)))
        })
    };
    named.map(|(_, word)| find(word)).collect()
}

/// `$FINGERPRINT~NICKNAME`, of which only the fingerprint is needed.
pub(super) fn fingerprint(word: &str) -> Option<RelayIdentity> {
    let hex = word.trim_start_matches('$').split(['~', '=']).next()?;
    let rsa = HEXUPPER_PERMISSIVE.decode(hex.as_bytes()).ok()?.try_into().ok()?;
    Some(RelayIdentity { rsa, ed25519: None })
}
