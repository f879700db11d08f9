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
    assert!(out.ends_with("to fill.\n  32.00 MiB a step  crash.py:25 train\n"), "{out}");
}

#[test]
fn a_job_that_really_crashed_in_its_first_step_is_told_that_its_batch_is_too_large() {
    let out = replay(std::fs::read(data("first-step.pickle.xz")).unwrap(), &[]).out;
    for part in [
        "one step does not fit",
        "smaller batch",
        "VRALLOC_CONF=overflow:",
        "too short to show a leak",
    ] {
        assert_has(&out, part);
    }
    assert!(!out.contains("grows"), "{out}");
}

#[test]
fn what_stops_growing_is_no_leak() {
    let cache = |step| if step < 25 { kept(step, MIB, "cache") } else { String::new() };
    let queue = |step| {
        kept(step, MIB, "queue")
            + &if step > 2 { format!("free,{}\n", 97 + step) } else { String::new() }
    };
    for table in [job(40, |_| String::new()), job(40, queue)] {
        assert_has(&replay(table, &[]).out, "No holder keeps growing from step to step");
    }
    assert_has(&replay(job(29, cache), &[]).out, "cache filled up to 24.00 MiB and levelled off");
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

const MODEL: &[&str] = &["/venv/site-packages/torch/nn/modules/module.py", "/job/train.py"];

/// `steps` calls of a model of 1000 MiB, with 500 MiB of activations and what `kept_mib` says. Then a
/// call that has 500 MiB, and is refused `asked` more with that much `unused` and `free`.
fn crash(
    steps: u64,
    kept_mib: impl Fn(u64) -> u64,
    [activations, asked, unused, free]: [u64; 4],
) -> String {
    let in_model = |action, key, mib| {
        let mut entry = entry(action, key, mib, MODEL);
        entry["frames"][0]["name"] = json!("_call_impl");
        entry
    };
    let mut entries = vec![entry("alloc", 1, 1000, &["/job/model.py"])];
    for step in 0..steps {
        entries.extend((10..60).map(|key| in_model("alloc", key, 10)));
        entries
            .extend([entry("alloc", 2, 1, &["/job/loss.py"]), entry("free_requested", 2, 1, &[])]);
        let kept = Some(kept_mib(step)).filter(|&mib| mib > 0);
        entries.extend(kept.map(|mib| entry("alloc", 1000 + step, mib, &["/job/keep.py"])));
        entries.extend((10..60).map(|key| entry("free_requested", key, 10, &[])));
    }
    entries.extend((0..activations / 10).map(|key| in_model("alloc", 10 + key, 10)));
    entries.push(in_model("oom", 0, asked));
    entries.last_mut().unwrap()["device_free"] = json!(free * MIB);
    let held = 1000 + activations + (0..steps).map(kept_mib).sum::<u64>() + unused;
    let segments = json!([{"address": 1, "total_size": held * MIB}]);
    replay(pickled(&json!({"segments": segments, "device_traces": [entries]})), &[]).out
}

#[test]
fn each_cause_is_told_from_the_others() {
    let cache = |step| if step < 20 { 50 } else { 0 };
    let cases = [
        (crash(0, |_| 0, [900, 10, 40, 4]), "one step does not fit", "overflow:1GiB"),
        (
            crash(30, |_| 0, [900, 10, 0, 4]),
            "A passing spike: the job needed 1.87 GiB here, and 1.47",
            "overflow:1GiB",
        ),
        (
            crash(30, |_| 50, [490, 10, 0, 4]),
            "A leak.",
            "keep.py:40 run, which grows by 50.00 MiB a step",
        ),
        (
            crash(30, cache, [510, 10, 0, 4]),
            "A cache that has levelled off takes 950.00 MiB",
            "Make that cache",
        ),
        (
            crash(30, |_| 0, [400, 100, 300, 4]),
            "Fragmentation: PyTorch held 300.00 MiB",
            "VRALLOC_TORCH=1",
        ),
        (crash(30, |_| 0, [600, 10, 0, 9000]), "a cap on the process", "Raise the cap to 1.76 GiB"),
        (crash(30, |_| 0, [100, 10, 0, 4]), "Another process", "nvidia-smi"),
    ];
    for (number, (out, cause, advice)) in cases.iter().enumerate() {
        let line = |label| out.lines().find(|line| line.trim_start().starts_with(label)).unwrap();
        assert_has(line("Cause"), cause);
        assert_has(line("Next step"), advice);
        assert_eq!(out.contains("grows by"), number == 2, "{out}");
    }
}

#[test]
fn a_log_with_no_steps_is_not_guessed_at() {
    let rows: String = (1..50).map(|key| format!("allocate,{key},{MIB}\n")).collect();
    let out = replay(format!("Action,Pointer,Size\n{rows}allocate failure,0,{MIB}\n"), &[]).out;
    assert_has(&out, "Cannot tell from this file: it shows no steps");
    assert!(!out.contains("leak"), "{out}");
}

#[test]
fn the_remedies_for_a_failed_replay_work() {
    let pickle = std::fs::read(data("torch-whole.pickle.xz")).unwrap();
    let out = replay(&pickle, &["--limit=0.8x"]).out;
    let after = |flag: &str| out.split_once(flag).unwrap().1.split(['.', ',']).next().unwrap();
    assert_eq!(replay(&pickle, &["--limit", after("with --limit ")]).status, 0);
    let overflowed =
        replay(&pickle, &["--json", "--limit=0.8x", "--options", after("with --options ")]);
    let figures: serde_json::Value = serde_json::from_str(&overflowed.out).unwrap();
    let said: f64 =
        out.split_once("about ").unwrap().1.split_once(" GiB").unwrap().0.parse().unwrap();
    let ratio = said * (1024 * MIB) as f64 / figures["peak_overflow_bytes"].as_f64().unwrap();
    assert!(overflowed.status == 0 && (ratio - 1.0).abs() < 0.1, "{ratio}");
}

#[test]
fn a_snapshot_with_no_history_shows_what_was_held_and_what_to_record() {
    let out = replay(std::fs::read(data("no-history.pickle.xz")).unwrap(), &[]).out;
    for part in [
        "Cannot tell from this file whether memory ran out",
        "PyTorch held 139.12 GiB, of which 139.08 GiB was live",
        "_record_memory_history()",
    ] {
        assert_has(&out, part);
    }
}

#[test]
fn leaks_beyond_the_tenth_are_counted() {
    let leaks = |step: u64| {
        (0..13).map(|line| kept(100 * step + line, MIB, &format!("line {line}"))).collect()
    };
    assert!(replay(job(20, leaks), &[]).out.ends_with("  3.00 MiB a step  3 more holders\n"));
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
