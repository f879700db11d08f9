//! Driver calls on several pages that succeed or fail as one.

use crate::driver::{Driver, PageHandle};
use crate::error::Result;
use crate::units::{Address, GRANULE, Span};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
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

/// Undoes [`create_pages`]. Nobody else knows of the pages, so a refusal gets a second try.
pub fn release_pages(driver: &dyn Driver, pages: &[Page]) {
    for page in pages {
        let release = || driver.release_page(page.handle, page.len);
        let _ = release().or_else(|_| release());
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

/// Maps a page at `start` and removes it again. Some drivers accept each step but the last, and
/// only for some kinds of page, so plainer kinds are tried too.
pub fn try_a_page(driver: &dyn Driver, device: u32, start: Address) -> Result<()> {
    /// With less free memory than this, a refusal says nothing about pages.
    const NEARLY_FULL: u64 = 16 * GRANULE;
    loop {
        let tried = create_pages(driver, device, &[GRANULE]).and_then(|pages| {
            let mapped = map_side_by_side(driver, start, &pages, &[device]);
            let unmap = || driver.unmap(Span { start, len: GRANULE });
            let unmapped = mapped.and_then(|()| unmap().or_else(|_| unmap()));
            release_pages(driver, &pages);
            unmapped
        });
        match tried {
            Err(error) if error.is_out_of_memory() && driver.memory_info()?.free < NEARLY_FULL => {
                return Ok(());
            }
            Err(_) if driver.make_pages_plainer(device) => {}
            tried => return tried,
        }
    }
}
