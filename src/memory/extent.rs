//! The driver's unit of memory: a page or a plain allocation. It moves, or goes back, whole.

use super::mapping::Page;
use crate::driver::PageHandle;
use crate::units::{SizeClass, Span};

#[derive(Debug)]
pub enum Backing {
    Page(PageHandle),
    /// A plain driver allocation.
    Plain,
    /// A page of a sleeping pool: addresses only, and its contents if they were kept.
    Asleep(Option<Vec<u8>>),
}

#[derive(Debug)]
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
            Backing::Plain | Backing::Asleep(_) => None,
        }
    }

    pub fn is_asleep(&self) -> bool {
        matches!(self.backing, Backing::Asleep(_))
    }
}
