use std::fs;
use std::process::Command;

use serde_json::Value;
use vralloc::units::{GRANULE, MIB};

use crate::support::*;

/// A small block that outlives a large one, then a larger one: it fits only if pages can move.
const SPLIT: &str =
    "op,id,bytes\nalloc,1,734003200\nfree,1,\nalloc,2,104857600\nalloc,3,838860800\n";

fn on_sim(arguments: &[&str]) -> Ran {
    vralloc(&[&["replay", "--device", "sim"], arguments].concat())
}

#[track_caller]
fn replay(arguments: &[&str]) -> Value {
    let ran = on_sim(&[&["--json"], arguments].concat());
    let result: Value = serde_json::from_str(&ran.out).expect(&ran.err);
    assert_eq!(ran.status, if result["completed"] == true { 0 } else { 3 }, "{}", ran.err);
    result
}

#[track_caller]
fn number(result: &Value, key: &str) -> u64 {
    result[key].as_u64().expect(key)
}

#[test]
fn a_bundled_trace_gives_its_peak_and_says_where_it_ran() {
    let trace = repository("bench/traces/gnn_train.csv.xz");
    let result = replay(&[&trace]);
    let (live, held) = (number(&result, "peak_live_bytes"), number(&result, "peak_held_bytes"));
    assert_eq!(live, read(fs::read(&trace).unwrap()).live_bytes().0);
    assert!(live <= held && number(&result, "page_maps") > 0);
    assert_eq!((&result["device"], &result["strategy"]), (&"sim".into(), &"pages".into()));

    let text = on_sim(&[&trace]).out;
    let efficiency = format!("{:.2}%", 100.0 * live as f64 / held as f64);
    for part in ["simulated", &efficiency, "Time per call", "Driver calls"] {
        assert_has(&text, part);
    }
}

#[test]
fn every_format_replays_under_every_strategy() {
    let pickles = ["midrun", "ring", "bare"].map(|kind| data(&format!("torch-{kind}.pickle.xz")));
    let others = [data("rmm.csv"), repository("tests/data/recording-v1.vrec")];
    for file in pickles.iter().chain(&others) {
        let peak = read(fs::read(file).unwrap()).live_bytes().0;
        for flags in [&["--compare", file][..], &["--compare", "--attach", "--passes", "2", file]] {
            let result = replay(flags);
            let runs = result["strategies"].as_array().unwrap();
            let names: Vec<_> = runs.iter().map(|run| &run["strategy"]).collect();
            assert_eq!(names, ["pages", "segments", "bins", "direct"]);
            for run in runs {
                assert_eq!(number(run, "peak_live_bytes"), peak, "{file}: {run}");
                assert!(number(run, "peak_held_bytes") >= peak, "{file}: {run}");
            }
        }
    }
}

#[test]
fn running_out_of_memory_is_a_result_and_a_failure() {
    let file = saved(SPLIT);
    for flags in [["--limit", "850 mib"], ["--limit", "0.99x"], ["--options", "limit:850MiB"]] {
        let result = replay(&[flags[0], flags[1], path(&file)]);
        assert_eq!(result["completed"], false);
        assert!(number(&result, "peak_held_bytes") <= number(&result, "limit_bytes"));
    }
    let variables = [("VRALLOC_CONF", "limit:850MiB")];
    let ran = vralloc_with(&variables, &["replay", "--device", "sim", path(&file)]);
    assert_eq!(ran.status, 3);
    assert_has(&ran.err, "call 4: out of memory");
    assert_eq!(replay(&["--limit", "1.1x", path(&file)])["completed"], true);
}

#[test]
fn the_smallest_limit_is_enough_and_one_granule_less_is_not() {
    for file in [saved(SPLIT), saved(fs::read(data("rmm.csv")).unwrap())] {
        let result = replay(&["--compare", "--smallest-limit", path(&file)]);
        for run in result["strategies"].as_array().unwrap() {
            let strategy = format!("strategy:{}", run["strategy"].as_str().unwrap());
            let smallest = number(run, "smallest_limit_bytes");
            for (limit, is_enough) in [(smallest, true), (smallest - GRANULE, false)] {
                let flags = ["--options", &strategy, "--limit", &limit.to_string(), path(&file)];
                assert_eq!(replay(&flags)["completed"], is_enough, "{run}");
            }
        }
    }
}

