//! Driver calls on several pages that succeed or fail as one.

use crate::driver::{Driver, PageHandle};
use crate::error::Result;
use crate::units::{Address, Span};

#[derive(Clone, Copy, Debug)]
pub struct Page {
    pub handle: PageHandle,
    pub len: u64,
}

pub fn create_pages(driver: &dyn Driver, device: u32, sizes: &[u64]) -> Result<Vec<Page>> {
    let mut pages = Vec::with_capacity(sizes.len());
    for &len in sizes {
        let handle =
            driver.create_page(device, len).inspect_err(|_| release_pages(driver, &pages))?;
        pages.push(Page { handle, len });
    }
    Ok(pages)
}

/// Undoes [`create_pages`]. The caller is already reporting a failure, so a second is dropped.
pub fn release_pages(driver: &dyn Driver, pages: &[Page]) {
    for page in pages {
        let _ = driver.release_page(page.handle, page.len);
    }
}

/// Maps `pages` in order from `start`, for `devices` to use.
pub fn map_side_by_side(
    driver: &dyn Driver,
    start: Address,
    pages: &[Page],
    devices: &[u32],
) -> Result<()> {
    let mut mapped: Vec<Span> = Vec::with_capacity(pages.len());
    let mut end = start;
    let outcome = pages.iter().try_for_each(|page| {
        let span = Span { start: end, len: page.len };
        driver.map(span, page.handle)?;
        mapped.push(span);
        end = span.end();
        Ok(())
    });
    outcome.and_then(|()| driver.grant_access(Span::between(start, end), devices)).inspect_err(
        |_| {
            for &span in &mapped {
                let _ = driver.unmap(span);
            }
        },
    )
}
