//! Reach and host Tor onion services from a Rust program.
//!
//! A [`Tor`] is one instance, with its own guards and data directory. [`Tor::connect`] opens a
//! [`Stream`] to an onion service or through an exit. [`Tor::host`] starts a [`Service`], and
//! [`Service::accept`] takes its visitors' streams.
//!
//! ```no_run
//! use tearless_onion::{Config, IsolationToken, ServiceConfig, Tor};
//! use tokio::io::{AsyncReadExt, AsyncWriteExt};
//!
//! # async fn example() -> Result<(), Box<dyn std::error::Error>> {
//! let tor = Tor::new(Config::new("data"))?;
//! let service = tor.host(ServiceConfig::new("data/site"))?;
//! service.reachable().await;
//!
//! let host = service.hostname();
//! tokio::spawn(async move {
//!     while let Ok(mut visitor) = service.accept().await {
//!         let _gone = visitor.write_all(b"Hello").await;
//!     }
//! });
//!
//! let mut stream = tor.connect(&host, 80, IsolationToken::new()).await?;
//! let mut greeting = String::new();
//! stream.read_to_string(&mut greeting).await?;
//! # Ok(())
//! # }
//! ```
//!
//! The library runs on tokio, and logs through `tracing`. It installs nothing process-wide: no
//! logger, signal handler, panic hook or limit. Any number of instances can share a process.
//!
//! Most programs need only the items at this level. The modules hold what a daemon needs too.
//!
//! | Feature | Effect |
//! |---|---|
//! | `vendored-openssl` (default) | Builds in the OpenSSL whose TLS hello is tor's. Without it, the system's is linked |
//! | `axum` | A [`Service`] is a listener for `axum::serve`, and handlers get `ConnectInfo<Circuit>` |

pub mod cluster;
pub mod config;
mod directory;
pub mod events;
pub mod health;
pub mod inspect;
mod instance;
pub mod keys;
pub mod relay;
pub mod service;
pub mod socks;
mod stream;
mod tor;

pub use config::Config;
pub use directory::StartError;
pub use instance::TaskFailure;
pub use service::{HostError, Service, ServiceConfig};
pub use stream::{Circuit, Stream};
pub use tearless_client::{ConnectError, IsolationToken};
pub use tor::Tor;
pub use tor_hscrypto::pk::HsId;

/// The passes that a client keeps on disk, for the sites that its user has chosen.
///
/// The functions take a data directory, and work whether or not an instance is using it.
pub mod wallet {
    pub use tearless_client::Spending;
    pub use tearless_client::wallet::{Entry, Reason, Storage, WalletError, forget, keep, list};
    pub use tearless_pass::MAX_BATCH;

    /// The most sites that one wallet keeps.
    pub const MAX_SITES: usize = tearless_pass::Wallet::MAX_SERVICES;
}
