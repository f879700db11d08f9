//! The dictionaries of a PyTorch snapshot: entries, segments, blocks and stack frames.

use anyhow::{Context, Result};

use super::pickle::{Pickle, Value};

// A pickle can share one huge object among all its entries, so the work on each is bounded.
const MAX_KEYS: usize = 64;

#[derive(Clone, Copy)]
pub struct Object<'a> {
    pub pickle: &'a Pickle,
    pub value: Value,
}

impl<'a> Object<'a> {
    pub fn get(self, key: &str) -> Option<Object<'a>> {
        let pairs = self.pickle.items(self.value)?.as_chunks().0;
        let is_key = |[name, _]: &&[Value; 2]| self.pickle.text(*name) == Some(key);
        let &[_, value] = pairs.iter().take(MAX_KEYS).find(is_key)?;
        Some(Object { value, ..self })
    }

    pub fn items(self) -> impl Iterator<Item = Object<'a>> {
        let items = self.pickle.items(self.value).unwrap_or_default();
        items.iter().map(move |&value| Object { value, ..self })
    }

    /// Empty if there is no such list.
    pub fn list(self, key: &str) -> impl Iterator<Item = Object<'a>> + use<'a> {
        self.get(key).into_iter().flat_map(Object::items)
    }

    pub fn text(self, key: &str) -> Option<&'a str> {
        self.pickle.text(self.get(key)?.value)
    }

    pub fn number(self, key: &str) -> Option<u64> {
        match self.get(key)?.value {
            Value::Integer(number) => Some(number),
            _ => None,
        }
    }

    pub fn required(self, key: &str) -> Result<u64> {
        self.number(key).with_context(|| format!("`{key}` is missing or not a whole number"))
    }
}
