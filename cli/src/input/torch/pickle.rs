//! Reads a pickle of built-in types as data. Opcodes that would import or call anything are errors.
//!
//! Objects lie in one table and refer to each other by index. A snapshot shares each stack frame
//! among thousands of entries, and a general reader that builds a tree copies it for each. Here
//! sharing, cycles and deep nesting cost no memory and no stack.

use std::io::{BufRead, ErrorKind, Read};

use anyhow::{Context, Result, bail, ensure};

use crate::input::{MAX_LOADED_BYTES, TOO_LARGE};

/// The opcode that starts every pickle of protocol 2 or later.
pub const MAGIC: u8 = 0x80;
/// Bounds memory, since an opcode adds at most one value.
const MAX_OPCODES: u64 = 1 << 27;
/// Strings and containers cost more than other values, and a few kilobytes of xz can ask for them.
const MAX_OBJECTS: usize = 1 << 24;

#[derive(Clone, Copy)]
pub enum Value {
    /// A value that a snapshot's reader has no use for: `None`, a float, bytes.
    Other,
    /// Two's complement, as PyTorch writes some streams.
    Integer(u64),
    Text(usize),
    /// A list or a tuple, or a dictionary as keys and values in turn.
    Items(usize),
}

#[derive(Default)]
pub struct Pickle {
    texts: Vec<Box<str>>,
    containers: Vec<Vec<Value>>,
}

impl Pickle {
    pub fn read(contents: impl BufRead) -> Result<(Pickle, Value)> {
        let mut machine = Machine {
            source: contents.take(MAX_LOADED_BYTES),
            pickle: Pickle::default(),
            stack: Vec::new(),
            marks: Vec::new(),
            memo: Vec::new(),
        };
        for _ in 0..MAX_OPCODES {
            let offset = MAX_LOADED_BYTES - machine.source.limit();
            let step = machine.step();
            ensure!(machine.source.limit() > 0, TOO_LARGE);
            let objects = machine.pickle.texts.len() + machine.pickle.containers.len();
            ensure!(objects <= MAX_OBJECTS, "the pickle has more than {MAX_OBJECTS} objects");
            if let Some(top) = step.with_context(|| format!("byte {offset} of the pickle"))? {
                return Ok((machine.pickle, top));
            }
        }
        bail!("the pickle has more than {MAX_OPCODES} opcodes")
    }

    pub fn container_count(&self) -> usize {
        self.containers.len()
    }

    pub fn texts(&self) -> impl Iterator<Item = &str> {
        self.texts.iter().map(|text| &**text)
    }

    pub fn items(&self, value: Value) -> Option<&[Value]> {
        match value {
            Value::Items(index) => Some(&self.containers[index]),
            _ => None,
        }
    }

    pub fn text(&self, value: Value) -> Option<&str> {
        match value {
            Value::Text(index) => Some(&self.texts[index]),
            _ => None,
        }
    }
}

struct Machine<R> {
    source: std::io::Take<R>,
    pickle: Pickle,
    stack: Vec<Value>,
    marks: Vec<usize>,
    memo: Vec<Value>,
}

impl<R: BufRead> Machine<R> {
    /// Runs one opcode, and returns the top object after the last.
    fn step(&mut self) -> Result<Option<Value>> {
        let opcode = self.unsigned(1)? as u8;
        match opcode {
            b'.' => return self.top().map(Some),
            MAGIC => drop(self.unsigned(1)?),
            0x95 => drop(self.unsigned(8)?), // FRAME
            b'(' => self.marks.push(self.stack.len()),
            b'a' => self.extend(self.last(1)?)?, // APPEND
            b's' => self.extend(self.last(2)?)?, // SETITEM
            // APPENDS, SETITEMS, ADDITEMS
            b'e' | b'u' | 0x90 => self.mark().and_then(|start| self.extend(start))?,
            b'q' => self.unsigned(1).and_then(|index| self.remember(index))?, // BINPUT
            b'r' => self.unsigned(4).and_then(|index| self.remember(index))?, // LONG_BINPUT
            0x94 => self.remember(self.memo.len() as u64)?,                   // MEMOIZE
            _ => self.value(opcode).map(|value| self.stack.push(value))?,
        }
        Ok(None)
    }

