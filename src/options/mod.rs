//! Options: their values, and the text form that `VRALLOC_CONF` and the C interface share.
//! Each option is declared once, in [`table`].

mod table;
mod values;

use std::fmt;

pub use table::{Row, Scope, TABLE};
use vralloc_syntax::pairs::{self, Pair};
pub use vralloc_syntax::path::OutputPath;

use crate::error::{Error, Result};

pub const ENVIRONMENT_VARIABLE: &str = "VRALLOC_CONF";
/// Longer option text is refused unread.
pub const MAX_TEXT_BYTES: usize = 16 * 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Strategy {
    Pages,
    Segments,
    Bins,
    Direct,
}

impl fmt::Display for Strategy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Strategy::Pages => "pages",
            Strategy::Segments => "segments",
            Strategy::Bins => "bins",
            Strategy::Direct => "direct",
        })
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Limit {
    #[default]
    None,
    Bytes(u64),
    /// From 0 to 1.
    Fraction(f64),
}

impl Limit {
    pub fn bytes(self, whole_bytes: u64) -> u64 {
        match self {
            Limit::None => u64::MAX,
            Limit::Bytes(bytes) => bytes,
            Limit::Fraction(fraction) => (whole_bytes as f64 * fraction) as u64,
        }
    }
}

/// How a free with no stream learns that the device has finished with the block.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum NoStreamFence {
    /// Wait for the device, once for many frees. Safe beside any capture.
    #[default]
    Drain,
    /// Record an event over the whole context. It never blocks, but ruins unannounced captures.
    Event,
}

/// What a pool gives up while the device has room.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Preference {
    #[default]
    Balance,
    Memory,
    Speed,
}

/// Who set an option last.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Origin {
    #[default]
    Default,
    Environment,
    Program,
    Arguments,
}

impl Origin {
    pub fn name(self) -> &'static std::ffi::CStr {
        match self {
            Origin::Default => c"default",
            Origin::Environment => c"VRALLOC_CONF",
            Origin::Program => c"vralloc_configure",
            Origin::Arguments => c"command line",
        }
    }
}

/// The values of [`TABLE`]'s rows, which document them.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Values {
    /// `None` lets each device choose.
    pub strategy: Option<Strategy>,
    pub limit: Limit,
    pub growth_slack: f64,
    pub prefer: Preference,
    pub stream_waits: bool,
    /// `None` leaves it to `prefer`.
    pub wait_slack: Option<u64>,
    pub no_stream_fence: NoStreamFence,
    pub oom_wait_ms: u64,
    pub bin_growth: f64,
    pub bin_smallest: u64,
    pub bin_largest: u64,
    pub bin_cache: u64,
    pub cache: u64,
    pub free_on_release: bool,
    pub tracking: bool,
    pub tracking_step: u64,
    pub record: Option<OutputPath>,
    pub oom_snapshot: Option<OutputPath>,
    pub leaks: bool,
    pub guards: bool,
    pub poison: bool,
    pub sanitizer: bool,
    /// `Limit::None` is off, and a fraction is of the host's memory.
    pub overflow: Limit,
    pub idle_release_ms: u64,
    pub neighbours: bool,
}

impl Values {
    /// Whether each block is followed by bytes that nothing may use.
    pub fn pads_blocks(&self) -> bool {
        self.guards || self.sanitizer
    }
}

#[derive(Clone, Debug)]
pub struct Options {
    values: Values,
    origins: Vec<Origin>,
}

impl Default for Options {
    fn default() -> Options {
        let mut values = Values::default();
        for row in TABLE {
            (row.set)(&mut values, row.default).expect("every default parses");
        }
        Options { values, origins: vec![Origin::Default; TABLE.len()] }
    }
}

impl std::ops::Deref for Options {
    type Target = Values;
    fn deref(&self) -> &Values {
        &self.values
    }
}

