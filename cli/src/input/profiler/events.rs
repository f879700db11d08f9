//! Streams a Chrome trace, and keeps only its GPU memory events and the spans that can name them.

use std::collections::BTreeMap;
use std::fmt;
use std::hash::BuildHasher;
use std::io::BufRead;
use std::sync::Arc;

use anyhow::{Context, Result};
use foldhash::HashSet;
use foldhash::fast::FixedState;
use serde::Deserialize;
use serde::de::{DeserializeSeed, Deserializer, Error, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde_json::Value;

use crate::input::{MAX_LOADED_BYTES, entry};

const MAX_EVENTS: usize = 1 << 24;
/// Traces are far larger than snapshots, and little of them is kept.
const MAX_BYTES: u64 = 8 * MAX_LOADED_BYTES;
/// CUDA and HIP, as PyTorch numbers them.
const GPU_TYPES: [i64; 2] = [1, 6];
/// How the names of Python functions that are not the program's begin.
const NOT_OWN: [&str; 4] = ["torch/", "<built-in", "<frozen", "nn.Module: "];

pub struct Memory {
    /// In nanoseconds.
    pub time: u64,
    pub thread: u64,
    pub device: u64,
    /// `None` for a request that was refused.
    pub address: Option<u64>,
    /// Negative for a free.
    pub bytes: i64,
    pub total_allocated: Option<u64>,
    pub total_reserved: Option<u64>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Step,
    Optimizer,
    Backward,
    /// A label or a Python function.
    Place,
    Operator,
}

pub struct Span {
    pub kind: Kind,
    pub name: Arc<str>,
    pub thread: u64,
    pub start: u64,
    pub end: u64,
}

#[derive(Default)]
pub struct Events {
    pub memory: Vec<Memory>,
    pub spans: Vec<Span>,
    pub device_totals: BTreeMap<u64, u64>,
    pub is_cut_short: bool,
    names: HashSet<Arc<str>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Event {
    cat: Text,
    name: Text,
    tid: Value,
    ts: Value,
    dur: Value,
    args: Arguments,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Arguments {
    #[serde(rename = "Addr")]
    address: Value,
    #[serde(rename = "Bytes")]
    bytes: Value,
    #[serde(rename = "Device Type")]
    device_type: Value,
    #[serde(rename = "Device Id")]
    device: Value,
    #[serde(rename = "Total Allocated")]
    total_allocated: Value,
    #[serde(rename = "Total Reserved")]
    total_reserved: Value,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct DeviceProperties {
    id: u64,
    total_global_mem: u64,
}

/// The profiler writes some names with bytes that are not UTF-8.
#[derive(Default)]
struct Text(String);

impl<'de> Deserialize<'de> for Text {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Text, D::Error> {
        deserializer.deserialize_bytes(Text::default())
    }
}

impl Visitor<'_> for Text {
    type Value = Text;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("text")
    }

    fn visit_bytes<E: Error>(self, bytes: &[u8]) -> Result<Text, E> {
        Ok(Text(String::from_utf8_lossy(bytes).into_owned()))
    }
}

impl Events {
    pub fn read(contents: impl BufRead) -> Result<Events> {
        let (mut events, mut source) = (Events::default(), contents.take(MAX_BYTES));
        let read =
            (&mut events).deserialize(&mut serde_json::Deserializer::from_reader(&mut source));
        anyhow::ensure!(
            source.limit() > 0,
            "a profiler trace can be at most 8 GiB; record fewer steps"
        );
        match read {
            Err(error) if error.is_eof() => events.is_cut_short = true,
            read => read.context("the profiler trace is malformed")?,
        }
        Ok(events)
    }

    fn add(&mut self, Event { cat, name, tid, ts, dur, args }: Event) -> Option<()> {
        let nanoseconds =
            |microseconds: Value| Some((microseconds.as_f64()? * 1000.0).round() as u64);
        let (time, thread) = (nanoseconds(ts)?, FixedState::default().hash_one(tid));
        let name = name.0.as_str();
        if matches!(name, "[memory]" | "[OutOfMemory]") {
            GPU_TYPES.contains(&args.device_type.as_i64()?).then_some(())?;
            let address = args.address.as_u64().or(args.address.as_i64().map(i64::cast_unsigned));
            self.memory.push(Memory {
                time,
                thread,
                device: args.device.as_u64()?,
                address: if name == "[memory]" { Some(address?) } else { None },
                bytes: args.bytes.as_i64().filter(|&bytes| bytes != 0)?,
                total_allocated: args.total_allocated.as_u64(),
                total_reserved: args.total_reserved.as_u64().filter(|&bytes| bytes > 0),
            });
            return Some(());
        }
        let node = name.strip_prefix("autograd::engine::evaluate_function: ");
        let kind = match cat.0.as_str() {
            "cpu_op" | "user_annotation" if name.starts_with("ProfilerStep#") => Kind::Step,
            "cpu_op" | "user_annotation" if name.starts_with("Optimizer.step#") => Kind::Optimizer,
            "cpu_op" if node.is_some() => Kind::Backward,
            "cpu_op" => Kind::Operator,
            "user_annotation" => Kind::Place,
            "python_function" if !NOT_OWN.iter().any(|start| name.starts_with(start)) => {
                Kind::Place
            }
            _ => return None,
        };
        let name = entry::tag(&node.map_or(name.to_owned(), |node| format!("backward: {node}")))?;
        self.names.insert(name.clone());
        let (name, end) = (self.names.get(&name)?.clone(), time.saturating_add(nanoseconds(dur)?));
        self.spans.push(Span { kind, name, thread, start: time, end });
        Some(())
    }
}

/// Takes the whole trace, or its list of events.
impl<'de> DeserializeSeed<'de> for &mut Events {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        deserializer.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for &mut Events {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a list of trace events")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<(), A::Error> {
        while let Some(key) = map.next_key::<String>()? {
            match key.as_str() {
                "traceEvents" => map.next_value_seed(&mut *self)?,
                "deviceProperties" => {
                    let devices: Vec<DeviceProperties> = map.next_value()?;
                    self.device_totals
                        .extend(devices.iter().map(|it| (it.id, it.total_global_mem)));
                }
                _ => drop(map.next_value::<IgnoredAny>()?),
            }
        }
        Ok(())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<(), A::Error> {
        while let Some(event) = list.next_element()? {
            self.add(event);
            if self.memory.len() + self.spans.len() > MAX_EVENTS {
                return Err(Error::custom(format!(
                    "it has more than {MAX_EVENTS} events on the CPU"
                )));
            }
        }
        Ok(())
    }
}
