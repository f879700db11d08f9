//! The exporter's threads, which answer importers until the process ends.

use std::thread;
use std::time::Duration;

use super::ticket::{Endpoint, Ticket, random_id};
use super::wire::{Channel, Listener, Offer};
use crate::allocator::Allocator;
use crate::device::{Device, Export};
use crate::driver::system::BackgroundWork;
use crate::error::{Error, ErrorKind, Result};

/// After a failed accept, as when the process has no descriptor to spare.
const RETRY_PAUSE: Duration = Duration::from_millis(10);

pub fn start(allocator: &'static Allocator) -> Result<Endpoint> {
    let endpoint = Endpoint(random_id()?);
    let listener = Listener::bind(endpoint)?;
    spawn(move || {
        loop {
            // A thread for each, so that an importer that is stopped midway holds up no other.
            let serve = |channel| spawn(move || serve(allocator, &channel));
            if listener.accept().and_then(serve).is_err() {
                thread::sleep(RETRY_PAUSE);
            }
        }
    })?;
    Ok(endpoint)
}

fn spawn(body: impl FnOnce() + Send + 'static) -> Result<()> {
    let spawned = thread::Builder::new().name("vralloc-share".into()).spawn(body);
    spawned.map(drop).map_err(|cause| {
        Error::new(ErrorKind::Driver, format!("sharing: no thread could be started: {cause}"))
    })
}

/// The ticket's block, if it is still live.
pub fn find<'a>(allocator: &'a Allocator, ticket: &Ticket) -> Result<(&'a Device, Export)> {
    let (device, heap) = allocator.owner(ticket.address).map_err(|_| Export::gone())?;
    Ok((device, device.sharing().find_export(heap, ticket.address, ticket.key)?))
}

fn serve(allocator: &Allocator, channel: &Channel) {
    if let Err(error) = answer(allocator, channel) {
        // An importer that has the pages already just hangs up.
        let _ = channel.refuse(&error);
    }
}

fn answer(allocator: &Allocator, channel: &Channel) -> Result<()> {
    let (ticket, is_farewell) = channel.receive_ticket()?;
    let (device, export) = find(allocator, &ticket)?;
    if is_farewell {
        return device.sharing().remove_importer(&export, channel.peer());
    }
    let Export { block, memory, .. } = export;
    let allocation = export.pages.is_empty().then(|| {
        let _work = BackgroundWork::begin();
        device.sharing().while_exported(&export, |driver| driver.export_allocation(memory.start))
    });
    channel.send_offer(&Offer {
        offset: block.start - memory.start,
        block_len: block.len,
        memory_len: memory.len,
        allocation: allocation.transpose()?,
    })?;
    for (position, page) in export.pages.iter().enumerate() {
        channel.await_page_request()?;
        if position == 0 {
            device.sharing().add_importer(&export, channel.peer())?;
        }
        let _work = BackgroundWork::begin();
        let fd =
            device.sharing().while_exported(&export, |driver| driver.export_page(page.handle))?;
        channel.send_page(page.len, &fd)?;
    }
    Ok(())
}
