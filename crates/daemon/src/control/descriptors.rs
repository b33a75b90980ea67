//! HSFETCH and HSPOST, on which Onionbalance is built, and the events about descriptors
//! (<https://spec.torproject.org/control-spec/commands.html#hsfetch>).
//!
//! Both answer at once, and events tell how they went.

use std::sync::Arc;
use std::time::Duration;

use data_encoding::{BASE64_NOPAD, HEXUPPER};
use tearless_onion::HsId;
use tearless_onion::config::RelayIdentity;
use tearless_onion::events::{NetworkError, Transfer, TransferStep};
use tearless_onion::inspect::Inspector;
use tearless_torrc::key_text::{bare, parse_address};
use tearless_torrc::quote;
use tokio::sync::Semaphore;

use super::relays;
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
        let listed =
            relays::named(word, inspector).and_then(|relay| inspector.listed_relay(&relay));
        listed.ok_or_else(|| {
            Reply::new(Code::UnknownEntity, format!("Server {} not found", quote(word)))
        })
    };
    named.map(|(_, word)| find(word)).collect()
}

/// The text of the HS_DESC event for a descriptor that a service has made.
pub(super) fn created(address: HsId, id: impl AsRef<[u8; 32]>) -> String {
    format!("CREATED {} UNKNOWN UNKNOWN {}", bare(address), BASE64_NOPAD.encode(id.as_ref()))
}

/// The text of the HS_DESC event for a step of a transfer.
pub(super) fn step(transfer: &Transfer, inspector: &Inspector) -> String {
    use TransferStep::*;
    let (action, reason) = match &transfer.step {
        Requested => ("REQUESTED", None),
        Received(_) => ("RECEIVED", None),
        Uploading => ("UPLOAD", None),
        Uploaded => ("UPLOADED", None),
        NotFound => ("FAILED", Some("NOT_FOUND")),
        Invalid => ("FAILED", Some("BAD_DESC")),
        FetchFailed(NetworkError::Status(_)) => ("FAILED", Some("QUERY_REJECTED")),
        UploadFailed(NetworkError::Status(_)) => ("FAILED", Some("UPLOAD_REJECTED")),
        FetchFailed(_) | UploadFailed(_) => ("FAILED", Some("UNEXPECTED")),
    };
    let is_upload = matches!(transfer.step, Uploading | Uploaded | UploadFailed(_));
    let auth_type = if is_upload { "UNKNOWN" } else { "NO_AUTH" };
    let TransferNames { address, directory, id } = TransferNames::of(transfer, inspector);
    let mut line = format!("{action} {address} {auth_type} {directory}");
    if !matches!(transfer.step, Uploaded | UploadFailed(_)) {
        line += &format!(" {id}");
    }
    if matches!(transfer.step, Requested | Uploading)
        && let Some(index) = inspector.ring_index(transfer)
    {
        line += &format!(" HSDIR_INDEX={}", HEXUPPER.encode(&index));
    }
    line.extend(reason.map(|reason| format!(" REASON={reason}")));
    line
}

/// The data of the HS_DESC_CONTENT event that follows the end of a fetch. It is empty after a failure.
pub(super) fn content(transfer: &Transfer) -> Option<&str> {
    match &transfer.step {
        TransferStep::Received(text) => Some(text),
        TransferStep::NotFound | TransferStep::Invalid | TransferStep::FetchFailed(_) => Some(""),
        _ => None,
    }
}

/// The first line of that event.
pub(super) fn content_heading(transfer: &Transfer, inspector: &Inspector) -> String {
    let TransferNames { address, directory, id } = TransferNames::of(transfer, inspector);
    format!("HS_DESC_CONTENT {address} {id} {directory}")
}

/// How both kinds of event name a transfer.
struct TransferNames {
    address: String,
    directory: String,
    id: String,
}

impl TransferNames {
    fn of(transfer: &Transfer, inspector: &Inspector) -> Self {
        Self {
            address: transfer.address.map_or_else(|| "UNKNOWN".into(), bare),
            directory: relays::name(&transfer.directory, inspector),
            id: BASE64_NOPAD.encode(transfer.blinded_id.as_ref()),
        }
    }
}
