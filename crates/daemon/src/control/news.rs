//! What happens on the network, in tor's words (control-spec, section 4.1).

use data_encoding::BASE64_NOPAD;
use tearless_channel::events::{EventKind, Transfer, TransferStep};
use tearless_channel::{Error, Phase};
use tearless_circuits::Network;

use super::reply::Line;
use super::{Events, bare, circuits, directory, syntax};
use crate::status::ServiceReport;

impl Events {
    pub(crate) fn network_news(&self, news: &EventKind) {
        match news {
            EventKind::Bootstrap(phase) => {
                self.emit("STATUS_CLIENT", &bootstrap(*phase));
                match phase.tag {
                    "enough_dirinfo" => self.emit("STATUS_CLIENT", "NOTICE ENOUGH_DIR_INFO"),
                    "done" => self.emit("STATUS_CLIENT", "NOTICE CIRCUIT_ESTABLISHED"),
                    _ => {}
                }
            }
            EventKind::Circuit(change) => self.emit_with("CIRC", || circuits::change(change)),
            EventKind::Stream(change) => self.emit_with("STREAM", || circuits::stream(change)),
            EventKind::Descriptor(transfer) => self.transfer(transfer),
            _ => {}
        }
    }

    pub(crate) fn consensus_arrived(&self, network: &Network) {
        self.emit("STATUS_CLIENT", "NOTICE CONSENSUS_ARRIVED");
        self.emit_lines("NEWCONSENSUS", || {
            vec![Line::Data("NEWCONSENSUS".into(), directory::statuses(network, |_, _| true))]
        });
    }

    /// Tearless's own.
    pub(crate) fn service_changed(&self, service: &ServiceReport) {
        self.emit_with("ONION_STATUS", || {
            let address = service.address.trim_end_matches(".onion");
            let mut line = format!("{address} {}", service.state.to_string().to_uppercase());
            if !service.problems.is_empty() {
                let causes: Vec<_> = service.problems.iter().map(|p| p.cause.keyword()).collect();
                let summary = syntax::quoted(service.summary().as_bytes());
                line += &format!(" REASONS={} SUMMARY={summary}", causes.join(","));
            }
            line
        });
    }

    fn transfer(&self, Transfer { address, blinded_id, directory, step }: &Transfer) {
        let address = address.map_or_else(|| "UNKNOWN".into(), bare);
        let directory = circuits::relay_name(directory);
        let id = BASE64_NOPAD.encode(blinded_id.as_ref());
        let refusal = |error: &Error, name| match error {
            Error::Status(_) => Some(name),
            _ => Some("UNEXPECTED"),
        };
        // A fetch that has ended has content, which is empty if it failed.
        let (action, reason, content) = match step {
            TransferStep::Requested => ("REQUESTED", None, None),
            TransferStep::Received(text) => ("RECEIVED", None, Some(&**text)),
            TransferStep::NotFound => ("FAILED", Some("NOT_FOUND"), Some("")),
            TransferStep::Invalid => ("FAILED", Some("BAD_DESC"), Some("")),
            TransferStep::FetchFailed(error) => {
                ("FAILED", refusal(error, "QUERY_REJECTED"), Some(""))
            }
            TransferStep::Uploading => ("UPLOAD", None, None),
            TransferStep::Uploaded => ("UPLOADED", None, None),
            TransferStep::UploadFailed(error) => {
                ("FAILED", refusal(error, "UPLOAD_REJECTED"), None)
            }
        };
        self.emit_with("HS_DESC", || {
            let is_fetch = content.is_some() || action == "REQUESTED";
            let authorisation = if is_fetch { "NO_AUTH" } else { "UNKNOWN" };
            let reason = reason.map(|reason| format!(" REASON={reason}")).unwrap_or_default();
            format!("{action} {address} {authorisation} {directory} {id}{reason}")
        });
        if let Some(text) = content {
            self.emit_lines("HS_DESC_CONTENT", || {
                let heading = format!("HS_DESC_CONTENT {address} {id} {directory}");
                vec![Line::Data(heading, text.lines().map(String::from).collect())]
            });
        }
    }
}

pub(super) fn bootstrap(Phase { percent, tag, summary }: Phase) -> String {
    format!("NOTICE BOOTSTRAP PROGRESS={percent} TAG={tag} SUMMARY=\"{summary}\"")
}
