//! What `vralloc replay` says about a job's failure and its leaks.

use serde_json::json;
use vralloc::units::MIB;

use crate::made_up::*;
use crate::support::*;

fn replay(contents: impl AsRef<[u8]>, flags: &[&str]) -> Ran {
    vralloc(
        &[&["replay", "--device=sim", "--no-smallest-limit", path(&saved(contents))], flags]
            .concat(),
    )
}

#[test]
fn a_leak_is_named_with_its_rate() {
    let leaky = job(40, |step| kept(step, 50 * MIB, "outputs"));
    let cleanup: String = (100..140).map(|id| format!("free,{id}\n")).collect();
    let rarely = |step| if step % 4 == 1 { kept(step, 40 * MIB, "samples") } else { String::new() };
    let cases = [
        (leaky.clone(), "  50.00 MiB a step  outputs\n"),
        (leaky.clone() + &cleanup, "  50.00 MiB a step  outputs\n"),
        (leaky.replace("step\n", ""), "every 100 calls  outputs\n"),
        (job(65, rarely), "  10.00 MiB a step  samples\n"),
        (job(40, |step| kept(step, MIB, "")), "  1.00 MiB a step  untagged, 1.00 MiB each\n"),
        (
            job(40, |step| kept(step, MIB, &format!("step {step}"))),
            "  1.00 MiB a step  many holders together\n",
        ),
        (job(40, |step| kept(step, MIB, "a\x1b[2J\tb")), "a\u{fffd}[2J\u{fffd}b\n"),
    ];
    for (table, last_line) in cases {
        let out = replay(table, &[]).out;
        assert!(
            out.ends_with(last_line) && !out.contains("batch") && !out.contains("weights"),
            "{out}"
        );
    }
}

#[test]
fn a_job_that_really_crashed_is_told_the_line_that_leaks() {
    let out = replay(std::fs::read(data("leak.pickle.xz")).unwrap(), &[]).out;
    assert_has(&out, "ran out of memory on gpu:0 when it asked for 128.00 MiB");
    assert_has(&out, "backward or C++ after crash.py:22 train");
    assert_has(&out, "Find what keeps the memory of crash.py:25 train");
    assert!(out.ends_with("a step.\n  32.00 MiB a step  crash.py:25 train\n"), "{out}");
}

#[test]
fn what_stops_growing_is_no_leak() {
    let cache = |step| if step < 25 { kept(step, MIB, "cache") } else { String::new() };
    let queue = |step| {
        kept(step, MIB, "queue")
            + &if step > 2 { format!("free,{}\n", 97 + step) } else { String::new() }
    };
    for table in [job(40, |_| String::new()), job(40, cache), job(40, queue)] {
        assert_has(&replay(table, &[]).out, "No holder keeps growing from step to step");
    }
    assert_has(&replay(job(3, cache), &[]).out, "too short to show a leak");
    for name in ["torch-whole", "torch-midrun", "torch-ring", "torch-bare"] {
        let out = replay(std::fs::read(data(&format!("{name}.pickle.xz"))).unwrap(), &[]).out;
        assert!(!out.contains("grows by"), "{name}: {out}");
    }
}

#[test]
fn the_next_step_suits_the_failure() {
    // What PyTorch held, what was live, the request and the GPU's free memory, in MiB.
    let cases = [
        ([1000, 600, 300, 10], "PyTorch held 400.00 MiB that it could not use"),
        ([1000, 990, 300, 10], "Make the largest holders smaller"),
        ([1000, 990, 5000, 10], "larger than all that was live"),
        ([1000, 990, 300, 9000], "a cap on the process"),
    ];
    for ([held, live, asked, free], advice) in cases {
        let mut refused = entry("oom", 0, asked, &["/job/loss.py"]);
        refused["device_free"] = json!(free * MIB);
        let segments = json!([{"address": 1, "total_size": held * MIB}]);
        let entries = [entry("alloc", 1, live, &[]), refused];
        let ran = replay(pickled(&json!({"segments": segments, "device_traces": [entries]})), &[]);
        assert_eq!(ran.status, 0);
        for part in ["The job ran out of memory on gpu:0", "loss.py:40 run", advice] {
            assert_has(&ran.out, part);
        }
        assert_eq!(ran.out.contains("a cap"), free > asked);
    }
}

#[test]
fn a_replay_that_runs_out_names_the_asker() {
    let ran = replay(
        "op,id,bytes,tag\nalloc,1,52428800,kept\nalloc,2,94371840,logits\n",
        &["--limit=100MiB"],
    );
    assert_eq!(ran.status, 3);
    for part in [
        "limit of 100.00 MiB when call 2 asked for 90.00 MiB",
        "logits",
        "50.00 MiB was live",
        "140.00 MiB live at its peak",
    ] {
        assert_has(&ran.out, part);
    }
}

#[test]
fn a_limit_that_is_a_share_of_the_simulator_is_pointed_out() {
    let table = "op,id,bytes\nalloc,1,1000\n";
    for flag in ["--limit=0.9", "--limit=90%", "--options=limit:0.9"] {
        assert_has(
            &replay(table, &[flag]).err,
            "comes to 460.80 GiB. For a share of the trace's peak write --limit 0.9x",
        );
    }
    assert_eq!(replay(table, &["--limit=1GiB"]).err, "");
}

#[test]
fn a_file_past_a_limit_is_refused_before_any_of_it_is_replayed() {
    // A replay would run out of memory at the first call, and leave a snapshot.
    let rows: String = (0..70_000).map(|id| format!("alloc,{id},4096,{}\n", 16 + id)).collect();
    let folder = tempfile::tempdir().unwrap();
    let options = format!("limit:1KiB,oom_snapshot:{}/oom.json", folder.path().display());
    let first = "op,id,bytes,stream\n".to_owned() + &"alloc,1,4096,16\nfree,1\n".repeat(5000);
    let ran = replay(first + &rows, &["--options", &options]);
    assert_has(&ran.err, "more than 65536 streams");
    assert_eq!((ran.status, std::fs::read_dir(&folder).unwrap().count()), (1, 0));
}
