//! The runtime that `tor-guardmgr` asks for: tokio's tasks, our clock, and no network.
//!
//! The algorithm opens no connection. Each of Arti's own runtimes would bring a second TLS library.

use std::borrow::Cow;
use std::io;
use std::pin::Pin;
use std::task::{Context, Poll};

use async_trait::async_trait;
use futures::future::BoxFuture;
use futures::task::{FutureObj, Spawn, SpawnError};
use futures::{AsyncRead, AsyncWrite, FutureExt};
use tearless_host::TaskGroup;
use tokio::runtime::Handle;
use tor_rtcompat::tls::{TlsAcceptorSettings, TlsConnector};
use tor_rtcompat::unimpl::{FakeListener, FakeStream};
use tor_rtcompat::{
    Blocking, CertifiedConn, CompoundRuntime, NetStreamProvider, RealCoarseTimeProvider, StreamOps,
    TcpListenOptions, TlsProvider, UdpProvider, UdpSocket, UnixListenOptions,
};

use super::provider::GuardClock;

type Address = std::net::SocketAddr;
type UnixAddress = std::os::unix::net::SocketAddr;

pub(super) type Runtime =
    CompoundRuntime<Tasks, GuardClock, RealCoarseTimeProvider, Offline, Offline, Offline, Offline>;

pub(super) fn new(runtime: Handle, group: TaskGroup, clock: GuardClock) -> Runtime {
    let coarse_clock = RealCoarseTimeProvider::new();
    let tasks = Tasks { runtime, group };
    CompoundRuntime::new(tasks, clock, coarse_clock, Offline, Offline, Offline, Offline)
}

#[derive(Clone)]
pub(super) struct Tasks {
    runtime: Handle,
    group: TaskGroup,
}

impl Spawn for Tasks {
    fn spawn_obj(&self, task: FutureObj<'static, ()>) -> Result<(), SpawnError> {
        let _inside = self.runtime.enter();
        self.group.spawn(task);
        Ok(())
    }
}

impl Blocking for Tasks {
    type ThreadHandle<T: Send + 'static> = BoxFuture<'static, T>;

    fn spawn_blocking<F, T>(&self, work: F) -> Self::ThreadHandle<T>
    where
        F: FnOnce() -> T + Send + 'static,
        T: Send + 'static,
    {
        self.runtime.spawn_blocking(work).map(|result| result.expect("the work panicked")).boxed()
    }

    fn reenter_block_on<F: Future<Output: Send + 'static>>(&self, future: F) -> F::Output {
        self.runtime.block_on(future)
    }
}

/// Refuses to make any socket.
#[derive(Clone)]
pub(super) struct Offline;

/// The sockets that [`Offline`] makes, of which there are none.
pub(super) enum NoSocket {}

fn refuse<T>() -> io::Result<T> {
    Err(io::ErrorKind::Unsupported.into())
}

macro_rules! refuse_streams {
    ($address:ty, $listen_options:ty) => {
        #[async_trait]
        impl NetStreamProvider<$address> for Offline {
            type Stream = FakeStream;
            type Listener = FakeListener<$address>;
            type ConnectOptions = ();
            type ListenOptions = $listen_options;

            async fn connect(&self, _: &$address, _: &()) -> io::Result<FakeStream> {
                refuse()
            }

            async fn listen(
                &self,
                _: &$address,
                _: &$listen_options,
            ) -> io::Result<Self::Listener> {
                refuse()
            }
        }
    };
}
refuse_streams!(Address, TcpListenOptions);
refuse_streams!(UnixAddress, UnixListenOptions);

#[async_trait]
impl UdpProvider for Offline {
    type UdpSocket = NoSocket;

    async fn bind(&self, _: &Address) -> io::Result<NoSocket> {
        refuse()
    }
}

impl TlsProvider<FakeStream> for Offline {
    type Connector = Self;
    type TlsStream = NoSocket;
    type Acceptor = Self;
    type TlsServerStream = NoSocket;

    fn tls_connector(&self) -> Self {
        Self
    }

    fn tls_acceptor(&self, _: TlsAcceptorSettings) -> io::Result<Self> {
        refuse()
    }

    fn supports_keying_material_export(&self) -> bool {
        false
    }
}

#[async_trait]
impl TlsConnector<FakeStream> for Offline {
    type Conn = NoSocket;

    async fn negotiate_unvalidated(&self, _: FakeStream, _: &str) -> io::Result<NoSocket> {
        refuse()
    }
}

#[async_trait]
impl UdpSocket for NoSocket {
    async fn recv(&self, _: &mut [u8]) -> io::Result<(usize, Address)> {
        match *self {}
    }

    async fn send(&self, _: &[u8], _: &Address) -> io::Result<usize> {
        match *self {}
    }

    fn local_addr(&self) -> io::Result<Address> {
        match *self {}
    }
}

impl StreamOps for NoSocket {}

impl CertifiedConn for NoSocket {
    fn export_keying_material(&self, _: usize, _: &[u8], _: Option<&[u8]>) -> io::Result<Vec<u8>> {
        match *self {}
    }

    fn peer_certificate(&self) -> io::Result<Option<Cow<'_, [u8]>>> {
        match *self {}
    }

    fn own_certificate(&self) -> io::Result<Option<Cow<'_, [u8]>>> {
        match *self {}
    }
}

impl AsyncRead for NoSocket {
    fn poll_read(
        self: Pin<&mut Self>,
        _: &mut Context<'_>,
        _: &mut [u8],
    ) -> Poll<io::Result<usize>> {
        match *self {}
    }
}

impl AsyncWrite for NoSocket {
    fn poll_write(self: Pin<&mut Self>, _: &mut Context<'_>, _: &[u8]) -> Poll<io::Result<usize>> {
        match *self {}
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        match *self {}
    }

    fn poll_close(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        match *self {}
    }
}
