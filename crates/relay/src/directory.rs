//! What a relay serves over BEGIN_DIR: the network's directory
//! (<https://spec.torproject.org/dir-spec/index.html>), and onion descriptors
//! (<https://spec.torproject.org/rend-spec/hsdesc-outer.html>).

#[cfg(test)]
mod fuzz;
mod onion_store;
mod request;
mod streams;

use std::collections::VecDeque;
use std::io::Read;
use std::sync::{Arc, Mutex};
use std::time::SystemTime;

use flate2::Compression;
use flate2::read::ZlibEncoder;
use tearless_dir::{Certificate, Documents};
use tearless_host::lock;
use tearless_proto::onion::DescriptorEnvelope;

use crate::RelayContext;
use onion_store::Store;
use request::Request;
pub(crate) use streams::DirectoryStreams;

/// A piece of a reply, which all who are sent it share.
type Part = Arc<[u8]>;

pub(crate) struct Directory {
    onions: Mutex<Store>,
    consensus: Mutex<Option<ServedConsensus>>,
    own_descriptor: Mutex<Option<Part>>,
}

/// The consensus that was last asked for, in both encodings.
struct ServedConsensus {
    valid_after: SystemTime,
    plain: Part,
    compressed: Part,
}

impl Directory {
    pub(crate) fn new(onion_bytes: usize) -> Self {
        let onions = Mutex::new(Store::new(onion_bytes));
        Self { onions, consensus: Mutex::default(), own_descriptor: Mutex::default() }
    }

    /// From now on this is what a client gets that has the relay in a `Bridge` line.
    pub(crate) fn set_own_descriptor(&self, text: &str) {
        *lock(&self.own_descriptor) = Some(text.as_bytes().into());
    }

    /// The parts of the HTTP reply. `anonymous` says that the request came through another relay.
    fn answer(
        &self,
        relay: &RelayContext,
        request: Request<'_>,
        anonymous: bool,
    ) -> VecDeque<Part> {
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

    /// The body of the reply, or the HTTP status with which to refuse.
    fn find(
        &self,
        relay: &RelayContext,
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
        let unless_empty = |parts: Vec<Part>| if parts.is_empty() { Err(404) } else { Ok(parts) };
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
                let is_wanted = |certificate: &&Certificate| {
                    wanted.is_empty() || wanted.iter().any(|name| name.matches(certificate))
                };
                let documents = documents()?;
                let found = documents.certificates.iter().filter(is_wanted);
                unless_empty(found.map(|certificate| certificate.text.clone()).collect())
            }
            Request::Microdescriptors(digests) => {
                let documents = documents()?;
                let found = digests.iter().filter_map(|id| documents.microdescriptors.get(id));
                unless_empty(found.cloned().collect())
            }
            Request::KeyList(digest) => {
                let documents = documents()?;
                let list = documents.key_lists.iter().find(|list| *list.consensus() == digest);
                Ok(vec![list.ok_or(404u16)?.encoded().clone()])
            }
            Request::OwnDescriptor => {
                unless_empty(Vec::from_iter(lock(&self.own_descriptor).clone()))
            }
            Request::StoreRelayDescriptor(text) => match authority {
                Some(authority) if authority.receive_descriptor(text) => Ok(Vec::new()),
                _ => Err(400),
            },
            // A client or service that asked directly would show us its address, so that must not
            // work.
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
                if !lock(&self.onions).insert(&envelope, text.as_bytes(), now) {
                    return Err(400);
                }
                tracing::debug!("Stored an onion descriptor.");
                Ok(Vec::new())
            }
        }
    }

    /// Compresses each consensus once, so that asking for it costs us no work.
    fn consensus(&self, documents: &Documents, deflate: bool) -> Part {
        let mut last = lock(&self.consensus);
        last.take_if(|last| last.valid_after != documents.valid_after);
        let served = last.get_or_insert_with(|| {
            let text = documents.consensus.as_bytes();
            let mut compressed = Vec::new();
            ZlibEncoder::new(text, Compression::default())
                .read_to_end(&mut compressed)
                .expect("memory can be read");
            ServedConsensus {
                valid_after: documents.valid_after,
                plain: text.into(),
                compressed: compressed.into(),
            }
        });
        if deflate { served.compressed.clone() } else { served.plain.clone() }
    }
}
