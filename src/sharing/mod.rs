//! Opening a block in another process.
//!
//! An export gives a [`Ticket`], which the caller carries over in any way it likes. With it the
//! importer asks a thread of the exporter for the block's memory, over a Unix socket. Descriptors
//! of pages travel on that socket, so neither process needs the right to trace the other, and none
//! stays open. A plain allocation goes by the driver's own handle, once for all its blocks.
//!
//! The exporter keeps no table: an exported block carries a random key and a list of its importers,
//! which die with it.

mod import;
mod server;
mod ticket;
mod wire;

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use parking_lot::{Mutex, MutexGuard};

use self::import::{Import, Origin};
pub use self::ticket::Ticket;
use self::ticket::{Endpoint, random_id};
use self::wire::{Channel, Offer};
use crate::allocator::Allocator;
use crate::device::Device;
use crate::error::{Error, ErrorKind, Result};
use crate::units::{Address, Kind, Span};

/// One process's side of sharing, in both directions.
#[derive(Default)]
pub struct Sharing {
    /// Set by the first export.
    endpoint: Mutex<Option<Endpoint>>,
    /// Held while memory is imported or closed, so that a driver never opens the same twice.
    imports: Mutex<Imports>,
}

#[derive(Default)]
struct Imports {
    /// By the id of the context that uses them.
    by_origin: HashMap<(u64, Origin), Weak<Import>>,
    /// One entry for each open of the block at that address; `None` for our own blocks.
    opens: HashMap<Address, Vec<Option<Arc<Import>>>>,
}

impl Sharing {
    /// Exporting a block again gives the same ticket.
    pub fn export(&self, allocator: &'static Allocator, address: Address) -> Result<Ticket> {
        let (device, heap) = allocator.owner(address)?;
        check_shareable(device)?;
        let mut started = self.endpoint.lock();
        let endpoint = started.map_or_else(|| server::start(allocator), Ok)?;
        *started = Some(endpoint);
        drop(started);
        let key = device.sharing().export(heap, address, random_id()?)?;
        Ok(Ticket { endpoint, address, key })
    }

    pub fn open(&self, allocator: &Allocator, device: &Device, ticket: &Ticket) -> Result<Span> {
        check_shareable(device)?;
        if *self.endpoint.lock() == Some(ticket.endpoint) {
            return self.open_own(allocator, device, ticket);
        }
        allocator.open_pages_to_peers(device);
        let channel = Channel::connect(ticket.endpoint)?;
        channel.send_ticket(ticket)?;
        let offer = channel.receive_offer()?;
        self.open_offer(device, ticket, &offer, &channel)
    }

    /// Drivers refuse a process its own handles, and it needs none.
    fn open_own(&self, allocator: &Allocator, device: &Device, ticket: &Ticket) -> Result<Span> {
        let (owner, export) = server::find(allocator, ticket)?;
        if owner.id != device.id {
            owner.open_to(device)?;
        }
        self.imports.lock().opens.entry(export.block.start).or_default().push(None);
        Ok(export.block)
    }

    fn open_offer(
        &self,
        device: &Device,
        ticket: &Ticket,
        offer: &Offer,
        channel: &Channel,
    ) -> Result<Span> {
        let context = device.context()?;
        let origin = (context.handle.id, Origin::of(ticket, offer));
        let mut imports = self.imports.lock();
        let import = match imports.by_origin.get(&origin).and_then(Weak::upgrade) {
            Some(import) => import,
            None => Arc::new(Import::new(device, context, origin.1, offer, channel)?),
        };
        let block = Span { start: import.start() + offer.offset, len: offer.block_len };
        import.count_open();
        imports.by_origin.insert(origin, Arc::downgrade(&import));
        imports.opens.entry(block.start).or_default().push(Some(import));
        Ok(block)
    }

    /// Undoes one open. The last one of a mapping waits for the work queued on the device.
    pub fn close(&self, allocator: &Allocator, address: Address) -> Result<()> {
        let mut imports = self.imports.lock();
        let opens = imports.opens.get_mut(&address).ok_or_else(|| not_open(address))?;
        let import = opens.pop().flatten();
        if opens.is_empty() {
            imports.opens.remove(&address);
        }
        let Some(import) = import else { return Ok(()) };
        // The wait is under no lock. Another thread may open, use and close the mapping meanwhile.
        let mut waited_at = None;
        while Arc::strong_count(&import) == 1 && waited_at != Some(import.opens()) {
            waited_at = Some(import.opens());
            if let Err(error) = MutexGuard::unlocked(&mut imports, || import.drain(allocator)) {
                imports.opens.entry(address).or_default().push(Some(import));
                return Err(error);
            }
        }
        if let Some(import) = Arc::into_inner(import) {
            imports.by_origin.remove(&(import.context.handle.id, import.origin));
        }
        Ok(())
    }
}

fn check_shareable(device: &Device) -> Result<()> {
    match device.id.kind {
        Kind::Cuda | Kind::Hip => Ok(()),
        Kind::Host | Kind::Pinned => {
            Err(Error::unsupported(format!("only a GPU's memory is shared, not {}", device.id)))
        }
    }
}

fn not_open(address: Address) -> Error {
    Error::new(ErrorKind::InvalidPointer, format!("{address} is not an open share"))
}
