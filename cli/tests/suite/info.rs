//! `info`, and `replay` on a GPU, against the stand-in CUDA library.

use std::process::Command;
use std::sync::OnceLock;

use serde_json::Value;

use crate::support::*;

/// Runs the command on a machine with `devices` stand-in GPUs.
fn with_gpus(devices: &str, options: &str, arguments: &[&str]) -> Ran {
    static LIBRARIES: OnceLock<String> = OnceLock::new();
    let libraries = LIBRARIES.get_or_init(|| {
        let folder = format!("{}/cli-stand-ins", env!("CARGO_TARGET_TMPDIR"));
        let script = repository("c_tests/stand_ins/build.sh");
        assert!(Command::new("bash").args([&script, &folder]).status().unwrap().success());
        format!("{folder}/cuda")
    });
    let variables = [
        ("LD_LIBRARY_PATH", &**libraries),
        ("STAND_IN_DEVICES", devices),
        ("VRALLOC_CONF", options),
    ];
    vralloc_with(&variables, arguments)
}

#[track_caller]
fn assert_has_row(text: &str, cells: &[&str]) {
    assert!(text.lines().any(|line| line.split_whitespace().eq(cells.iter().copied())), "{text}");
}

#[test]
fn info_shows_devices_peers_and_where_options_came_from() {
    let ran = with_gpus("3", "Limit = 2GiB", &["info"]);
    assert_eq!(ran.status, 0, "{}", ran.err);
    assert_has(&ran.out, "Driver: CUDA 13.0");
    assert_eq!(ran.out.matches("4.00 GiB").count(), 3);
    assert_has_row(&ran.out, &["gpu:1", "yes", "-", "no"]);
    assert_has_row(&ran.out, &["limit", "2GiB", "VRALLOC_CONF"]);
    assert_has_row(&ran.out, &["strategy", "auto", "default"]);
}

#[test]
fn info_says_why_there_is_no_gpu_and_what_is_wrong_with_the_options() {
    let ran = with_gpus("0", "limt:1", &["info"]);
    assert_has(&ran.out, "no GPU (CUDA: ");
    assert_has(&ran.err, "VRALLOC_CONF: unknown option 'limt'");
    assert_eq!(ran.status, 1);
}

#[test]
fn replay_takes_the_gpu_if_there_is_one() {
    let log = data("rmm.csv");
    let replay = |devices, flags: &[&str]| {
        // The two devices differ in size, which the limit hides.
        let command = ["replay", "--json", "--compare", "--limit", "1GiB", &log];
        let ran = with_gpus(devices, "", &[&command, flags].concat());
        serde_json::from_str::<Value>(&ran.out).expect(&ran.err)
    };
    let (gpu, sim) = (replay("2", &[]), replay("0", &["--lag", "0"]));
    assert_eq!((&gpu["device"], &sim["device"]), (&"gpu:0".into(), &"sim".into()));
    assert_eq!(gpu["peak_held_bytes"], sim["peak_held_bytes"]);
    assert_eq!(replay("2", &["--attach", "--device", "cuda:1"])["device"], "gpu:1");

    assert_has(&with_gpus("0", "", &["replay", "--device", "gpu", &log]).err, "no GPU");
    assert_has(&with_gpus("2", "", &["replay", "--device", "gpu:2", &log]).err, "no gpu:2");
}
