//! Snapshots, read back as `docs/formats.md` describes them.

use serde_json::{Value, json};
use vralloc::units::MIB;

use crate::rig::{LEGACY, Rig, assert_has};

fn items<'a>(object: &'a Value, key: &str) -> impl Iterator<Item = &'a Value> + use<'a> {
    object[key].as_array().unwrap().iter()
}

/// Where the pages or blocks of `heap` start and end, with neighbours joined.
fn covered(heap: &Value, key: &str) -> Vec<(u64, u64)> {
    let mut spans: Vec<(u64, u64)> = Vec::new();
    for item in items(heap, key) {
        let start = u64::from_str_radix(&item["address"].as_str().unwrap()[2..], 16).unwrap();
        let end = start + item["size"].as_u64().unwrap();
        match spans.last_mut() {
            Some(last) if last.1 == start => last.1 = end,
            _ => spans.push((start, end)),
        }
    }
    spans
}

fn snapshot(rig: &Rig) -> Value {
    serde_json::from_str(&rig.allocator.snapshot()).unwrap()
}

fn blocks(snapshot: &Value) -> impl Iterator<Item = &Value> {
    items(&snapshot["devices"][0], "heaps").flat_map(|heap| items(heap, "blocks"))
}

#[test]
fn an_unused_allocator_has_no_devices_and_calls_no_driver() {
    let rig = Rig::gpu("");
    let process = std::process::id();
    let empty =
        json!({"format": "vralloc-snapshot", "version": 1, "process": process, "devices": []});
    assert_eq!(snapshot(&rig), empty);
    assert!(rig.sim.calls().is_empty());
}

#[test]
fn blocks_cover_exactly_the_pages_and_the_pages_are_all_that_is_held() {
    for strategy in ["pages", "segments", "bins", "direct"] {
        let rig = Rig::gpu(&format!("strategy:{strategy},limit:900MiB"));
        let streams = [LEGACY, rig.sim.create_stream(0), rig.sim.create_stream(0)];
        let (mut random, mut live) = (fastrand::Rng::with_seed(6), Vec::new());
        for _ in 0..300 {
            let (stream, bytes) =
                (streams[random.usize(..3)], random.u64(1..24 * MIB) >> random.u32(..12));
            live.push(rig.try_on(stream, bytes + 1).unwrap());
            if live.len() > 20 {
                rig.free(live.swap_remove(random.usize(..20)));
            }
        }
        let calls = rig.sim.calls();
        let snapshot = snapshot(&rig);
        assert_eq!(rig.sim.calls(), calls);
        let (device, mut held) = (&snapshot["devices"][0], 0);
        for heap in items(device, "heaps") {
            assert_eq!(heap["strategy"], strategy);
            assert_eq!(covered(heap, "pages"), covered(heap, "blocks"));
            held += covered(heap, "pages").iter().map(|(start, end)| end - start).sum::<u64>();
        }
        assert_eq!(device["reserved_bytes"], held);
        assert_eq!(device["limit_bytes"], 900 * MIB);
        assert_eq!(blocks(&snapshot).filter(|block| block["state"] == "live").count(), live.len());
    }
}

#[test]
fn blocks_show_their_state_and_holders_sum_them_by_tag() {
    let rig = Rig::gpu("");
    let first = rig.tagged("weights", 1000);
    rig.tagged("weights", 4 * MIB);
    rig.allocate(8 * MIB);
    let (shared, side) = (rig.allocate(2 * MIB), rig.sim.create_stream(0));
    rig.sim.launch(side, 1, shared);
    rig.allocator.mark_used(shared.start, side).unwrap();
    rig.free(shared);

    let snapshot = snapshot(&rig);
    let live = json!({
        "address": first.start.to_string(), "size": 1024, "state": "live",
        "requested_size": 1000, "stream": "0x0", "tag": "weights",
    });
    let pending = json!({"address": shared.start.to_string(), "size": 2 * MIB, "state": "pending"});
    assert!([live, pending].iter().all(|wanted| blocks(&snapshot).any(|block| block == wanted)));
    let holders = json!([
        {"blocks": 1, "bytes": 8 * MIB, "largest_bytes": 8 * MIB},
        {"blocks": 2, "bytes": 4 * MIB + 1024, "largest_bytes": 4 * MIB, "tag": "weights"},
    ]);
    assert_eq!(snapshot["devices"][0]["holders"], holders);
}

#[test]
fn each_block_has_a_line() {
    let rig = Rig::gpu("");
    let live = [(); 30].map(|()| rig.tagged("\n{\"address\":".repeat(60), 512));
    let text = rig.allocator.snapshot();
    let lines: Vec<&str> = text.lines().filter(|line| line.contains(r#""state":"live""#)).collect();
    assert_eq!(lines.len(), live.len());
    for block in live {
        let start = format!(r#"{{"address":"{}","size":512,"#, block.start);
        assert!(lines.iter().any(|line| line.starts_with(&start)), "{text}");
    }
}

#[test]
fn any_tag_stays_text() {
    let rig = Rig::host("");
    rig.tagged(*b"\"},\\ \n\x01 </script> \xc3\xa9 \xff", 1);
    let snapshot = snapshot(&rig);
    assert_eq!(snapshot["devices"][0]["device"], "host");
    assert_eq!(blocks(&snapshot).next().unwrap()["tag"], "\"},\\ \n\u{1} </script> é \u{fffd}");
}

#[test]
fn a_sleeping_graph_pool_has_blocks_but_no_pages() {
    let rig = Rig::gpu("");
    let pool = rig.device().create_pool("", true).unwrap();
    rig.try_in(pool, 4 * MIB).unwrap();
    rig.device().sleep(pool, false).unwrap();
    let heap = &snapshot(&rig)["devices"][0]["heaps"][0];
    assert_eq!(
        [&heap["pool"], &heap["graphs"], &heap["pages"]],
        [&json!(pool.0), &json!(true), &json!([])]
    );
    assert_eq!(heap["blocks"][0]["state"], "live");
}

#[test]
fn the_latest_failure_leaves_its_snapshot_and_message() {
    let (rig, folder) = (Rig::gpu("limit:16MiB"), tempfile::tempdir().unwrap());
    let path = folder.path().join("oom.json");
    rig.allocator.configure(&format!("oom_snapshot:{}", path.display())).unwrap();
    let many: Vec<_> = (0..50).map(|_| rig.allocate(1)).collect();
    assert!(!path.exists());
    rig.try_on(LEGACY, 17 * MIB).unwrap_err();
    many.into_iter().for_each(|block| rig.free(block));
    let message = rig.try_on(LEGACY, 18 * MIB).unwrap_err().to_string();
    let saved: Value = serde_json::from_slice(&std::fs::read(&path).unwrap()).unwrap();
    assert_eq!(
        message,
        format!("{}\nSnapshot: {}", saved["message"].as_str().unwrap(), path.display())
    );
    assert_eq!(std::fs::read_dir(folder.path()).unwrap().count(), 1);
}

#[test]
fn a_snapshot_that_cannot_be_written_only_adds_to_the_message() {
    let (rig, folder) = (Rig::gpu("limit:2MiB"), tempfile::tempdir().unwrap());
    rig.allocator
        .configure(&format!("oom_snapshot:{}/no/oom.json", folder.path().display()))
        .unwrap();
    let error = rig.try_on(LEGACY, 4 * MIB).unwrap_err();
    assert!(error.is_out_of_memory());
    assert_has(&error.to_string(), "no/oom.json: No such file");
}
