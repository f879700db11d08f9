//! The conversation between an importer and an exporter.
//!
//! The importer sends its ticket, and gets an offer. If that is of pages and it has not mapped them
//! already, it asks for each in turn and gets its size and descriptor. In place of any answer there
//! may be a refusal. Once it has unmapped the pages it calls again, and sends the ticket as a farewell.

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use rustix::io::{Errno, retry_on_intr};
use rustix::net::sockopt::{self, Timeout};
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};

use super::ticket::{Endpoint, Ticket};
use crate::driver::IpcHandle;
use crate::driver::system::{PrivateSocket, peer_of_same_user};
use crate::error::{Error, ErrorKind, Result};

/// The other side may be stopped, or dead with its socket held open by a forked child.
const PATIENCE: Duration = Duration::from_secs(30);
/// A farewell that is answered late only delays the exporter's sleep.
const FAREWELL_PATIENCE: Duration = Duration::from_millis(100);
const FAREWELL: &[u8] = b"closed";
const LONGEST_MESSAGE: usize = 512;
const BACKLOG: i32 = 1024;

// The first byte of an answer.
const GRANTED: u8 = 0;
const STALE: u8 = 1;
const FAILED: u8 = 2;
const NOT_NOW: u8 = 3;

/// Where a block lies in the memory that the importer must map.
pub struct Offer {
    pub offset: u64,
    pub block_len: u64,
    pub memory_len: u64,
    /// `None` for pages.
    pub allocation: Option<IpcHandle>,
}

pub fn system_error(call: &str, cause: Errno) -> Error {
    Error::new(ErrorKind::Driver, format!("sharing: {call} failed: {cause}"))
}

pub fn garbled() -> Error {
    Error::new(ErrorKind::Driver, "sharing: the other process sent a malformed message")
}

fn lost(cause: Errno) -> Error {
    match cause {
        Errno::AGAIN => Error::invalid_state("the exporting process does not answer"),
        Errno::CONNREFUSED | Errno::CONNRESET | Errno::PIPE => Error::invalid_state(
            "the exporting process has exited, is another user's, or is in another network namespace",
        ),
        _ => system_error("a socket call", cause),
    }
}

/// Each try restarts the socket's timeout, so regular signals would keep it from ever ending.
fn retry_for<T>(
    patience: Duration,
    mut call: impl FnMut() -> rustix::io::Result<T>,
) -> rustix::io::Result<T> {
    let start = Instant::now();
    loop {
        match call() {
            Err(Errno::INTR) if start.elapsed() < patience => {}
            Err(Errno::INTR) => return Err(Errno::AGAIN),
            outcome => return outcome,
        }
    }
}

/// The name is abstract, so it leaves no file behind.
fn socket_for(endpoint: Endpoint) -> rustix::io::Result<(OwnedFd, SocketAddrUnix)> {
    let name = format!("vralloc-{:032x}", endpoint.0);
    let (family, kind) = (AddressFamily::UNIX, SocketType::SEQPACKET);
    let socket = net::socket_with(family, kind, SocketFlags::CLOEXEC, None)?;
    Ok((socket, SocketAddrUnix::new_abstract_name(name.as_bytes())?))
}

pub struct Listener(PrivateSocket);

impl Listener {
    pub fn bind(endpoint: Endpoint) -> Result<Listener> {
        let bind = |(socket, address): (OwnedFd, _)| {
            net::bind(&socket, &address)?;
            net::listen(&socket, BACKLOG).map(|()| Listener(PrivateSocket::from(socket)))
        };
        socket_for(endpoint).and_then(bind).map_err(|cause| system_error("listen", cause))
    }

    pub fn accept(&self) -> Result<Channel> {
        let socket = retry_on_intr(|| net::accept_with(&self.0, SocketFlags::CLOEXEC));
        Channel::of_same_user(
            socket.and_then(|socket| with_timeouts(socket, PATIENCE)).map_err(lost)?,
        )
    }
}

fn with_timeouts(socket: OwnedFd, patience: Duration) -> rustix::io::Result<OwnedFd> {
    sockopt::set_socket_timeout(&socket, Timeout::Recv, Some(patience))?;
    sockopt::set_socket_timeout(&socket, Timeout::Send, Some(patience)).map(|()| socket)
}

pub struct Channel {
    socket: OwnedFd,
    peer: i32,
}

impl Channel {
    pub fn connect(endpoint: Endpoint) -> Result<Channel> {
        Channel::connect_within(endpoint, PATIENCE)
    }

    fn connect_within(endpoint: Endpoint, patience: Duration) -> Result<Channel> {
        let connect = |(socket, address)| {
            let socket = with_timeouts(socket, patience)?;
            retry_for(patience, || net::connect(&socket, &address)).map(|()| socket)
        };
        Channel::of_same_user(socket_for(endpoint).and_then(connect).map_err(lost)?)
    }

    /// An abstract socket has no permissions of its own.
    fn of_same_user(socket: OwnedFd) -> Result<Channel> {
        let peer = peer_of_same_user(socket.as_fd()).ok_or_else(|| lost(Errno::CONNREFUSED))?;
        Ok(Channel { socket, peer })
    }

    /// The other process's id.
    pub fn peer(&self) -> i32 {
        self.peer
    }

