//! What one process hands another: where to ask, and for which block.

use rustix::rand::{GetRandomFlags, getrandom};

use super::wire::system_error;
use crate::error::{Error, Result};
use crate::units::Address;

/// It changes with the layout of a ticket or of any message.
const FORMAT: [u8; 8] = *b"vrshare1";

/// Names an exporter's socket. Anyone on the machine can list such names, so it is no secret.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Endpoint(pub u128);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Ticket {
    pub(super) endpoint: Endpoint,
    /// In the exporter.
    pub(super) address: Address,
    /// Tells the block from later ones at its address, and cannot be guessed.
    pub(super) key: u128,
}

impl Ticket {
    pub fn to_bytes(self) -> Vec<u8> {
        let (endpoint, key) = (self.endpoint.0.to_le_bytes(), self.key.to_le_bytes());
        [&FORMAT[..], &endpoint, &self.address.0.to_le_bytes(), &key].concat()
    }

    pub fn from_bytes(bytes: &[u8]) -> Result<Ticket> {
        let read = || {
            let (endpoint, rest) = bytes.strip_prefix(&FORMAT)?.split_first_chunk()?;
            let (address, rest) = rest.split_first_chunk()?;
            Some(Ticket {
                endpoint: Endpoint(u128::from_le_bytes(*endpoint)),
                address: Address(u64::from_le_bytes(*address)),
                key: u128::from_le_bytes(*rest.first_chunk()?),
            })
        };
        read().ok_or_else(|| {
            Error::invalid_argument("the share is damaged, or from another version of vralloc")
        })
    }
}

pub(super) fn random_id() -> Result<u128> {
    let mut bytes = [0; 16];
    getrandom(&mut bytes, GetRandomFlags::empty())
        .map_err(|cause| system_error("getrandom", cause))?;
    Ok(u128::from_le_bytes(bytes))
}
