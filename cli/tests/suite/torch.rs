//! PyTorch snapshots as people take and save them.

use std::io::Write;

use base64::prelude::{BASE64_STANDARD, Engine};
use flate2::write::GzEncoder;
use serde_json::{Value, json};
use vralloc::units::MIB;
use vralloc_cli::input::Action;

use crate::made_up::*;
use crate::support::*;

const LINEAR: &str = "/venv/site-packages/torch/nn/linear.py";

#[test]
fn a_block_is_named_after_the_programs_own_line() {
    let llama = "/venv/site-packages/transformers/llama.py";
    let cases: [(&[&str], &str); 7] = [
        (&["/job/teacher/model.py", "/job/train.py"], "teacher/model.py:40 run"),
        (&[LINEAR, "/job/student/model.py"], "student/model.py:40 run"),
        (&[LINEAR, llama, "/job/train.py"], "train.py:40 run → llama.py:40 run"),
        (&["/usr/lib/python3.12/copy.py", "<stdin>"], "<stdin>:40 run → copy.py:40 run"),
        (&[LINEAR, llama], "llama.py:40 run"),
        (&[LINEAR], "linear.py:40 run"),
        (&[], "backward or C++ after linear.py:40 run"),
    ];
    let entries: Vec<_> =
        (1..).zip(cases).map(|(key, (files, _))| entry("alloc", key, 1, files)).collect();
    let tags = read(history(&entries)).actions().into_iter().filter_map(|action| match action {
        Action::Allocate { tag, .. } => Some(tag?.to_string()),
        _ => None,
    });
    assert_eq!(tags.collect::<Vec<_>>(), cases.map(|(_, name)| name));
}

#[test]
fn a_history_with_skipped_actions_keeps_its_peak_or_says_why_not() {
    let actions = ["alloc", "free_requested", "free_completed"];
    let without = |skipped: &[&str]| {
        let kept = || actions.iter().filter(|action| !skipped.contains(action));
        let entries: Vec<_> =
            (1..4).flat_map(|key| kept().map(move |action| entry(action, key, 100, &[]))).collect();
        let segments = json!([{"address": 1, "total_size": 100 * MIB}]);
        read(pickled(&json!({"segments": segments, "device_traces": [entries]})))
    };
    assert_eq!(without(&[]).notes, "");
    for skipped in &actions[1..] {
        let history = without(&[skipped]);
        assert_eq!(history.actions(), without(&[]).actions());
        assert_has(&history.notes, &format!("no `{skipped}` entries"));
    }
    assert_has(&without(&actions[1..]).notes, "live memory is overstated");
    assert_has(&without(&["alloc"]).notes, "no `alloc` entries");
}

#[test]
fn a_bare_list_of_segments_is_a_snapshot_packed_or_not() {
    let blocks = json!([{"size": 1024, "requested_size": 1000, "state": "active_allocated"}]);
    let bare = pickled(&json!([{"address": 512, "total_size": 2 * MIB, "blocks": blocks}]));
    assert_eq!(read(&bare).live_bytes(), (1000, 1000));

    let gzip = |bytes: &[u8]| {
        let mut encoder = GzEncoder::new(Vec::new(), Default::default());
        encoder.write_all(bytes).unwrap();
        encoder.finish().unwrap()
    };
    assert_eq!(read(gzip(&bare)), read(&bare));
    assert_eq!(read([gzip(&bare[..9]), gzip(&bare[9..])].concat()), read(&bare));
    assert_refused(&gzip(&bare)[..30], "the gzip data is damaged or cut short");
    assert_refused(gzip(&gzip(&bare)), "packed twice");
}

#[test]
fn the_page_of_pytorchs_viewer_is_read_as_its_snapshot() {
    let pickle = history(&[entry("alloc", 1, 3, &["train.py"])]);
    let files = json!([{"name": "snapshot.pickle", "base64": BASE64_STANDARD.encode(&pickle)}]);
    let page = format!(
        "\n<!DOCTYPE html>\n<script type=\"module\">\nconst local_files = {files}\n</script>"
    );
    assert_eq!(read(&page), read(&pickle));
    assert_refused(&page[..page.len() - 31], "damaged or cut short");
}

#[test]
fn what_was_held_is_left_out_if_more_was_live() {
    let segments = json!([{"address": 1, "total_size": MIB}]);
    let file = read(pickled(
        &json!({"segments": segments, "device_traces": [[entry("alloc", 1, 9, &[])]]}),
    ));
    assert_eq!(file.recorded_peak_held, None);
    assert_has(&file.notes, "more live than PyTorch held");
}

#[test]
fn giving_a_segment_back_waits_for_the_gpu() {
    let held = |last_action: &str| {
        let round = |stream: u64| {
            ["alloc", "free_requested", "free_completed", last_action].map(|action| {
                let mut entry = entry(action, 1, 64, &[]);
                entry["stream"] = json!(16 * stream);
                entry
            })
        };
        let file = saved(history(&(1..=10).flat_map(round).collect::<Vec<_>>()));
        let ran = vralloc(&[
            "replay",
            "--device=sim",
            "--json",
            "--options=stream_waits:off",
            path(&file),
        ]);
        serde_json::from_str::<Value>(&ran.out).unwrap()["peak_held_bytes"].as_u64().unwrap() / MIB
    };
    assert_eq!(["snapshot", "segment_free", "segment_unmap"].map(held), [640, 64, 64]);
}

#[test]
fn steps_end_after_the_optimizer_or_else_after_the_backward_pass() {
    let steps = |stacks: &[&[&str]]| {
        let stacks = stacks.iter().cycle().take(5 * stacks.len());
        let entries: Vec<_> =
            (1..).zip(stacks).map(|(key, files)| entry("alloc", key, 1, files)).collect();
        read(history(&entries)).count(|action| *action == Action::Step)
    };
    let forward: &[&str] = &[LINEAR, "train.py"];
    let recomputed: &[&str] = &["train.py", "/venv/site-packages/torch/utils/checkpoint.py"];
    let optimizer: &[&str] = &["/venv/site-packages/torch/optim/adam.py", "train.py"];
    assert_eq!(steps(&[forward, &[], forward, &[], optimizer]), 4);
    assert_eq!(steps(&[forward, &[], recomputed, &[]]), 4);
    assert_eq!(steps(&[forward]), 0);
}

#[test]
fn the_device_that_ran_out_is_read_before_a_busier_one() {
    let failed = [entry("alloc", 1, 1, &[]), entry("oom", 0, 2, &[])];
    let file = pickled(&json!({"device_traces": [[entry("alloc", 1, 900, &[])], failed]}));
    assert_eq!(read(&file).live_bytes().0, MIB);
    assert_has(&read_device(&file, Some("0")).unwrap().notes, "Memory ran out on gpu:1");
}