impl Options {
    pub fn from_environment() -> Result<Options> {
        let text = std::env::var_os(ENVIRONMENT_VARIABLE).unwrap_or_default();
        Options::default()
            .with(&text.to_string_lossy(), Origin::Environment)
            .map_err(|error| Error::invalid_argument(format!("{ENVIRONMENT_VARIABLE}: {error}")))
    }

    /// These options with `text`, such as `strategy:segments,limit:20GiB`, applied.
    pub fn with(&self, text: &str, origin: Origin) -> Result<Options> {
        self.apply(text, origin, |_| true)
    }

    /// The options of a private pool: these, less the device's caps, with `text` applied.
    pub fn for_pool(&self, text: &str) -> Result<Options> {
        let mut base = self.clone();
        (base.values.limit, base.values.overflow) = (Limit::None, Limit::None);
        base.apply(text, Origin::Program, |row| matches!(row.scope, Scope::Pool | Scope::Live))
    }

    /// These options with the flags among `arguments` applied; other arguments are not ours.
    pub fn with_arguments(&self, arguments: &[String]) -> Result<Options> {
        let mut options = self.clone();
        let mut rest = arguments.iter().take_while(|argument| *argument != "--");
        while let Some(argument) = rest.next() {
            let (flag, value) = match argument.split_once('=') {
                Some((flag, value)) => (flag, Some(value)),
                None => (argument.as_str(), None),
            };
            let (name, value) = match flag {
                "--caffe2_cuda_memory_pool" | "--caffe2_hip_memory_pool" => {
                    ("strategy", value.or_else(|| rest.next().map(String::as_str)).unwrap_or(""))
                }
                "--caffe2_gpu_memory_tracking" => ("tracking", value.unwrap_or("true")),
                _ => continue,
            };
            let value = pairs::unquote(value);
            // An empty pool name is these flags' own way to ask for the default.
            let value = if name == "strategy" && value.is_empty() { "auto" } else { value };
            options
                .set(table::find(name)?, value, Origin::Arguments)
                .map_err(|error| Error::invalid_argument(format!("{flag}: {error}")))?;
        }
        Ok(options)
    }

    /// The text of the option in row `index` of [`TABLE`], and who set it.
    pub fn describe(&self, index: usize) -> (String, Origin) {
        ((TABLE[index].show)(&self.values), self.origins[index])
    }

    fn apply(&self, text: &str, origin: Origin, allowed: impl Fn(&Row) -> bool) -> Result<Options> {
        if text.len() > MAX_TEXT_BYTES {
            return Err(Error::invalid_argument(format!(
                "the options are {} bytes long; the most is {MAX_TEXT_BYTES}",
                text.len()
            )));
        }
        let mut options = self.clone();
        let pairs = pairs::split(text).map_err(|bad| Error::invalid_argument(bad.to_string()))?;
        for Pair { name, value } in pairs {
            let index = table::find(name)?;
            if !allowed(&TABLE[index]) {
                return Err(Error::invalid_argument(format!(
                    "option '{}' is for the whole process, not for a pool",
                    TABLE[index].name()
                )));
            }
            options.set(index, value, origin)?;
        }
        if options.bin_smallest > options.bin_largest {
            return Err(Error::invalid_argument("option 'bin_smallest' is above 'bin_largest'"));
        }
        Ok(options)
    }

    fn set(&mut self, index: usize, value: &str, origin: Origin) -> Result<()> {
        let row = &TABLE[index];
        (row.set)(&mut self.values, value).map_err(|expected| {
            let name = row.name();
            Error::invalid_argument(format!("option '{name}' takes {expected}, not '{value}'"))
        })?;
        self.origins[index] = origin;
        Ok(())
    }
}

/// Whether `text` sets the option called `name`.
pub fn mentions(text: &str, name: &str) -> bool {
    let is_it = |pair: &Pair| table::find(pair.name).is_ok_and(|row| TABLE[row].name() == name);
    pairs::split(text).is_ok_and(|pairs| pairs.iter().any(is_it))
}

#[cfg(test)]
mod tests;
