//! `check`, on stand-in drivers that are sound, that refuse features, and that are sabotaged.

use std::path::Path;
use std::process::Command;
use std::sync::LazyLock;

use crate::support::*;

const ON_EACH_GPU: [&str; 9] = [
    "moves pages",
    "sleep pages",
    "overflow pages",
    "streams pages",
    "streams segments",
    "graphs pages",
    "graphs segments",
    "sharing pages",
    "sharing segments",
];

/// The folder of the stand-ins, each behind `cli/tests/stand_in/front.c`.
static DRIVERS: LazyLock<String> = LazyLock::new(|| {
    let folder = format!("{}/check-stand-ins", env!("CARGO_TARGET_TMPDIR"));
    // An earlier build may have had the HIP headers.
    let _ = std::fs::remove_dir_all(&folder);
    let script = repository("cli/tests/stand_in/build.sh");
    assert!(Command::new(script).arg(&folder).status().unwrap().success());
    folder
});

struct Report(Ran);

impl Report {
    /// There is one GPU unless `variables` say otherwise.
    fn new(driver: &str, variables: &[(&str, &str)], seconds: &str) -> Report {
        let folder = format!("{}/{driver}", *DRIVERS);
        assert!(Path::new(&folder).exists(), "{driver} was not built: set VRALLOC_HIP_INCLUDE");
        let mut usual = vec![("LD_LIBRARY_PATH", &*folder), ("STAND_IN_DEVICES", "1")];
        // A release on which pages may be used.
        usual.extend((driver == "hip7").then_some(("STAND_IN_VERSION", "71460850")));
        Report(vralloc_with(&[&usual, variables].concat(), &["check", "--seconds", seconds]))
    }

    /// With time enough for a busy machine.
    fn of(driver: &str, variables: &[(&str, &str)]) -> Report {
        Report::new(driver, variables, "600")
    }

    /// The check and strategy of each line with this result, and its detail.
    fn lines(&self, result: &str) -> Vec<(String, String)> {
        let rows = self.0.out.lines().filter_map(|line| line.strip_prefix(&format!("{result} ")));
        let rows = rows.map(|row| row.split_whitespace().collect::<Vec<_>>());
        rows.map(|words| (words[1..3].join(" "), words[3..].join(" "))).collect()
    }

    /// Exactly `checks` have this result, and each says `detail`.
    #[track_caller]
    fn assert_lines(&self, result: &str, checks: &[&str], detail: &str) {
        let (names, details): (Vec<_>, Vec<_>) = self.lines(result).into_iter().unzip();
        assert_eq!(names, checks, "{}{}", self.0.out, self.0.err);
        details.iter().for_each(|said| assert_has(said, detail));
    }

    #[track_caller]
    fn assert_verdict(&self, verdict: &str, status: i32) {
        assert_has(&self.0.out, &format!("\n{verdict}"));
        assert_eq!(self.0.status, status, "{}", self.0.err);
    }
}

#[test]
fn every_check_passes_on_two_gpus_whatever_the_options() {
    let report = Report::of("cuda", &[("STAND_IN_DEVICES", "2"), ("VRALLOC_CONF", "limit:1")]);
    let all = [&ON_EACH_GPU[..], &ON_EACH_GPU, &["peers pages", "peers segments"]].concat();
    report.assert_lines("ok", &all, "");
    report.assert_verdict("PASSED: 20 ok, 0 skipped, 0 failed, 0 not run", 0);
    let version = concat!("vralloc ", env!("CARGO_PKG_VERSION"));
    for part in [version, "System: Linux", "Driver: CUDA 13.0", "Stand-in CUDA 1", "gpu:0,1"] {
        assert_has(&report.0.out, part);
    }
}

#[test]
fn each_pair_is_checked_in_little_memory_on_streams_that_lag() {
    let machine =
        [("STAND_IN_DEVICES", "3"), ("STAND_IN_MEMORY_MIB", "128"), ("STAND_IN_LAG", "32")];
    let report = Report::of("cuda", &machine);
    report.assert_verdict("PASSED: 33 ok, 0 skipped", 0);
    // Only the first two are peers.
    assert_eq!(report.0.out.matches("with peer access").count(), 2);
    assert_eq!(report.0.out.matches("through the host").count(), 4);
}

#[test]
fn what_the_driver_refuses_is_skipped_with_its_reason() {
    let with_pages: Vec<_> = ON_EACH_GPU.into_iter().filter(|it| it.ends_with("pages")).collect();
    let refusals: [(_, &[&str], _); 4] = [
        (("STAND_IN_VIRTUAL_MEMORY", "0"), &with_pages, "no virtual memory"),
        (("STAND_IN_HOST_PAGES", "0"), &["overflow pages"], "it needs host pages"),
        (("STAND_IN_REFUSE_EXPORT", "1"), &["sharing pages"], "cuMemExportToShareableHandle"),
        (("STAND_IN_FAIL", "cuStreamBeginCapture:1:801"), &["graphs pages"], "NOT_SUPPORTED"),
    ];
    for (variable, skipped, reason) in refusals {
        let report = Report::of("cuda", &[variable]);
        report.assert_lines("skipped", skipped, reason);
        report.assert_verdict(&format!("PASSED: {} ok", ON_EACH_GPU.len() - skipped.len()), 0);
    }
}

#[test]
fn a_stream_that_was_never_behind_is_no_pass() {
    let report = Report::of("cuda", &[("SABOTAGE", "host functions block the caller")]);
    let streams = ["streams pages", "streams segments"];
    report.assert_lines("skipped", &streams, "no stream was behind");
}

