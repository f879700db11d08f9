//! PyTorch profiler traces.

use std::fs;

use vralloc_cli::input::{Action, Order};

use crate::support::*;

fn sample() -> String {
    fs::read_to_string(repository("fuzz/seeds/profiler/trace.json")).unwrap()
}

#[test]
fn threads_are_merged_by_time_after_the_older_blocks() {
    let allocate = |block, bytes, tag: &str| Action::Allocate {
        block,
        bytes,
        stream: Some(0),
        tag: Some(tag.into()),
    };
    let expected = [
        allocate(0, 1536, "older than the trace"),
        allocate(1, 512, "older than the trace"),
        allocate(2, 1024, "train.py(3): step → aten::mm"),
        Action::Free { block: 1, bytes: 512, order: Order::Own },
        Action::Step,
    ];
    let trace = read(sample());
    assert_eq!(trace.actions()[1..], expected);
    assert_eq!(trace.recorded_peak_held, Some(2 << 20));
    assert_has(&trace.notes, "ran out of memory when recorded");
    assert!(!trace.notes.contains("missed"));
    assert_has(&read(sample().replace("2560", "512")).notes, "missed some calls");
}

#[test]
fn a_trace_cut_at_any_byte_is_read_up_to_the_cut() {
    let sample = sample();
    for cut in sample.find("\"Addr\": 4096}}").unwrap() + 14..sample.trim_end().len() {
        let trace = read(&sample[..cut]);
        assert_has(&trace.notes, "cut short");
        assert_eq!(trace.live_bytes().0, 3072);
    }
}

#[test]
fn a_bare_list_a_byte_order_mark_and_odd_names_do_not_matter() {
    let sample = sample();
    let list = &sample[sample.find("[\n").unwrap()..sample.rfind('}').unwrap()];
    let odd = sample.replace(
        "{\"ph\": \"i\", \"name\": \"[Out",
        "{\"name\": \"\x01\", \"ts\": 1},{\"name\": \"[Out",
    );
    for variant in [list.to_owned(), format!("\u{feff}{sample}"), odd] {
        assert_eq!(read(variant), read(&sample));
    }
    assert_refused(sample.replace("Type\": 1", "Type\": 0"), "no GPU memory events");
}

#[test]
fn a_real_trace_has_pytorchs_own_peaks_and_names_its_leak() {
    let file = data("profiler.json.gz");
    let trace = read(fs::read(&file).unwrap());
    assert_eq!(trace.live_bytes().0, counted("profiler", "peak_live_bytes"));
    assert_eq!(trace.recorded_peak_held, Some(counted("profiler", "peak_held_bytes")));
    assert_eq!(trace.count(|action| *action == Action::Step), 10);
    let out = vralloc(&["replay", "--device=sim", &file]).out;
    assert_has(&out, "when it asked for 1024.00 GiB");
    assert_has(&out, "MiB a step  keep_outputs → aten::empty");
}
