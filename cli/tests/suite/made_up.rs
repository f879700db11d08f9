//! Builds the traces of jobs whose faults are known.

use serde_json::{Value, json};
use vralloc::units::MIB;

/// What Python's `pickle.dumps` would make of `value`.
pub fn pickled(value: &Value) -> Vec<u8> {
    fn encode(value: &Value) -> Vec<u8> {
        let tuple = |items: Vec<Vec<u8>>| [b"(", &items.concat()[..], b"t"].concat();
        match value {
            Value::Number(number) => {
                [b"\x8a\x08", &number.as_u64().unwrap().to_le_bytes()[..]].concat()
            }
            Value::String(text) => {
                [b"X", &(text.len() as u32).to_le_bytes()[..], text.as_bytes()].concat()
            }
            Value::Array(items) => tuple(items.iter().map(encode).collect()),
            Value::Object(pairs) => {
                let pairs: Vec<_> = pairs
                    .iter()
                    .flat_map(|(key, value)| [encode(&json!(key)), encode(value)])
                    .collect();
                [b"}(", &pairs.concat()[..], b"u"].concat()
            }
            _ => b"N".to_vec(),
        }
    }
    [b"\x80\x04", &encode(value)[..], b"."].concat()
}

pub fn history(entries: &[Value]) -> Vec<u8> {
    pickled(&json!({"segments": [], "device_traces": [entries]}))
}

/// An entry of a PyTorch history. `files` are its frames, innermost first, each at line 40.
pub fn entry(action: &str, address: u64, mib: u64, files: &[&str]) -> Value {
    let frames: Vec<_> =
        files.iter().map(|file| json!({"filename": file, "line": 40, "name": "run"})).collect();
    json!({"action": action, "addr": address, "size": mib * MIB, "stream": 0, "frames": frames})
}

/// A table with an early peak, weights, and `steps` steps of working memory. Each step also has the
/// rows that `more` returns.
pub fn job(steps: u64, more: impl Fn(u64) -> String) -> String {
    let start = format!(
        "op,id,bytes,tag\nalloc,0,{},warm-up\nfree,0\nalloc,0,{},weights\n",
        4096 * MIB,
        500 * MIB
    );
    let step = |step: u64| {
        format!("alloc,1,{},batch\n{}free,1\nstep\n", (100 + step * 7 % 50) * MIB, more(step))
    };
    start + &(0..steps).map(step).collect::<String>()
}

/// The row of a block that step `step` keeps.
pub fn kept(step: u64, bytes: u64, tag: &str) -> String {
    format!("alloc,{},{bytes},{tag}\n", 100 + step)
}