#[test]
fn a_quick_search_brackets_the_smallest_limit_unless_it_is_turned_off() {
    let trace = data("torch-whole.pickle.xz");
    for run in replay(&["--compare", &trace])["strategies"].as_array().unwrap() {
        let strategy = format!("strategy:{}", run["strategy"].as_str().unwrap());
        let enough = number(run, "smallest_limit_bytes");
        let too_small = enough - number(run, "smallest_limit_margin_bytes");
        for (limit, is_enough) in [(enough, true), (too_small, false)] {
            let limited = replay(&["--options", &strategy, "--limit", &limit.to_string(), &trace]);
            assert_eq!(limited["completed"], is_enough, "{run}");
            assert!(limited["smallest_limit_bytes"].is_null());
        }
        let ratio = enough as f64 / number(run, "peak_live_bytes") as f64;
        assert!((run["smallest_limit_ratio"].as_f64().unwrap() - ratio).abs() < 1e-9);
    }
    assert_has(&on_sim(&["--compare", &trace]).out, "Efficiency  Smallest limit");
    assert!(replay(&["--no-smallest-limit", &trace])["smallest_limit_bytes"].is_null());
    assert!(!on_sim(&["--compare", "--no-smallest-limit", &trace]).out.contains("Smallest"));
}

#[test]
fn a_long_trace_is_searched_only_on_request() {
    let file = saved(format!("op,id,bytes\n{}", "alloc,1,512\nfree,1,\n".repeat(250_001)));
    assert!(replay(&[path(&file)])["smallest_limit_bytes"].is_null());
    assert_eq!(replay(&["--smallest-limit", path(&file)])["smallest_limit_bytes"], GRANULE);
}

#[test]
fn the_failures_of_a_quick_search_leave_no_snapshot() {
    let (file, folder) = (saved(SPLIT), tempfile::tempdir().unwrap());
    let options = format!("strategy:segments,oom_snapshot:{}/oom.json", folder.path().display());
    let result = replay(&["--options", &options, path(&file)]);
    let too_small =
        number(&result, "smallest_limit_bytes") - number(&result, "smallest_limit_margin_bytes");
    assert!(too_small >= number(&result, "peak_live_bytes"), "no attempt failed: {result}");
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 0);
}

#[test]
fn time_is_shown_beside_the_jobs_own_where_the_trace_has_times() {
    let timed = saved(
        "Thread,Time,Action,Pointer,Size,Stream\n\
         1,10:00:01.000000,allocate,0x100,4096,0x50\n\
         1,10:00:03.500000,free,0x100,4096,0x50\n",
    );
    let result = replay(&["--passes", "2", path(&timed)]);
    assert_eq!(result["recorded_seconds"], 2.5);
    let [seconds, each] =
        ["seconds", "nanoseconds_per_call"].map(|key| result[key].as_f64().unwrap());
    assert!((seconds * 1e9 - 2.0 * each).abs() < 1.0, "{result}");
    for flags in [&[path(&timed)][..], &["--compare", path(&timed)]] {
        assert_has(&on_sim(flags).out, "% of the job's 2.5s");
    }
    let untimed = saved(SPLIT);
    assert!(replay(&[path(&untimed)])["recorded_seconds"].is_null());
    assert!(!on_sim(&[path(&untimed)]).out.contains("job's"));
}

