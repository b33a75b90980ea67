//! What TCP knows about the delivery of a link's bytes. Asking it puts nothing on the wire.

use std::net::SocketAddr;
use std::time::Duration;

/// The socket under a [`Connection`](super::Connection). It does not keep that open.
pub trait Socket: Send + Sync {
    /// What has become of the bytes that were written.
    fn delivery(&self) -> Delivery;

    /// How many bytes more it takes to fill TCP's window and to have one further window waiting, if
    /// that is known.
    fn room(&self) -> Option<usize> {
        None
    }

    /// How long a pause of `length` that begins now would last in tor. Its timers go by the kernel's
    /// coarse clock, which on Debian advances in steps of 4 ms.
    fn coarse_pause(&self, length: Duration) -> Duration {
        length
    }

    /// Closes it now with a reset, and discards what the peer has not acknowledged.
    fn reset(&self);

    /// Which connection it is.
    fn ends(&self) -> Ends;
}

/// The addresses and ports that identify a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ends {
    /// Ours, before any translation on the way.
    pub local: SocketAddr,
    /// The peer's.
    pub peer: SocketAddr,
}

/// What has become of the bytes that were written to a [`Socket`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Delivery {
    /// The peer has acknowledged all that was sent.
    Complete,
    /// It has yet to acknowledge some.
    Pending {
        /// How often in a row TCP has tried again. Each pause is twice the one before.
        retries: u32,
        /// The time since any packet came from the peer.
        last_heard: Duration,
    },
    /// It has acknowledged all that was sent, but has no room for the rest.
    Unread,
    /// The connection has ended.
    Closed,
}

#[cfg(target_os = "linux")]
pub(super) use linux::{share, tells_room};

#[cfg(target_os = "linux")]
mod linux {
    use std::io::{self, ErrorKind};
    use std::os::fd::AsRawFd;
    use std::pin::Pin;
    use std::sync::{Arc, Mutex, Weak};
    use std::task::{Context, Poll};

    use rustix::time::{ClockId, clock_getres, clock_gettime};
    use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
    use tokio::net::TcpStream;

    use super::*;
    use crate::{Duplex, lock};

    const TCP_ESTABLISHED: u8 = 1;
    /// What a smaller window of the peer's counts as, so that there is data to send when it opens.
    const LEAST_PEERS_WINDOW: usize = 8 * 1024;
    /// With tiny segments there might otherwise never be room for a cell.
    const LEAST_WINDOW: usize = 1024;
    /// What stays in the fields that an old kernel or an emulator does not fill.
    const UNTOLD: u32 = u32::MAX;

    /// It is empty once it has been reset.
    type Slot = Mutex<Option<TcpStream>>;

    struct Stream(Arc<Slot>);

    struct Handle {
        slot: Weak<Slot>,
        ends: Ends,
    }

    /// Whether this system says enough of `stream` for [`Socket::room`].
    pub(in crate::transport) fn tells_room(stream: &TcpStream) -> bool {
        tcp_info(stream).is_some_and(|(info, _)| info.tcpi_notsent_bytes != UNTOLD)
    }

    /// Splits `stream` into its bytes and its [`Socket`], at the cost of no second descriptor.
    pub(in crate::transport) fn share(
        stream: TcpStream,
    ) -> io::Result<(impl Duplex, Arc<dyn Socket>)> {
        let ends = Ends { local: stream.local_addr()?, peer: stream.peer_addr()? };
        let slot = Arc::new(Mutex::new(Some(stream)));
        let handle = Handle { slot: Arc::downgrade(&slot), ends };
        Ok((Stream(slot), Arc::new(handle)))
    }

    impl Socket for Handle {
        fn delivery(&self) -> Delivery {
            let info = self.slot.upgrade().and_then(|slot| tcp_info(lock(&slot).as_ref()?));
            let Some((info, queued)) = info.filter(|it| it.0.tcpi_state == TCP_ESTABLISHED) else {
                return Delivery::Closed;
            };
            // What cannot even be sent, as when there is no route, is tried again as a probe.
            let retries = u32::from(info.tcpi_retransmits) + u32::from(info.tcpi_probes);
            if info.tcpi_unacked == 0 && retries == 0 {
                return if queued == 0 { Delivery::Complete } else { Delivery::Unread };
            }
            let last_heard = info.tcpi_last_ack_recv.min(info.tcpi_last_data_recv);
            Delivery::Pending { retries, last_heard: Duration::from_millis(last_heard.into()) }
        }

