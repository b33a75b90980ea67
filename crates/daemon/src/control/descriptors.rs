//! HSFETCH and HSPOST, on which Onionbalance is built (control-spec, sections 3.26 and 3.29).
//! Both answer at once, and events tell how they went.

use std::sync::Arc;
use std::time::Duration;

use data_encoding::HEXUPPER_PERMISSIVE;
use tearless_dir::View;
use tearless_proto::RelayIdentity;
use tearless_proto::onion::{Blinded, DescriptorEnvelope};
use tokio::sync::Semaphore;
use tor_hscrypto::pk::{HsBlindId, HsId};

use super::parse_address;
use super::reply::{Code, Reply};
use super::syntax::{Command, Options};
use crate::daemon::Daemon;
use tearless_torrc::quote;

/// Onionbalance asks for all the instances of all its services at once.
pub(super) const MAX_ERRANDS: usize = 256;
const MAX_SERVERS: usize = 32;
const PATIENCE: Duration = Duration::from_secs(300);

/// One controller's transfers. They outlast its connection, as a script may post and hang up.
pub(super) struct Errands(Arc<Semaphore>);

impl Default for Errands {
    fn default() -> Self {
        Self(Semaphore::new(MAX_ERRANDS).into())
    }
}

impl Errands {
    pub(super) fn fetch(&self, command: &Command<'_>, daemon: &Daemon) -> Result<Reply, Reply> {
        let ([word], options) = command.with_options(&["SERVER"])?;
        let invalid = || Reply::new(Code::BadArgument, format!("Invalid argument {}", quote(word)));
        let address = parse_address(word).ok_or_else(invalid)?;
        let servers = servers(command, &options, daemon)?;
        // All are made now, so that one which starts after NEWNYM is not for the new identity.
        let fetch = |servers| daemon.client.fetch_descriptor(address, servers);
        let fetches: Vec<_> = match servers.is_empty() {
            true => vec![fetch(Vec::new())],
            false => servers.into_iter().map(|server| fetch(vec![server])).collect(),
        };
        self.run(async move {
            for fetch in fetches {
                fetch.await;
            }
        })
    }

    pub(super) fn post(&self, command: &Command<'_>, daemon: &Daemon) -> Result<Reply, Reply> {
        let ([], options) = command.with_options(&["SERVER", "HSADDRESS"])?;
        let mut servers = servers(command, &options, daemon)?;
        let address = options.iter().rfind(|(name, _)| *name == "HSADDRESS").map(|(_, word)| {
            parse_address(word).ok_or_else(|| Reply::new(Code::Syntax, "Malformed onion address"))
        });
        let address = address.transpose()?;
        let network = daemon.network.clone();
        let text = command.data().trim_end().to_owned() + "\n";
        let envelope = DescriptorEnvelope::verify(&text, network.now());
        let envelope =
            envelope.map_err(|_| Reply::new(Code::InvalidDescriptor, "Invalid descriptor"))?;
        self.run(async move {
            if servers.is_empty() {
                servers = responsible(
                    &*network.directory().view().await,
                    envelope.blinded_id.into(),
                    address,
                );
            }
            let _verified_above = network.post_descriptor(&text, address, servers).await;
        })
    }

    fn run(&self, errand: impl Future<Output = ()> + Send + 'static) -> Result<Reply, Reply> {
        let place = self.0.clone().try_acquire_owned();
        let place = place.map_err(|_| Reply::new(Code::Failed, "Too many transfers under way"))?;
        tokio::spawn(async move {
            let _offline = tokio::time::timeout(PATIENCE, errand).await;
            drop(place);
        });
        Ok(Reply::ok())
    }
}

/// Without an address, the descriptor is taken to be for the current period.
fn responsible(view: &View, id: HsBlindId, address: Option<HsId>) -> Vec<RelayIdentity> {
    let blinded = |period| Some(Blinded::new(address?, period)?.id);
    let period = view.publication_periods().into_iter().find(|period| blinded(*period) == Some(id));
    let directories = view.directories_to_fill(id, period.unwrap_or(view.time_period()));
    directories.iter().map(|directory| *directory.identity()).collect()
}

fn servers(
    command: &Command<'_>,
    options: &Options<'_>,
    daemon: &Daemon,
) -> Result<Vec<RelayIdentity>, Reply> {
    let view = daemon.network.directory().usable_view();
    let listed = |word| Some(*view.as_ref()?.relay(&fingerprint(word)?)?.identity());
    let find = |&(_, word): &(_, _)| {
        let unknown =
            || Reply::new(Code::UnknownEntity, format!("Server {} not found", quote(word)));
        listed(word).ok_or_else(unknown)
    };
    let named = options.iter().filter(|(name, _)| *name == "SERVER");
    if named.clone().count() > MAX_SERVERS {
        return Err(command.misused("there are too many servers"));
    }
    named.map(find).collect()
}

/// `$FINGERPRINT~NICKNAME`, of which only the fingerprint is needed.
pub(super) fn fingerprint(word: &str) -> Option<RelayIdentity> {
    let hex = word.trim_start_matches('$').split(['~', '=']).next()?;
    let rsa = HEXUPPER_PERMISSIVE.decode(hex.as_bytes()).ok()?.try_into().ok()?;
    Some(RelayIdentity { rsa, ed25519: None })
}