#[test]
fn memory_used_on_another_stream_is_not_free_until_the_gpu_catches_up() {
    let round = format!("alloc,1,{},0\nuse,1,,5\nfree,1\n", 64 * MIB);
    let file = saved(format!("op,id,bytes,stream\n{}", round.repeat(200)));
    let held = |lag| {
        let result = replay(&["--options", "stream_waits:off", "--lag", lag, path(&file)]);
        number(&result, "peak_held_bytes") / (64 * MIB)
    };
    assert_eq!(held("0"), 1);
    // Two calls a round.
    assert!((15..=25).contains(&held("40")), "{}", held("40"));

    let waiting = replay(&["--options", "prefer:memory", "--lag", "40", path(&file)]);
    assert!(
        number(&waiting, "stream_waits") > 0 && number(&waiting, "peak_held_bytes") < 640 * MIB
    );
    let limited = replay(&["--options", "stream_waits:off", "--limit", "128MiB", path(&file)]);
    assert!(limited["completed"] == true && number(&limited, "host_waits") > 0, "{limited}");
}

#[test]
fn a_pause_in_the_recorded_program_lets_the_gpu_catch_up() {
    let held = |pause: &str| {
        let file = saved(format!(
            "Thread,Time,Action,Pointer,Size,Stream\n\
             1,10:00:00.000000,allocate,0x100,67108864,0x50\n\
             1,10:00:00.000001,free,0x100,67108864,0x50\n\
             1,10:00:{pause},allocate,0x100,67108864,0x60\n"
        ));
        number(&replay(&["--options", "stream_waits:off", path(&file)]), "peak_held_bytes")
    };
    assert_eq!((held("00.000002"), held("05.000000")), (128 * MIB, 64 * MIB));
}

#[test]
fn a_later_pass_finds_the_memory_cached() {
    let file = saved("op,id,bytes\nalloc,1,50000000\nalloc,2,0\nalloc,3,70\nfree,2,\n");
    assert!(number(&replay(&[path(&file)]), "page_maps") > 0);
    let warm = replay(&["--passes", "2", path(&file)]);
    assert_eq!((number(&warm, "page_maps"), number(&warm, "calls")), (0, 4));
}

#[test]
fn memory_does_not_grow_with_the_length_of_a_table() {
    // The first file is larger than the limit, and the second goes through 19 TiB of addresses.
    for (strategy, bytes, pairs) in [("pages", 1_000_000, 1_000_000), ("direct", 1 << 30, 20_000)] {
        let rows = format!("alloc,1,{bytes}\nfree,1,\n").repeat(pairs);
        let file = saved(format!("op,id,bytes\n{rows}"));
        let script = "ulimit -d 16384 && exec \"$0\" replay --device sim \"$1\"";
        let output = Command::new("bash")
            .args(["-c", script, env!("CARGO_BIN_EXE_vralloc"), path(&file)])
            .env("VRALLOC_CONF", format!("strategy:{strategy}"))
            .output()
            .unwrap();
        assert_has(&String::from_utf8_lossy(&output.stdout), &format!("{} calls", 2 * pairs));
    }
}

#[test]
fn several_files_give_a_line_each() {
    let (first, second) = (saved(SPLIT), data("rmm.csv"));
    assert_eq!(on_sim(&["--json", path(&first), &second]).out.lines().count(), 2);
    assert_has(&on_sim(&[path(&first), &second]).out, "Mean efficiency of pages");
}

#[test]
fn mistakes_are_named() {
    let (good, bad) = (saved(SPLIT), saved("op,id,bytes\nalloc,1,x\n"));
    let (snapshot, bare) = (repository("tests/data/snapshot-v1.json"), saved("op,id,bytes\n"));
    let cases: [(&[&str], &str); 9] = [
        (&["missing.csv"], "missing.csv: No such file"),
        (&["."], "a folder"),
        (&["/dev/zero"], "save it to a file"),
        (&[path(&bad)], "line 2: `bytes`"),
        (&[path(&bare)], "no allocations"),
        (&[&snapshot], "vralloc report"),
        (&["--options", "stratgy:bins", path(&good)], "unknown option 'stratgy'"),
        (&["--limit", "lots", path(&good)], "--limit: option 'limit' takes a size"),
        (&["--limit", "1,5GiB", path(&good)], "with a point"),
    ];
    for (arguments, cause) in cases {
        let ran = on_sim(arguments);
        assert!(matches!(ran.status, 1 | 2) && ran.out.is_empty(), "{arguments:?}");
        assert_has(&ran.err, cause);
    }
}
