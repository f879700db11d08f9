//! The driver's unit of memory: a page or a plain allocation. It moves, or goes back, whole.

use std::sync::Arc;

use super::host_pages::OnHost;
use super::mapping::Page;
use crate::driver::PageHandle;
use crate::units::{SizeClass, Span};

#[derive(Clone, Debug)]
pub enum Backing {
    Page(PageHandle),
    /// A plain driver allocation.
    Plain,
    /// One host page, under a block that did not fit on the device.
    Overflow(OnHost),
    /// Neighbouring pages of a sleeping pool, which keep their addresses, and their lengths.
    Asleep(Saved, Vec<u64>),
}

/// Where the contents of sleeping pages are.
#[derive(Clone, Debug)]
pub enum Saved {
    Nowhere,
    OnHost(OnHost),
    /// Where no host pages can be had.
    Copied(Arc<Vec<u8>>),
}

impl Backing {
    pub fn on_host(&self) -> Option<&OnHost> {
        match self {
            Backing::Overflow(pages) | Backing::Asleep(Saved::OnHost(pages), _) => Some(pages),
            Backing::Page(_) | Backing::Plain | Backing::Asleep(..) => None,
        }
    }

    pub fn on_host_mut(&mut self) -> Option<&mut OnHost> {
        match self {
            Backing::Overflow(pages) | Backing::Asleep(Saved::OnHost(pages), _) => Some(pages),
            Backing::Page(_) | Backing::Plain | Backing::Asleep(..) => None,
        }
    }

    pub fn is_on_device(&self) -> bool {
        matches!(self, Backing::Page(_) | Backing::Plain)
    }
}

#[derive(Clone, Debug)]
pub struct Extent {
    pub span: Span,
    pub class: SizeClass,
    pub backing: Backing,
    /// It has been mapped elsewhere before.
    pub has_moved: bool,
}

impl Extent {
    pub fn page(&self) -> Option<Page> {
        match self.backing {
            Backing::Page(handle) => Some(Page { handle, len: self.span.len }),
            Backing::Plain | Backing::Overflow(_) | Backing::Asleep(..) => None,
        }
    }

    pub fn is_overflow(&self) -> bool {
        matches!(self.backing, Backing::Overflow(_))
    }

    pub fn is_asleep(&self) -> bool {
        matches!(self.backing, Backing::Asleep(..))
    }
}
