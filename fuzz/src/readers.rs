//! The file readers. Each target puts its format's first bytes before the data, so that the fuzzer
//! stays in that reader.

use std::io::Cursor;

use vralloc::trace::Header;
use vralloc_cli::input::{self, Action, Event, Input, Order, Stream};
use vralloc_cli::report::{Holders, Map};

pub fn csv(data: &[u8]) -> bool {
    file(b"", data)
}

pub fn recording(chunks: &[u8]) -> bool {
    file(&Header::default().encode(), chunks)
}

pub fn pickle(data: &[u8]) -> bool {
    file(b"\x80\x04", data)
}

pub fn snapshot(data: &[u8]) -> bool {
    file(b"{", data.strip_prefix(b"{").unwrap_or(data))
}

pub fn profiler(data: &[u8]) -> bool {
    const START: &[u8] = b"{\"schemaVersion\":";
    file(START, data.strip_prefix(START).unwrap_or(data))
}

pub fn xz(data: &[u8]) -> bool {
    const MAGIC: &[u8] = b"\xfd7zXZ\0";
    file(MAGIC, data.strip_prefix(MAGIC).unwrap_or(data))
}

/// A trace must give events that a replay can follow blindly, and the same ones on every pass.
fn file(start: &[u8], rest: &[u8]) -> bool {
    match input::open(Cursor::new([start, rest].concat()), None) {
        Err(_) => false,
        Ok(Input::Snapshot(snapshot)) => {
            Map::of_snapshot(&snapshot.device, &mut Holders::default());
            true
        }
        Ok(Input::Trace(mut trace)) => {
            let [first, second] = [(); 2].map(|()| {
                let mut events = Vec::new();
                let read = trace.for_each(|event| {
                    events.push(event);
                    Ok(())
                });
                (events, read.is_ok())
            });
            assert_eq!(first, second);
            check(&first.0);
            first.1
        }
    }
}

fn check(events: &[Event]) {
    assert!(events.is_sorted_by_key(|event| event.time));
    let mut sizes: Vec<Option<u64>> = Vec::new();
    let mut streams = 0;
    for event in events {
        let stream: Stream = match event.action {
            Action::OpenStream { .. } => {
                streams += 1;
                None
            }
            Action::Allocate { block, bytes, stream, .. } => {
                if block == sizes.len() {
                    sizes.push(None);
                }
                assert_eq!(sizes[block].replace(bytes), None);
                stream
            }
            Action::Free { block, bytes, order } => {
                assert_eq!(sizes[block].take(), Some(bytes));
                if let Order::On(stream) = order { stream } else { None }
            }
            Action::Use { block, stream } => {
                assert!(sizes[block].is_some());
                stream
            }
            Action::Finish { stream } | Action::Wait { only_for: stream } => stream,
            Action::Trim { .. } | Action::Step => None,
        };
        assert!(stream.is_none_or(|stream| stream < streams));
    }
}
