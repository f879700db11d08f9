//! The options in `VRALLOC_PRELOAD`, such as `cache:2GiB,summary`.

#![deny(unsafe_code)]

use std::error::Error;

use vralloc_syntax::pairs::{self, Pair};
use vralloc_syntax::path::OutputPath;

pub const VARIABLE: &str = "VRALLOC_PRELOAD";

#[derive(Debug, PartialEq)]
pub enum Destination {
    StandardError,
    File(OutputPath),
}

#[derive(Debug, Default, PartialEq)]
pub struct Options {
    pub off: bool,
    /// The most that one pool keeps for reuse.
    pub cache_bytes: Option<u64>,
    pub async_free: bool,
    pub passes_ordered_calls: bool,
    pub summary: Option<Destination>,
}

impl Options {
    pub fn parse(text: &str) -> Result<Self, String> {
        let mut options = Self::default();
        for Pair { name, value } in
            pairs::split(text).map_err(|bad| format!("{VARIABLE}: {bad}"))?
        {
            options.set(&name.to_ascii_lowercase(), value).map_err(|reason| {
                let colon = if value.is_empty() { "" } else { ":" };
                format!("{VARIABLE} has \"{name}{colon}{value}\", but {reason}")
            })?;
        }
        Ok(options)
    }

    fn set(&mut self, name: &str, value: &str) -> Result<(), Box<dyn Error>> {
        match (name, value.to_ascii_lowercase().as_str()) {
            ("off", "") => self.off = true,
            ("off", _) => return Err("off takes no value".into()),
            ("cache", size) => {
                let bytes = parse_size::Config::new().with_binary().parse_size(size);
                self.cache_bytes = Some(bytes.map_err(|_| "cache takes a size such as 2GiB")?);
            }
            ("free", "wait") => self.async_free = false,
            ("free", "async") => self.async_free = true,
            ("free", _) => return Err("free takes wait or async".into()),
            ("async", "serve") => self.passes_ordered_calls = false,
            ("async", "pass") => self.passes_ordered_calls = true,
            ("async", _) => return Err("async takes serve or pass".into()),
            ("summary", "none" | "off" | "false" | "no" | "0") => self.summary = None,
            ("summary", "" | "on" | "true" | "yes" | "1") => {
                self.summary = Some(Destination::StandardError)
            }
            ("summary", _) => self.summary = Some(Destination::File(OutputPath::new(value)?)),
            _ => return Err("its options are off, cache, free, async and summary".into()),
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spacing_case_and_empty_items_do_not_matter() {
        let clean = Options::parse("cache:2GiB,free:async,summary").unwrap();
        assert_eq!(clean.cache_bytes, Some(2 << 30));
        assert!(clean.async_free);
        let typed = Options::parse("' Cache = 2 gb,,FREE:Async\r\nsummary=True;'");
        assert_eq!(typed.unwrap(), clean);
    }

    #[test]
    fn a_path_keeps_its_case_and_colons() {
        let summary = Options::parse("summary:Logs/a:b.%p").unwrap().summary;
        assert!(matches!(summary, Some(Destination::File(path)) if path.text() == "Logs/a:b.%p"));
    }

    #[test]
    fn a_bad_item_is_named() {
        for item in ["cash:1", "cache", "cache:-1", "free:no", "async", "off:0", "summary:%x"] {
            let error = Options::parse(&format!("summary,{item}")).unwrap_err();
            assert!(error.contains(item), "{error}");
        }
    }

    #[test]
    fn values_may_be_quoted() {
        let options = Options::parse("cache:'2GiB',summary:\"a,off\"").unwrap();
        assert_eq!((options.cache_bytes, options.off), (Some(2 << 30), false));
        assert!(matches!(options.summary, Some(Destination::File(path)) if path.text() == "a,off"));
        assert!(Options::parse("summary:'a").unwrap_err().contains("never closed"));
    }
}