    fn value(&mut self, opcode: u8) -> Result<Value> {
        Ok(match opcode {
            b'N' | 0x88 | 0x89 => Value::Other, // NONE, NEWTRUE, NEWFALSE
            b'G' => self.unsigned(8).map(|_| Value::Other)?, // BINFLOAT
            b'C' => self.counted(1).map(|_| Value::Other)?, // SHORT_BINBYTES
            b'B' => self.counted(4).map(|_| Value::Other)?, // BINBYTES
            b'K' => Value::Integer(self.unsigned(1)?), // BININT1
            b'M' => Value::Integer(self.unsigned(2)?), // BININT2
            b'J' => Value::Integer(self.unsigned(4)? as i32 as u64), // BININT
            0x8a => long(&self.counted(1)?),    // LONG1
            0x8c | b'U' => self.text(1)?,       // SHORT_BINUNICODE, SHORT_BINSTRING
            b'X' | b'T' => self.text(4)?,       // BINUNICODE, BINSTRING
            b']' | b'}' | b')' | 0x8f => self.gather(self.stack.len()), // the empty containers
            0x85..=0x87 => self.gather(self.last(usize::from(opcode - 0x84))?), // TUPLE1 to 3
            b't' | 0x91 => self.mark().map(|start| self.gather(start))?, // TUPLE, FROZENSET
            b'h' => self.recall(1)?,            // BINGET
            b'j' => self.recall(4)?,            // LONG_BINGET
            b'c' | b'i' | b'o' | b'b' | b'R' | b'P' | b'Q' | 0x81..=0x84 | 0x92 | 0x93 => {
                bail!("it asks to import or run code, which no memory snapshot does")
            }
            _ => bail!("opcode {opcode:#04x} is not one that a memory snapshot uses"),
        })
    }

    fn unsigned(&mut self, width: usize) -> Result<u64> {
        let mut bytes = [0; 8];
        match self.source.read_exact(&mut bytes[..width]) {
            Err(error) if error.kind() == ErrorKind::UnexpectedEof => bail!("it is cut short"),
            read => Ok(read.map(|()| u64::from_le_bytes(bytes))?),
        }
    }

    /// Bytes that follow their count. A false count allocates nothing.
    fn counted(&mut self, width: usize) -> Result<Vec<u8>> {
        let count = self.unsigned(width)?;
        let mut bytes = Vec::new();
        self.source.by_ref().take(count).read_to_end(&mut bytes)?;
        ensure!(bytes.len() as u64 == count, "it is cut short");
        Ok(bytes)
    }

    fn text(&mut self, width: usize) -> Result<Value> {
        let bytes = self.counted(width)?;
        self.pickle.texts.push(String::from_utf8_lossy(&bytes).into());
        Ok(Value::Text(self.pickle.texts.len() - 1))
    }

    fn top(&self) -> Result<Value> {
        Ok(self.stack[self.last(1)?])
    }

    /// Where the last `count` values of the stack start.
    fn last(&self, count: usize) -> Result<usize> {
        self.stack.len().checked_sub(count).context("it is damaged")
    }

    fn mark(&mut self) -> Result<usize> {
        let mark = self.marks.pop().filter(|&start| start <= self.stack.len());
        mark.context("it is damaged")
    }

    fn gather(&mut self, start: usize) -> Value {
        self.pickle.containers.push(self.stack.drain(start..).collect());
        Value::Items(self.pickle.containers.len() - 1)
    }

    /// Moves the values from `start` on into the container below them.
    fn extend(&mut self, start: usize) -> Result<()> {
        let Some(&Value::Items(index)) = self.stack[..start].last() else {
            bail!("it is damaged");
        };
        self.pickle.containers[index].extend(self.stack.drain(start..));
        Ok(())
    }

    /// Picklers number what they remember in order.
    fn remember(&mut self, index: u64) -> Result<()> {
        ensure!(index == self.memo.len() as u64, "its objects are numbered out of order");
        self.memo.push(self.top()?);
        Ok(())
    }

    fn recall(&mut self, width: usize) -> Result<Value> {
        let index = self.unsigned(width)? as usize;
        self.memo.get(index).copied().context("it is damaged")
    }
}

fn long(bytes: &[u8]) -> Value {
    let sign = if bytes.last().is_some_and(|&last| last >= 0x80) { 0xff } else { 0 };
    if bytes.iter().skip(8).any(|&byte| byte != sign) {
        return Value::Other;
    }
    let word = std::array::from_fn(|index| bytes.get(index).copied().unwrap_or(sign));
    Value::Integer(u64::from_le_bytes(word))
}
