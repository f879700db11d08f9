//! Names the code that asked for each block of a PyTorch snapshot, and keeps its call stacks.

use std::cmp::Reverse;
use std::hash::BuildHasher;
use std::sync::Arc;

use foldhash::fast::FixedState;
use foldhash::{HashMap, HashSet};

use super::object::Object;
use super::pickle::Pickle;
use super::steps::Phase;
use crate::input::{Frame, Stack, Tag, entry};

// A pickle can share one huge stack among all its entries, so the work on each is bounded.
const MAX_FRAMES: usize = 256;
const MAX_NAME_BYTES: usize = 1024;
const MAX_FOLDERS: usize = 8;
/// Stacks are kept for this many tags, those that allocated most.
const TAGS_WITH_STACKS: usize = 1024;
const STACKS_PER_TAG: usize = 3;

/// Parts of the paths of installed or generated code.
const LIBRARY_MARKS: [&str; 6] = [
    "site-packages",
    "dist-packages",
    "/lib/python3",
    "torchinductor_",
    "<frozen ",
    "<eval_with_key>",
];

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
struct Line<'a> {
    path: &'a str,
    number: u64,
    function: &'a str,
}

impl Line<'_> {
    fn is_in_torch(&self) -> bool {
        self.path.contains("/torch/")
    }

    fn is_own(&self) -> bool {
        !self.is_in_torch() && !LIBRARY_MARKS.iter().any(|mark| self.path.contains(mark))
    }
}

pub struct Origins<'a> {
    /// The tag of the history's latest request that had a Python stack.
    latest: Tag,
    /// How many different files end in each tail of a path.
    files_by_tail: HashMap<&'a str, usize>,
    /// The bytes that each tag allocated through each stack, whose innermost line is first.
    bytes: HashMap<Arc<str>, HashMap<Vec<Line<'a>>, u64>>,
}

impl<'a> Origins<'a> {
    pub fn new(pickle: &'a Pickle) -> Self {
        let files: HashSet<&str> = pickle.texts().filter(|text| is_python(text)).collect();
        let mut files_by_tail = HashMap::default();
        for tail in files.into_iter().flat_map(tails) {
            *files_by_tail.entry(tail).or_default() += 1;
        }
        Origins { latest: None, files_by_tail, bytes: HashMap::default() }
    }

    /// The program's own label, or else its line of Python. The backward pass runs no Python, so
    /// there it is the autograd node if the stack has C++ frames, and else the last line before it.
    pub fn tag(&mut self, object: Object<'a>, bytes: u64) -> Tag {
        let lines: Vec<Line> = python_lines(object).collect();
        let label = object.text("user_metadata").and_then(entry::tag);
        let is_request = matches!(object.text("action"), Some("alloc" | "oom"));
        let unnamed = || {
            Some(format!("backward or C++ after {}", self.latest.as_ref().filter(|_| is_request)?))
        };
        let name = || self.name(&lines).or_else(|| backward(object)).or_else(unnamed);
        let tag = label.or_else(|| entry::tag(&name()?))?;
        // The blocks of one tag share its text.
        let tag = self.bytes.get_key_value(&tag).map_or(tag, |(known, _)| known.clone());
        if is_request && !lines.is_empty() {
            self.latest = Some(tag.clone());
        }
        let total = self.bytes.entry(tag.clone()).or_default().entry(lines).or_default();
        *total = total.saturating_add(bytes);
        Some(tag)
    }

    pub fn into_stacks(self) -> std::collections::HashMap<Arc<str>, Vec<Stack>> {
        let mut tags = Vec::from_iter(self.bytes);
        tags.sort_by_cached_key(|(tag, stacks)| {
            (Reverse(stacks.values().max().copied()), tag.clone())
        });
        let frame = |line: &Line| Frame { text: describe(line.path, line), is_own: line.is_own() };
        let largest = |stacks: HashMap<Vec<Line>, u64>| {
            let mut stacks: Vec<_> = stacks.iter().filter(|(lines, _)| !lines.is_empty()).collect();
            stacks.sort_by_key(|&(lines, bytes)| (Reverse(bytes), lines));
            stacks.truncate(STACKS_PER_TAG);
            stacks.iter().map(|(lines, _)| lines.iter().rev().map(frame).collect()).collect()
        };
        tags.into_iter()
            .take(TAGS_WITH_STACKS)
            .map(|(tag, stacks)| (tag, largest(stacks)))
            .collect()
    }

    /// The program's innermost line. One such line can run a whole model of a library, so the
    /// library's innermost line follows it, unless that library is PyTorch.
    fn name(&self, lines: &[Line]) -> Option<String> {
        let inner = lines.iter().find(|line| !line.is_in_torch()).or(lines.first())?;
        Some(match lines.iter().find(|line| line.is_own()) {
            Some(own) if own != inner => format!("{} → {}", self.short(own), self.short(inner)),
            _ => self.short(inner),
        })
    }

    /// With only as many folders as tell its file from the others.
    fn short(&self, line: &Line) -> String {
        let unique = tails(line.path).find(|tail| self.files_by_tail.get(tail) == Some(&1));
        describe(unique.unwrap_or(line.path), line)
    }
}

/// The part of a training step in which `object` was allocated.
pub fn phase(object: Object) -> Phase {
    let mut lines = python_lines(object).peekable();
    if lines.peek().is_some_and(|line| line.path.contains("/torch/optim/")) {
        Phase::Optimizer
    } else if lines.last().is_none_or(|outermost| outermost.is_in_torch()) {
        // Autograd has a thread of its own, which runs no Python or enters it through PyTorch.
        Phase::Backward
    } else {
        Phase::Program
    }
}

/// If `object` was allocated within a call of a module, what tells the outermost such call from others.
pub fn model_call(object: Object) -> Option<u64> {
    let lines: Vec<Line> = python_lines(object).collect();
    let is_call = |line: &Line| line.function == "forward" || line.function.ends_with("_call_impl");
    Some(FixedState::default().hash_one(&lines[lines.iter().rposition(is_call)? + 1..]))
}

fn describe(file: &str, line: &Line) -> String {
    format!("{file}:{} {}", line.number, line.function)
}

fn is_python(path: &str) -> bool {
    path.len() <= MAX_NAME_BYTES && (path.ends_with(".py") || path.starts_with('<'))
}

/// `c.py`, `b/c.py` and `a/b/c.py`, from `a/b/c.py`.
fn tails(path: &str) -> impl Iterator<Item = &str> {
    let starts = path.rmatch_indices(['/', '\\']).map(|(at, _)| at + 1);
    starts.chain([0]).take(MAX_FOLDERS).map(|start| &path[start..])
}

fn function(frame: Object<'_>) -> Option<&str> {
    frame.text("name").filter(|name| name.len() <= MAX_NAME_BYTES)
}

fn python_lines(object: Object<'_>) -> impl Iterator<Item = Line<'_>> {
    object.list("frames").take(MAX_FRAMES).filter_map(|frame| {
        Some(Line {
            path: frame.text("filename").filter(|path| is_python(path))?,
            number: frame.number("line")?,
            function: function(frame).unwrap_or_default(),
        })
    })
}

fn backward(object: Object) -> Option<String> {
    let mut functions = object.list("frames").take(MAX_FRAMES).filter_map(function);
    Some(format!("backward: {}", functions.find_map(autograd_node)?))
}

/// `MmBackward0`, from `torch::autograd::generated::MmBackward0::apply(...)`.
fn autograd_node(function: &str) -> Option<&str> {
    let node = function.strip_prefix("torch::autograd::generated::")?.split_once("::apply(")?.0;
    (!node.contains("::")).then_some(node)
}
