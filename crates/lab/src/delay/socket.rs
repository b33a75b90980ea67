//! The sockets of the lab's proxies, and the thread that serves them.

use std::io;
use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4};

use anyhow::{Context, Result};
use socket2::{Domain, Socket, Type};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::runtime::{Builder, Handle, Runtime};
use tokio::time::sleep;

use crate::process::POLL_INTERVAL;

/// The size of a socket buffer that is too small to hide a backlog. The kernel doubles it.
pub(crate) const SMALL_BUFFER: usize = 16 << 10;
/// Ethernet's segment size. Senders size their buffers, and tor its writes, by the segment, so
/// loopback's 64 kB would let megabytes queue in the kernel.
const SEGMENT_BYTES: u32 = 1460;
const BACKLOG: i32 = 1024;

pub(crate) fn bound_to(address: SocketAddrV4) -> io::Result<Socket> {
    let socket = Socket::new(Domain::IPV4, Type::STREAM, None)?;
    socket.set_reuse_address(address.port() != 0)?;
    // Nagle's algorithm would add a delay of its own.
    socket.set_tcp_nodelay(true)?;
    socket.set_tcp_mss(SEGMENT_BYTES)?;
    socket.set_send_buffer_size(4 * SMALL_BUFFER)?;
    socket.bind(&address.into())?;
    Ok(socket)
}

/// Accepted connections inherit the listener's options.
pub(crate) fn listen(address: SocketAddrV4) -> Result<Socket> {
    let listener = bound_to(address).and_then(|socket| socket.listen(BACKLOG).map(|()| socket));
    listener.with_context(|| format!("cannot listen on {address}"))
}

pub(crate) async fn connect(socket: Socket, to: SocketAddrV4) -> io::Result<TcpStream> {
    socket.set_nonblocking(true)?;
    TcpSocket::from_std_stream(socket.into()).connect(to.into()).await
}

/// One thread for any number of listeners and connections, which end on drop.
#[derive(Debug)]
pub(crate) struct Reactor {
    handle: Handle,
    runtime: Option<Runtime>,
}

impl Reactor {
    pub(crate) fn start() -> io::Result<Self> {
        let mut builder = Builder::new_multi_thread();
        let runtime = builder.worker_threads(1).thread_name("proxy").enable_all().build()?;
        Ok(Self { handle: runtime.handle().clone(), runtime: Some(runtime) })
    }

    /// Calls `serve` with each connection to `listener`, and the address that it comes from.
    pub(crate) fn serve<Served>(
        &self,
        listener: Socket,
        serve: impl Fn(TcpStream, Ipv4Addr) -> Served + Send + 'static,
    ) -> io::Result<()>
    where
        Served: Future<Output = io::Result<()>> + Send + 'static,
    {
        let _inside = self.handle.enter();
        listener.set_nonblocking(true)?;
        let listener = TcpListener::from_std(listener.into())?;
        self.handle.spawn(async move {
            loop {
                match listener.accept().await {
                    Ok((connection, SocketAddr::V4(source))) => {
                        tokio::spawn(serve(connection, *source.ip()));
                    }
                    _ => sleep(POLL_INTERVAL).await,
                }
            }
        });
        Ok(())
    }
}

impl Drop for Reactor {
    /// A runtime's own drop would panic inside a task of another runtime.
    fn drop(&mut self) {
        if let Some(runtime) = self.runtime.take() {
            runtime.shutdown_background();
        }
    }
}
