//! The conditions of a replay, and the flags that set them.

use std::str::FromStr;

use anyhow::{Context, Result, ensure};
use vralloc::options::{Limit, Options, Origin, Strategy};
use vralloc::units::Size;

use super::Target;
use crate::diagnosis::Extent;

const USUAL_LAG: u64 = 1000;

/// The flags that `replay` and `report` share.
#[derive(clap::Args)]
pub struct SetupArgs {
    /// Options, applied after those of VRALLOC_CONF, such as strategy:segments
    #[arg(long, value_name = "NAME:VALUE,...")]
    options: Vec<String>,

    /// The most memory to hold: a size (20GiB), a multiple of the peak of live bytes (1.02x), or a
    /// share of the device (0.9)
    #[arg(long)]
    limit: Option<LimitChoice>,

    /// Attach the streams, as PyTorch's are; otherwise they are ordinary streams
    #[arg(long)]
    attach: bool,

    /// How many calls the simulated GPU runs behind the program
    #[arg(long, value_name = "CALLS", default_value_t = USUAL_LAG,
          value_parser = clap::value_parser!(u64).range(..=1_000_000))]
    lag: u64,

    /// Which of the file's devices to take, such as gpu:1 or pinned [default: the one that ran out
    /// of memory, or else its busiest GPU]
    #[arg(long, value_name = "DEVICE")]
    pub recorded_device: Option<String>,
}

impl SetupArgs {
    /// Those of the flags given that have an effect only on a replay.
    pub fn replay_flags(&self) -> Vec<&'static str> {
        let flags = [
            ("--options", !self.options.is_empty()),
            ("--limit", self.limit.is_some()),
            ("--attach", self.attach),
            ("--lag", self.lag != USUAL_LAG),
        ];
        flags.into_iter().filter_map(|(flag, is_given)| is_given.then_some(flag)).collect()
    }
}

#[derive(Clone)]
enum LimitChoice {
    /// A value of the `limit` option.
    Text(String),
    TimesPeak(f64),
}

impl FromStr for LimitChoice {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<LimitChoice> {
        // In options a comma ends the value, so `1,5GiB` would be read as 1.
        ensure!(!text.contains([',', ';']), "write the number with a point and no separators");
        let Some(factor) = text.trim().strip_suffix(['x', 'X', '×']) else {
            return Ok(LimitChoice::Text(text.to_owned()));
        };
        let factor = factor.trim().parse().ok().filter(|factor| (0.01..=1000.0).contains(factor));
        factor.map(LimitChoice::TimesPeak).context("expected a multiple from 0.01x to 1000x")
    }
}

#[derive(Clone)]
pub struct Setup {
    pub target: Target,
    pub options: Options,
    pub attaches_streams: bool,
    pub lag: u64,
    limit_factor: Option<f64>,
}

impl Setup {
    pub fn new(target: Target, args: &SetupArgs) -> Result<Setup> {
        let mut options = Options::from_environment()?;
        for text in &args.options {
            options = options.with(text, Origin::Arguments).context("--options")?;
        }
        let mut limit_factor = None;
        match &args.limit {
            Some(LimitChoice::Text(text)) => {
                let limited = options.with(&format!("limit:{text}"), Origin::Arguments);
                options = limited.context("--limit")?;
            }
            Some(LimitChoice::TimesPeak(factor)) => limit_factor = Some(*factor),
            None => {}
        }
        Ok(Setup { target, options, attaches_streams: args.attach, lag: args.lag, limit_factor })
    }

    /// Works out a limit that was given as a multiple of the trace's peak.
    pub fn for_trace(&self, extent: &Extent) -> Result<Setup> {
        let Some(factor) = self.limit_factor else { return Ok(self.clone()) };
        self.with_limit((extent.peak_live_bytes as f64 * factor) as u64)
    }

    /// A share of the simulated GPU is hardly ever what was meant.
    pub fn warning(&self) -> Option<String> {
        let (Target::Sim, Limit::Fraction(share), None) =
            (&self.target, self.options.limit, self.limit_factor)
        else {
            return None;
        };
        Some(format!(
            "The limit is a share of the simulated GPU, and comes to {}. For a share of the trace's \
             peak write --limit {share}x, or give a size such as 20GiB.",
            Size(self.options.limit.bytes(self.target.memory()))
        ))
    }

    pub fn without_limit(&self) -> Result<Setup> {
        self.with("limit:none")?.without_overflow()
    }

    /// Only pages can overflow.
    pub fn with_strategy(&self, strategy: Strategy) -> Result<Setup> {
        let setup = self.with(&format!("strategy:{strategy}"))?;
        if strategy == Strategy::Pages { Ok(setup) } else { setup.without_overflow() }
    }

    pub fn without_overflow(&self) -> Result<Setup> {
        self.with("overflow:none")
    }

    pub fn with_limit(&self, bytes: u64) -> Result<Setup> {
        self.with(&format!("limit:{bytes}B"))
    }

    /// For replays that the user did not ask for, which must write no files and log nothing.
    pub fn silent_on_sim(&self) -> Result<Setup> {
        let silent = self.with("record:none,oom_snapshot:none,tracking:off,leaks:off")?;
        Ok(Setup { target: Target::Sim, ..silent })
    }

    fn with(&self, text: &str) -> Result<Setup> {
        Ok(Setup { options: self.options.with(text, Origin::Arguments)?, ..self.clone() })
    }
}
