//! What a relay serves over BEGIN_DIR: the network's directory, and onion descriptors.

mod exchanges;
#[cfg(test)]
mod fuzz;
mod onion_store;
mod request;

use std::collections::VecDeque;
use std::io::Read;
use std::sync::{Arc, Mutex};
use std::time::SystemTime;

use flate2::Compression;
use flate2::read::ZlibEncoder;
use tearless_dir::{Certificate, Documents};
use tearless_host::lock;
use tearless_proto::onion::DescriptorEnvelope;

use crate::Running;
pub(crate) use exchanges::Exchanges;
use onion_store::Store;
use request::Request;

type Part = Arc<[u8]>;

pub(crate) struct Directory {
    onions: Mutex<Store>,
    /// The last consensus served: its time, its text, and its text compressed.
    consensus: Mutex<Option<(SystemTime, Part, Part)>>,
}

impl Directory {
    pub(crate) fn new(onion_bytes: usize) -> Self {
        Self { onions: Mutex::new(Store::new(onion_bytes)), consensus: Mutex::default() }
    }

    /// The parts of the HTTP reply. `anonymous` says that the request came through another relay.
    fn answer(&self, relay: &Running, request: Request<'_>, anonymous: bool) -> VecDeque<Part> {
        let now = relay.network.now();
        let encoding = match request {
            Request::Consensus { deflate: true, .. } => "deflate",
            _ => "identity",
        };
        let (status, encoding, body) = match self.find(relay, request, anonymous, now) {
            Ok(body) => (200, encoding, body),
            Err(status) => (status, "identity", Vec::new()),
        };
        let reason = match status {
            200 => "OK",
            304 => "Not modified",
            400 => "Bad request",
            404 => "Not found",
            _ => "Unavailable",
        };
        let head = format!(
            "HTTP/1.0 {status} {reason}\r\nDate: {}\r\nContent-Encoding: {encoding}\r\nContent-Length: {}\r\n\r\n",
            httpdate::fmt_http_date(now),
            body.iter().map(|part| part.len()).sum::<usize>(),
        );
        [head.as_bytes().into()].into_iter().chain(body).collect()
    }

    fn find(
        &self,
        relay: &Running,
        request: Request<'_>,
        anonymous: bool,
        now: SystemTime,
    ) -> Result<Vec<Part>, u16> {
        let authority = relay.config.authority.as_ref();
        let documents = || match authority {
            Some(authority) => authority.documents().ok_or(404u16),
            None => relay
                .network
                .directory()
                .usable_view()
                .and_then(|view| view.documents().cloned())
                .ok_or(404),
        };
        let any = |parts: Vec<Part>| if parts.is_empty() { Err(404) } else { Ok(parts) };
        match request {
            Request::Bad(status) => Err(status),
            Request::Consensus { since, deflate } => {
                let documents = documents()?;
                if since >= Some(documents.valid_after) {
                    return Err(304);
                }
                tracing::debug!("Served the consensus.");
                Ok(vec![self.consensus(&documents, deflate)])
            }
            Request::Certificates(wanted) => {
                let is_wanted = |found: &&Certificate| {
                    wanted.is_empty()
                        || wanted.iter().any(|(authority, key)| {
                            *authority == found.authority
                                && key.is_none_or(|key| key == found.signing_key)
                        })
                };
                any(documents()?
                    .certificates
                    .iter()
                    .filter(is_wanted)
                    .map(|found| found.text.clone())
                    .collect())
            }
            Request::Microdescriptors(digests) => {
                let documents = documents()?;
                any(digests
                    .iter()
                    .filter_map(|digest| documents.microdescriptors.get(digest).cloned())
                    .collect())
            }
            Request::KeyList(digest) => {
                let documents = documents()?;
                let list = documents.key_lists.iter().find(|list| *list.consensus() == digest);
                Ok(vec![list.ok_or(404u16)?.encoded().clone()])
            }
            Request::StoreRelayDescriptor(text) => authority
                .is_some_and(|authority| authority.receive_descriptor(text))
                .then(Vec::new)
                .ok_or(400),
            // Serving these to someone whose address we see would invite giving it away.
            Request::OnionDescriptor(_) | Request::StoreOnionDescriptor(_) if !anonymous => {
                Err(503)
            }
            Request::OnionDescriptor(id) => {
                let text = lock(&self.onions).fetch(&id, now).ok_or(404u16)?;
                tracing::debug!("Served an onion descriptor.");
                Ok(vec![text])
            }
            Request::StoreOnionDescriptor(text) => {
                let envelope = DescriptorEnvelope::verify(text, now).map_err(|_| 400u16)?;
                lock(&self.onions)
                    .insert(&envelope, text.as_bytes(), now)
                    .then_some(())
                    .ok_or(400u16)?;
                tracing::debug!("Stored an onion descriptor.");
                Ok(Vec::new())
            }
        }
    }

    /// Compresses each consensus once, so that asking for it costs us no work.
    fn consensus(&self, documents: &Documents, deflate: bool) -> Part {
        let mut last = lock(&self.consensus);
        last.take_if(|last| last.0 != documents.valid_after);
        let (_, plain, compressed) = last.get_or_insert_with(|| {
            let text = documents.consensus.as_bytes();
            let mut compressed = Vec::new();
            ZlibEncoder::new(text, Compression::default())
                .read_to_end(&mut compressed)
                .expect("memory can be read");
            (documents.valid_after, text.into(), compressed.into())
        });
        if deflate { compressed.clone() } else { plain.clone() }
    }
}
