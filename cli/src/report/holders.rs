//! The page's table of holders. Everything else on the page refers to one by its place here.

use std::collections::HashMap;

use serde::Serialize;

use crate::diagnosis::Holder;
use crate::input::Stack;

#[derive(Default)]
pub struct Holders {
    places: HashMap<Holder, usize>,
}

#[derive(Serialize)]
pub(super) struct Row {
    name: String,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    stacks: Vec<Stack>,
}

impl Holders {
    pub(super) fn place(&mut self, holder: Holder) -> usize {
        let next = self.places.len();
        *self.places.entry(holder).or_insert(next)
    }

    pub(super) fn into_rows(self, stacks_of: impl Fn(&str) -> Vec<Stack>) -> Vec<Row> {
        let mut holders = Vec::from_iter(self.places);
        holders.sort_by_key(|&(_, place)| place);
        let row = |(holder, _): (Holder, usize)| Row {
            name: holder.to_string(),
            stacks: if let Holder::Tag(tag) = &holder { stacks_of(tag) } else { Vec::new() },
        };
        holders.into_iter().map(row).collect()
    }
}