        fn room(&self) -> Option<usize> {
            let (info, _) = self.slot.upgrade().and_then(|slot| tcp_info(lock(&slot).as_ref()?))?;
            let bytes =
                |segments: u32| (segments as usize).saturating_mul(info.tcpi_snd_mss as usize);
            // tor ignores the peer's window. Behind a local proxy the congestion window says nothing
            // of the line, and seconds of data would wait here in front of every new visitor.
            let peers = (info.tcpi_snd_wnd as usize).max(LEAST_PEERS_WINDOW);
            let window = bytes(info.tcpi_snd_cwnd).clamp(LEAST_WINDOW, peers);
            let room = window.saturating_sub(bytes(info.tcpi_unacked)).saturating_add(window);
            let is_known = info.tcpi_state == TCP_ESTABLISHED && info.tcpi_notsent_bytes != UNTOLD;
            is_known.then(|| room.saturating_sub(info.tcpi_notsent_bytes as usize))
        }

        fn coarse_pause(&self, length: Duration) -> Duration {
            let read = |time| Duration::try_from(time).unwrap_or_default();
            let step = read(clock_getres(ClockId::MonotonicCoarse));
            until_coarse_end(read(clock_gettime(ClockId::Monotonic)), step, length)
        }

        fn reset(&self) {
            if let Some(stream) = self.slot.upgrade().and_then(|slot| lock(&slot).take()) {
                let _already_closed =
                    socket2::SockRef::from(&stream).set_linger(Some(Duration::ZERO));
            }
        }

        fn ends(&self) -> Ends {
            self.ends
        }
    }

    /// The time from `now` until both `length` has passed and a clock that advances by `step` says so.
    fn until_coarse_end(now: Duration, step: Duration, length: Duration) -> Duration {
        let step = step.as_nanos().max(1);
        let left = length.as_nanos().next_multiple_of(step).saturating_sub(now.as_nanos() % step);
        length.max(Duration::from_nanos(left as u64))
    }

    /// TCP's state for `stream`, and how many bytes are unsent or unacknowledged.
    #[allow(unsafe_code)]
    fn tcp_info(stream: &TcpStream) -> Option<(libc::tcp_info, libc::c_int)> {
        let mut queued: libc::c_int = 0;
        let mut len = size_of::<libc::tcp_info>() as libc::socklen_t;
        // SAFETY: The structure holds only integers, so zeros and whatever the kernel writes are
        // valid. The kernel writes at most `len` bytes there, and one integer to `queued`.
        // `stream` keeps the descriptor open.
        unsafe {
            let mut info: libc::tcp_info = std::mem::zeroed();
            (info.tcpi_snd_wnd, info.tcpi_notsent_bytes) = (UNTOLD, UNTOLD);
            let socket = stream.as_raw_fd();
            let place = (&raw mut info).cast();
            let status = libc::getsockopt(socket, libc::SOL_TCP, libc::TCP_INFO, place, &mut len);
            let queue_status = libc::ioctl(socket, libc::TIOCOUTQ, &raw mut queued);
            (status == 0 && queue_status == 0).then_some((info, queued))
        }
    }

    impl Stream {
        fn poll<T>(
            &self,
            poll: impl FnOnce(Pin<&mut TcpStream>) -> Poll<io::Result<T>>,
        ) -> Poll<io::Result<T>> {
            match lock(&self.0).as_mut() {
                Some(stream) => poll(Pin::new(stream)),
                None => Poll::Ready(Err(ErrorKind::ConnectionAborted.into())),
            }
        }
    }

    impl AsyncRead for Stream {
        fn poll_read(
            self: Pin<&mut Self>,
            context: &mut Context<'_>,
            buffer: &mut ReadBuf<'_>,
        ) -> Poll<io::Result<()>> {
            self.poll(|stream| stream.poll_read(context, buffer))
        }
    }

    impl AsyncWrite for Stream {
        fn poll_write(
            self: Pin<&mut Self>,
            context: &mut Context<'_>,
            bytes: &[u8],
        ) -> Poll<io::Result<usize>> {
            self.poll(|stream| stream.poll_write(context, bytes))
        }

        fn poll_write_vectored(
            self: Pin<&mut Self>,
            context: &mut Context<'_>,
            slices: &[io::IoSlice<'_>],
        ) -> Poll<io::Result<usize>> {
            self.poll(|stream| stream.poll_write_vectored(context, slices))
        }

        fn is_write_vectored(&self) -> bool {
            true
        }

        fn poll_flush(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
            self.poll(|stream| stream.poll_flush(context))
        }

        fn poll_shutdown(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
            self.poll(|stream| stream.poll_shutdown(context))
        }
    }

    #[cfg(test)]
    mod tests {
        use tokio::io::{AsyncReadExt, AsyncWriteExt};

        use super::*;

        async fn until(socket: &dyn Socket, is_wanted: impl Fn(Delivery) -> bool) {
            let wait = async {
                while !is_wanted(socket.delivery()) {
                    tokio::time::sleep(Duration::from_millis(10)).await;
                }
            };
            tokio::time::timeout(Duration::from_secs(60), wait).await.unwrap();
        }