    /// Tells the exporter that the ticket's pages are unmapped, and waits for it to hang up.
    pub fn bid_farewell(ticket: &Ticket) -> Result<()> {
        let channel = Channel::connect_within(ticket.endpoint, FAREWELL_PATIENCE)?;
        channel.send(&[FAREWELL, &ticket.to_bytes()], None)?;
        net::recv(&channel.socket, &mut [0], RecvFlags::empty()).map(drop).map_err(lost)
    }

    fn send(&self, parts: &[&[u8]], fd: Option<BorrowedFd<'_>>) -> Result<()> {
        let parts: Vec<_> = parts.iter().map(|part| IoSlice::new(part)).collect();
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if fd.is_some() {
            control.push(SendAncillaryMessage::ScmRights(fd.as_slice()));
        }
        let send = || net::sendmsg(&self.socket, &parts, &mut control, SendFlags::NOSIGNAL);
        retry_for(PATIENCE, send).map(drop).map_err(lost)
    }

    fn receive(&self) -> Result<(Vec<u8>, Option<OwnedFd>)> {
        let mut bytes = vec![0; LONGEST_MESSAGE];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let parts = &mut [IoSliceMut::new(&mut bytes)];
        let receive = || net::recvmsg(&self.socket, parts, &mut control, RecvFlags::CMSG_CLOEXEC);
        let len = retry_for(PATIENCE, receive).map_err(lost)?.bytes;
        if len == 0 {
            return Err(lost(Errno::CONNRESET));
        }
        bytes.truncate(len);
        let fd = control.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmRights(mut fds) => fds.next(),
            _ => None,
        });
        Ok((bytes, fd))
    }

    fn receive_answer(&self) -> Result<(Vec<u8>, Option<OwnedFd>)> {
        let (mut bytes, fd) = self.receive()?;
        let kind = match bytes.remove(0) {
            GRANTED => return Ok((bytes, fd)),
            STALE => ErrorKind::InvalidArgument,
            NOT_NOW => ErrorKind::InvalidState,
            _ => ErrorKind::Driver,
        };
        let reason = String::from_utf8_lossy(&bytes);
        Err(Error::new(kind, format!("in the exporting process: {reason}")))
    }

    pub fn refuse(&self, error: &Error) -> Result<()> {
        let kind = match error.kind() {
            ErrorKind::InvalidArgument => STALE,
            ErrorKind::InvalidState => NOT_NOW,
            _ => FAILED,
        };
        self.send(&[&[kind], error.to_string().as_bytes()], None)
    }

    pub fn send_ticket(&self, ticket: &Ticket) -> Result<()> {
        self.send(&[&ticket.to_bytes()], None)
    }

    /// With whether it is a farewell.
    pub fn receive_ticket(&self) -> Result<(Ticket, bool)> {
        let (bytes, _) = self.receive()?;
        let farewell = bytes.strip_prefix(FAREWELL);
        Ok((Ticket::from_bytes(farewell.unwrap_or(&bytes))?, farewell.is_some()))
    }

    pub fn send_offer(&self, offer: &Offer) -> Result<()> {
        let numbers = [offer.offset, offer.block_len, offer.memory_len].map(u64::to_le_bytes);
        let handle = offer.allocation.as_slice().as_flattened();
        self.send(&[&[GRANTED], numbers.as_flattened(), handle], None)
    }

    pub fn receive_offer(&self) -> Result<Offer> {
        let (bytes, _) = self.receive_answer()?;
        let (&[offset, block_len, memory_len], handle) =
            bytes.as_chunks().0.split_first_chunk().ok_or_else(garbled)?;
        let [offset, block_len, memory_len] =
            [offset, block_len, memory_len].map(u64::from_le_bytes);
        if offset.saturating_add(block_len) > memory_len {
            return Err(garbled());
        }
        Ok(Offer {
            offset,
            block_len,
            memory_len,
            allocation: handle.as_flattened().try_into().ok(),
        })
    }

    /// The size and descriptor of the next page.
    pub fn ask_for_page(&self) -> Result<(u64, OwnedFd)> {
        self.send(&[b"next"], None)?;
        let (bytes, fd) = self.receive_answer()?;
        let len = u64::from_le_bytes(*bytes.first_chunk().ok_or_else(garbled)?);
        // The kernel drops a descriptor that there is no room for.
        Ok((len, fd.ok_or_else(|| system_error("receiving a descriptor", Errno::MFILE))?))
    }

    pub fn await_page_request(&self) -> Result<()> {
        self.receive().map(drop)
    }

    pub fn send_page(&self, len: u64, fd: &OwnedFd) -> Result<()> {
        self.send(&[&[GRANTED], &len.to_le_bytes()], Some(fd.as_fd()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn signals_neither_fail_a_call_nor_prolong_it_for_ever() {
        let mut outcomes = [Err(Errno::INTR), Ok(())].into_iter();
        assert_eq!(retry_for(PATIENCE, || outcomes.next().unwrap_or(Err(Errno::IO))), Ok(()));
        let interrupted = || Err::<(), _>(Errno::INTR);
        assert_eq!(retry_for(Duration::from_millis(1), interrupted), Err(Errno::AGAIN));
    }
}
