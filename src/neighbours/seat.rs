//! The sockets of neighbours, and the side that is asked.

use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SendFlags, SocketAddrUnix, SocketFlags, SocketType};
use rustix::process::geteuid;

use crate::driver::system::{PrivateSocket, peer_of_same_user};

/// More processes than share a GPU in practice. Any beyond these can ask, but are not asked.
pub(super) const SEATS: u32 = 64;
const BACKLOG: i32 = SEATS as i32;

/// No call on it blocks.
fn socket_for(gpu: u128, seat: u32) -> rustix::io::Result<(OwnedFd, SocketAddrUnix)> {
    let name = format!("vralloc-neighbour-1-{}-{gpu:032x}-{seat}", geteuid().as_raw());
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket = net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, flags, None)?;
    Ok((socket, SocketAddrUnix::new_abstract_name(name.as_bytes())?))
}

fn is_same_user(socket: &OwnedFd) -> bool {
    peer_of_same_user(socket.as_fd()).is_some()
}

/// Asks whoever has that seat.
pub(super) fn knock(gpu: u128, seat: u32) -> Option<OwnedFd> {
    let (socket, address) = socket_for(gpu, seat).ok()?;
    net::connect(&socket, &address).ok().map(|()| socket).filter(is_same_user)
}

/// Waits until one of `sockets` can be read, a signal comes, or `longest` has passed.
pub(super) fn wait_for_any<'a>(
    sockets: impl Iterator<Item = &'a (impl AsFd + 'a)>,
    longest: Duration,
) {
    let mut polled: Vec<_> = sockets.map(|socket| PollFd::new(socket, PollFlags::IN)).collect();
    let _ = poll(&mut polled, Timespec::try_from(longest).ok().as_ref());
}

pub struct Seat {
    listener: PrivateSocket,
    number: u32,
}

/// A neighbour that is waiting for memory. Dropping it tells it that no more will come.
pub struct Visitor(PrivateSocket);

impl Seat {
    pub fn take(gpu: u128) -> Option<Seat> {
        (0..SEATS).find_map(|number| {
            let (listener, address) = socket_for(gpu, number).ok()?;
            net::bind(&listener, &address).and_then(|()| net::listen(&listener, BACKLOG)).ok()?;
            Some(Seat { listener: listener.into(), number })
        })
    }

    pub fn number(&self) -> u32 {
        self.number
    }

    /// Those who ask within `longest`, and have not given up already.
    pub fn visitors(&self, longest: Duration) -> Vec<Visitor> {
        wait_for_any([&self.listener].into_iter(), longest);
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let accepted = (0..BACKLOG).map_while(|_| match net::accept_with(&self.listener, flags) {
            Ok(socket) => Some(socket),
            Err(Errno::AGAIN) => None,
            Err(_) => {
                // With no descriptor to spare, the visitor stays and would end each wait at once.
                std::thread::sleep(longest);
                None
            }
        });
        accepted
            .filter(is_same_user)
            .map(|socket| Visitor(socket.into()))
            .filter(Visitor::keep_waiting)
            .collect()
    }
}

impl Visitor {
    /// Tells it that memory is on its way. False if it has gone.
    pub fn keep_waiting(&self) -> bool {
        net::send(&self.0, &[0], SendFlags::NOSIGNAL).is_ok()
    }
}