        #[test]
        fn a_pause_lasts_until_the_coarse_clock_has_seen_it_pass() {
            let pause = |now, step, length| {
                let [now, step, length] = [now, step, length].map(Duration::from_micros);
                until_coarse_end(now, step, length).as_micros()
            };
            assert_eq!(pause(8000, 4000, 2000), 4000);
            assert_eq!(pause(8500, 4000, 2000), 3500);
            assert_eq!(pause(11_000, 4000, 2000), 2000);
            assert_eq!(pause(8500, 4000, 5000), 7500);
            assert_eq!(pause(8500, 1000, 2000), 2000);
            assert_eq!(pause(8500, 0, 2000), 2000);
        }

        #[tokio::test]
        async fn lost_packets_show_as_retries_and_a_reset_reaches_the_peer() {
            let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
            let ours = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
            let (mut ours, socket) = share(ours).unwrap();
            let mut theirs = listener.accept().await.unwrap().0;
            assert_eq!(socket.delivery(), Delivery::Complete);

            let drop_everything = socket2::SockFilter::new(0x06, 0, 0, 0);
            socket2::SockRef::from(&theirs).attach_filter(&[drop_everything]).unwrap();
            ours.write_u8(1).await.unwrap();
            until(&*socket, |now| matches!(now, Delivery::Pending { retries: 2.., .. })).await;
            socket2::SockRef::from(&theirs).detach_filter().unwrap();
            until(&*socket, |now| now == Delivery::Complete).await;

            assert_eq!(theirs.read_u8().await.unwrap(), 1);
            tokio::select! {
                _ = async { while ours.write_all(&[0; 4096]).await.is_ok() {} } => panic!(),
                () = until(&*socket, |now| now == Delivery::Unread) => {}
            }
            socket.reset();
            let end = theirs.read_to_end(&mut Vec::new()).await;
            assert_eq!(end.unwrap_err().kind(), ErrorKind::ConnectionReset);
            assert_eq!(socket.delivery(), Delivery::Closed);
        }

        #[tokio::test]
        async fn what_the_peer_does_not_take_uses_up_the_room_until_it_reads() {
            let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
            // With loopback's own segments, the first room would be far larger.
            let ours = tokio::net::TcpSocket::new_v4().unwrap();
            socket2::SockRef::from(&ours).set_tcp_mss(1000).unwrap();
            socket2::SockRef::from(&listener).set_recv_buffer_size(4096).unwrap();
            let ours = ours.connect(listener.local_addr().unwrap()).await.unwrap();
            let (mut ours, socket) = share(ours).unwrap();
            let mut theirs = listener.accept().await.unwrap().0;
            assert!((2000..100_000).contains(&socket.room().unwrap()));
            tokio::select! {
                _ = async { while ours.write_all(&[0; 4096]).await.is_ok() {} } => panic!(),
                () = until(&*socket, |now| now == Delivery::Unread && socket.room() == Some(0)) => {}
            }
            tokio::select! {
                _ = async { tokio::io::copy(&mut theirs, &mut tokio::io::sink()).await } => panic!(),
                () = until(&*socket, |now| now == Delivery::Complete) => {}
            }
            assert!(socket.room().unwrap() >= 1000);
            socket.reset();
            assert_eq!(socket.room(), None);
        }

        #[tokio::test]
        async fn little_waits_for_a_slow_peer_however_wide_the_congestion_window_is() {
            let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
            socket2::SockRef::from(&listener).set_recv_buffer_size(4096).unwrap();
            // Ten of loopback's segments are hundreds of kilobytes.
            let ours = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
            let (mut ours, socket) = share(ours).unwrap();
            let _theirs = listener.accept().await.unwrap().0;
            let mut written = 0;
            while let room @ 1.. = socket.room().unwrap() {
                written += room;
                assert!(written <= 4 * LEAST_PEERS_WINDOW, "{written}");
                ours.write_all(&vec![0; room]).await.unwrap();
            }
        }

        #[tokio::test]
        async fn dialling_again_ends_a_connection_whose_reset_was_lost() {
            // Nobody else takes a port at this address, so it is still free after the reset.
            let ours = std::net::IpAddr::from([127, 0, 0, 78]);
            let transport = crate::Host::bound_to(ours.into()).transport;
            let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
            let dialled = transport.dial_first_hop(listener.local_addr().unwrap()).await;
            let socket = dialled.as_ref().unwrap().1.as_ref().unwrap();
            let mut theirs = listener.accept().await.unwrap().0;

            let drop_everything = socket2::SockFilter::new(0x06, 0, 0, 0);
            socket2::SockRef::from(&theirs).attach_filter(&[drop_everything]).unwrap();
            socket.reset();
            socket2::SockRef::from(&theirs).detach_filter().unwrap();

            let _again = transport.dial_again(socket.ends()).await.unwrap();
            assert_eq!(listener.accept().await.unwrap().1, socket.ends().local);
            assert_eq!(theirs.read_u8().await.unwrap_err().kind(), ErrorKind::ConnectionReset);
        }
    }
}
