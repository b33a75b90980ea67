//! Takes an onion service's descriptor to or from one directory
//! (<https://spec.torproject.org/rend-spec/hsdesc.html>).

use data_encoding::BASE64_NOPAD;
use tearless_channel::events::{EventKind, Transfer, TransferStep};
use tearless_channel::{Circuit, Error, Role, http};
use tearless_dir::Purpose;
use tearless_proto::onion::{Descriptor, DescriptorEnvelope, DescriptorError};
use tearless_proto::{RelayIdentity, Target};
use tor_hscrypto::pk::{HsBlindId, HsId};

use crate::{AttemptTimer, HedgedAttempts, Network};

/// A request goes through four relays. Stock directories take a moment over it, and a descriptor is
/// some thirty cells.
const EXCHANGE_HOPS: u32 = 2 * 4;

/// Fetches or uploads one service's descriptor at one directory.
#[derive(Clone, Copy)]
pub struct HsDirRequest<'a> {
    /// The network that the directory is in.
    pub network: &'a Network,
    /// The service, if it is known. Only events use it.
    pub address: Option<HsId>,
    /// The key under which the directory stores the descriptor.
    pub blinded_id: HsBlindId,
    /// The directory.
    pub directory: &'a Target,
}

impl HsDirRequest<'_> {
    /// Tells listeners how far the transfer is.
    pub fn report(&self, step: TransferStep) {
        let Self { address, blinded_id, .. } = *self;
        let directory = *self.directory.identity();
        self.network
            .events()
            .emit(|| EventKind::Descriptor(Transfer { address, blinded_id, directory, step }));
    }

    /// A circuit to the directory.
    pub async fn reach(&self, role: Role, timer: &AttemptTimer) -> Result<Circuit, Error> {
        if let Some(address) = self.address {
            timer.name_service(address);
        }
        self.network.try_circuit(role, Purpose::Onion(self.directory), timer).await
    }

    /// What the directory holds, unchecked. The caller reports what it turns out to be.
    pub async fn fetch(&self, timer: &AttemptTimer) -> Result<Vec<u8>, Error> {
        self.report(TransferStep::Requested);
        self.fetch_unreported(timer).await.inspect_err(|error| match error {
            Error::Status(404) => self.report(TransferStep::NotFound),
            _ => self.report(TransferStep::FetchFailed(error.clone())),
        })
    }

    /// Like [`Self::fetch`], but it makes no events.
    pub async fn fetch_unreported(&self, timer: &AttemptTimer) -> Result<Vec<u8>, Error> {
        let path = format!("/tor/hs/3/{}", BASE64_NOPAD.encode(self.blinded_id.as_ref()));
        let circuit = self.reach(Role::ClientDirectory, timer).await?;
        timer.step(EXCHANGE_HOPS, http::get(&circuit, &path, &[], Descriptor::MAX_LEN)).await
    }

    /// Sends a descriptor over a circuit from [`Self::reach`].
    pub async fn post(
        &self,
        circuit: &Circuit,
        text: &str,
        timer: &AttemptTimer,
    ) -> Result<(), Error> {
        let post = timer.step(EXCHANGE_HOPS, http::post(circuit, "/tor/hs/3/publish", text));
        let overdue_after = self.network.timeouts().estimate(EXCHANGE_HOPS);
        self.network.count_use(circuit, Some(overdue_after), post).await
    }

    /// Reports how an upload ended.
    pub fn report_upload(&self, outcome: &Result<(), Error>) {
        self.report(match outcome {
            Ok(()) => TransferStep::Uploaded,
            Err(error) => TransferStep::UploadFailed(error.clone()),
        });
    }
}

impl Network {
    /// Uploads a descriptor that someone else has made to those of `servers` that are listed, and
    /// returns when all have answered or failed. Events say which.
    pub async fn post_descriptor(
        &self,
        text: &str,
        address: Option<HsId>,
        servers: Vec<RelayIdentity>,
    ) -> Result<(), DescriptorError> {
        let blinded_id = DescriptorEnvelope::verify(text, self.now())?.blinded_id.into();
        let view = self.directory().view().await;
        let post = async |directory: Target| {
            let hs_dir = HsDirRequest { network: self, address, blinded_id, directory: &directory };
            hs_dir.report(TransferStep::Uploading);
            let attempt = |timer, _| async move {
                let circuit = hs_dir.reach(Role::ServiceDirectory, &timer).await?;
                hs_dir.post(&circuit, text, &timer).await
            };
            hs_dir.report_upload(&HedgedAttempts::new(self).first_success(2, attempt).await);
        };
        let directories: Vec<_> = servers.iter().filter_map(|server| view.relay(server)).collect();
        futures::future::join_all(directories.into_iter().map(post)).await;
        Ok(())
    }
}