/// `fault` fails `checks` and no others, and those say `detail`.
#[track_caller]
fn assert_caught(driver: &str, fault: &str, checks: &[&str], detail: &str) {
    let devices = if fault.contains("peers") { "2" } else { "1" };
    let report = Report::of(driver, &[("SABOTAGE", fault), ("STAND_IN_DEVICES", devices)]);
    report.assert_lines("FAILED", checks, detail);
    report.assert_verdict("FAILED: ", 1);
}

fn assert_catches_what_both_vendors_could_do(driver: &str) {
    for (fault, subject, detail) in [
        ("events are always done", "streams", "an event completed before the work"),
        ("a launch does nothing", "graphs", "the graph's output has"),
        ("imports are copies", "sharing", "the block that the second process wrote has"),
        ("copies between peers are lost", "peers", "the block that it fetched has"),
    ] {
        let checks = [format!("{subject} pages"), format!("{subject} segments")];
        assert_caught(driver, fault, &[&checks[0], &checks[1]], detail);
    }
}

#[test]
fn sabotaged_streams_graphs_shares_and_peers_fail() {
    assert_catches_what_both_vendors_could_do("cuda");
}

#[test]
fn a_stream_that_overtakes_a_free_spoils_the_data_and_fails() {
    let (streams, detail) = (["streams pages", "streams segments"], "read before its free has");
    assert_caught("cuda", "streams do not wait", &streams, detail);
}

#[test]
fn sabotaged_mappings_fail_moves_sleep_and_overflow() {
    let checks = ["moves pages", "sleep pages", "overflow pages"];
    assert_caught("cuda", "a second mapping is blank", &checks, "");
}

#[test]
fn a_lost_copy_through_the_host_fails() {
    let fault = ("SABOTAGE", "copies between peers are lost");
    let report = Report::of("cuda", &[fault, ("STAND_IN_DEVICES", "2"), ("STAND_IN_PEERS", "0")]);
    report.assert_lines("FAILED", &["peers pages", "peers segments"], "wrong bytes");
}

#[test]
fn a_graph_whose_memory_goes_too_early_or_never_fails() {
    let graphs = ["graphs pages", "graphs segments"];
    assert_caught("cuda", "graphs seem gone at once", &graphs, "the memory of a live graph");
    assert_caught("cuda", "graphs never seem gone", &graphs, "did not return");
}

#[test]
fn a_crash_is_quoted_and_the_other_checks_go_on() {
    let report = Report::of("cuda", &[("SABOTAGE", "a launch crashes")]);
    let graphs = ["graphs pages", "graphs segments"];
    report.assert_lines("FAILED", &graphs, "SIGABRT");
    report.assert_lines("FAILED", &graphs, "the launch has crashed");
    report.assert_verdict("FAILED: 7 ok, 0 skipped, 2 failed, 0 not run", 1);
}

#[test]
fn checks_that_hang_fail_until_time_runs_out() {
    let report = Report::new("cuda", &[("SABOTAGE", "making a stream hangs")], "9");
    assert_eq!(
        report.lines("FAILED")[0],
        ("moves pages".into(), "it gave no answer in 3 s".into())
    );
    let (last, reason) = report.lines("not run").pop().unwrap();
    assert_eq!(last, "sharing segments");
    assert_has(&reason, "time ran out");
    report.assert_verdict("FAILED: 0 ok", 1);
}

#[test]
fn a_full_gpu_is_neither_a_pass_nor_a_failure() {
    let report = Report::of("cuda", &[("STAND_IN_MEMORY_MIB", "100")]);
    report.assert_lines("not run", &ON_EACH_GPU, "gpu:0 has 100.00 MiB free");
    report.assert_verdict("INCOMPLETE: 0 ok", 1);
}

#[test]
fn without_a_working_driver_it_says_that_nothing_was_checked() {
    for (variable, reason) in [
        (("STAND_IN_DEVICES", "0"), "no GPU (CUDA: "),
        (("SABOTAGE", "the start crashes"), "the driver did not start: its process ended"),
    ] {
        let Report(ran) = Report::of("cuda", &[variable]);
        assert_has(&ran.err, &format!("nothing was checked: {reason}"));
        assert_eq!(ran.status, 1);
    }
}

#[test]
#[ignore = "needs HIP's headers, in the folder that VRALLOC_HIP_INCLUDE names"]
fn on_rocm_7_all_but_overflow_pass() {
    let report = Report::of("hip7", &[("STAND_IN_DEVICES", "2")]);
    report.assert_lines("skipped", &["overflow pages"; 2], "only for NVIDIA GPUs");
    report.assert_verdict("PASSED: 18 ok", 0);
    assert_has(&report.0.out, "Driver: HIP 7.14.60850");
}

#[test]
#[ignore = "needs HIP's headers, in the folder that VRALLOC_HIP_INCLUDE names"]
fn on_rocm_6_segments_pass() {
    for version in ["60241134", "60342134"] {
        let report =
            Report::of("hip6", &[("STAND_IN_DEVICES", "2"), ("STAND_IN_VERSION", version)]);
        let passed = report.lines("ok").into_iter().filter(|(name, _)| name.ends_with("segments"));
        assert_eq!(passed.count(), 7, "{}", report.0.out);
        report.assert_verdict("PASSED: ", 0);
    }
}

#[test]
#[ignore = "needs HIP's headers, in the folder that VRALLOC_HIP_INCLUDE names"]
fn on_rocm_sabotage_fails() {
    assert_catches_what_both_vendors_could_do("hip7");
    assert_caught("hip7", "a second mapping is blank", &["moves pages"], "lost their contents");
}
