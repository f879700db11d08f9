//! The page's data. `tests/browser` tests the page itself.

use std::fs;

use serde_json::Value;
use serde_json::value::Index;
use vralloc::units::{GIB, MIB};

use crate::made_up::{job, kept};
use crate::support::*;

fn report(arguments: &[&str]) -> Value {
    let page = saved("");
    let ran = vralloc(&[&["report", "-o", path(&page)], arguments].concat());
    assert_eq!(ran.status, 0, "{}", ran.err);
    let html = fs::read_to_string(page.path()).unwrap();
    let data = html.split_once("type=\"application/json\">").unwrap().1;
    serde_json::from_str(data.split_once("</script>").unwrap().0).unwrap()
}

fn total(list: &Value, key: impl Index + Copy) -> u64 {
    list.as_array().unwrap().iter().map(|item| item[key].as_u64().unwrap()).sum()
}

fn map_after<'a>(page: &'a Value, call: &Value) -> &'a Value {
    let mut moments = page["moments"].as_array().unwrap().iter();
    &moments.find(|moment| moment["call"] == *call).unwrap()["map"]
}

fn largest_holder<'a>(page: &'a Value, map: &Value) -> &'a Value {
    &page["holders"][map["holders"][0][0].as_u64().unwrap() as usize]["name"]
}

#[test]
fn the_parts_of_a_report_agree() {
    let file = data("torch-midrun.pickle.xz");
    let (contents, page) = (read(fs::read(&file).unwrap()), report(&[&file]));
    let (history, map) = (&page["history"], map_after(&page, &page["history"]["peakCall"]));
    let (peak, at_end) = contents.live_bytes();
    assert_eq!((&history["peakLive"], &map["live"]["bytes"]), (&peak.into(), &peak.into()));
    assert_eq!(history["neverFreed"]["bytes"], at_end);
    assert_eq!(total(&history["sizes"], "bytes"), total(&history["lifetimes"], "bytes") + at_end);
    for map in page["moments"].as_array().unwrap().iter().map(|moment| &moment["map"]) {
        assert_eq!(total(&map["pieces"], 1) - total(&map["pieces"], 0), map["mapped"]);
        assert_eq!(total(&map["holders"], 2), map["live"]["bytes"]);
        assert_eq!(map["mapped"], map["held"]);
    }

    let replay = vralloc(&["replay", "--device", "sim", "--json", "--compare", &file]).out;
    let replay: Value = serde_json::from_str(&replay).unwrap();
    for index in 0..4 {
        let run = &history["strategies"][index];
        assert_eq!(run["peakHeld"], replay["strategies"][index]["peak_held_bytes"]);
    }
}

#[test]
fn a_replay_that_runs_out_is_mapped_at_that_moment() {
    let file = saved("op,id,bytes,tag\nalloc,1,50000000,kept\nalloc,2,90000000,refused\nfree,1\n");
    let page = report(&["--limit", "100MiB", path(&file)]);
    assert_has(page["failures"][0][0]["headline"].as_str().unwrap(), "out of memory");
    assert_eq!(page["history"]["strategies"][0]["failedCall"], 2);
    let map = map_after(&page, &page["failures"][0][0]["callsBefore"]);
    assert_eq!(largest_holder(&page, map), "kept");
    assert_eq!(map["live"]["blocks"], 1);
    assert_eq!(page["outlook"], report(&[path(&file)])["outlook"]);
}

#[test]
fn the_overflow_on_a_smaller_card_is_that_of_a_replay() {
    let file = data("torch-whole.pickle.xz");
    let outlook = &report(&[&file])["outlook"];
    assert_has(outlook[0]["text"].as_str().unwrap(), "less than PyTorch's 8.43 GiB");
    assert_has(outlook[1]["text"].as_str().unwrap(), "has 12 GB");
    let claim = outlook[2]["text"].as_str().unwrap().strip_prefix("With 8 GB, about ").unwrap();
    let claimed: f64 = claim.split_once(" MiB").unwrap().0.parse().unwrap();
    let options = format!("limit:{}B,overflow:8GiB", 8 * GIB * 93 / 100 - GIB);
    let replay = vralloc(&["replay", "--device=sim", "--json", "--options", &options, &file]).out;
    let replayed =
        serde_json::from_str::<Value>(&replay).unwrap()["peak_overflow_bytes"].as_f64().unwrap();
    assert!((claimed * MIB as f64 / replayed - 1.0).abs() < 0.1, "{claimed} MiB, {replayed} B");
}

#[test]
fn a_leak_after_an_early_peak_is_the_largest_holder_at_the_end() {
    let page = report(&[path(&saved(job(40, |step| kept(step, 50 * MIB, "outputs"))))]);
    let at = |key: &str| largest_holder(&page, map_after(&page, &page["history"][key]));
    assert_eq!([at("peakCall"), at("calls")], ["warm-up", "outputs"]);
}

#[test]
fn a_snapshot_of_two_devices_shows_the_one_that_failed() {
    let file = data("two-devices.json");
    let page = report(&[&file]);
    assert_eq!(page["device"], "gpu:1");
    assert_has(page["message"].as_str().unwrap(), "out of memory on gpu:1");
    let other = report(&["--recorded-device=gpu:0", "--limit=1GiB", &file]);
    assert!(other["message"].is_null());
    assert_has(&other["notes"].to_string(), "Memory ran out on gpu:1");
    assert_has(&other["notes"].to_string(), "Ignored: --limit");
}

#[test]
fn many_blocks_give_a_bounded_page_with_exact_totals() {
    let rows: String = (0..150_000).map(|id| format!("alloc,{id},512\n")).collect();
    let page = report(&[path(&saved(format!("op,id,bytes\n{rows}")))]);
    let map = map_after(&page, &150_000.into());
    let pieces = &map["pieces"];
    assert!(pieces.as_array().unwrap().len() <= 1 << 16 && total(pieces, 2) >= 150_000);
    assert_eq!(map["holders"][0][1], 150_000);
    let live = page["history"]["mostLiveKib"].as_array().unwrap();
    assert!(live.len() <= 1 << 14 && live[live.len() - 1] == 75_000);
}

#[test]
fn thousands_of_live_blocks_make_maps_coarser_and_leave_many_moments() {
    let rows: String = (0..3000).map(|id| format!("alloc,{id},4194304\n")).collect();
    let page = report(&[path(&saved(format!("op,id,bytes\n{rows}")))]);
    let moments = page["moments"].as_array().unwrap();
    let pieces =
        |back: usize| moments[moments.len() - back]["map"]["pieces"].as_array().unwrap().len();
    assert!(moments.len() > 100 && pieces(1) >= 3000 && pieces(2) < 1000);
}

#[test]
fn a_failure_leaves_existing_files_alone() {
    let (trace, bad, old) = (saved("op,id,bytes\nalloc,1,1\n"), saved("nonsense"), saved("old"));
    assert_has(&vralloc(&["report", path(&trace), "-o", path(&trace)]).err, "the file being read");
    assert_eq!(read(fs::read(trace.path()).unwrap()).live_bytes(), (1, 1));
    assert_eq!(vralloc(&["report", path(&bad), "-o", path(&old)]).status, 1);
    assert_eq!(fs::read(old.path()).unwrap(), b"old");
    let nowhere = vralloc(&["report", path(&trace), "-o", "/no/such/folder/page.html"]);
    assert_has(&nowhere.err, "cannot write /no/such/folder/page.html");
}

#[test]
fn overflow_is_in_the_replay_and_on_the_map_and_its_cap_is_named() {
    let file = saved("op,id,bytes\nalloc,1,67108864\nalloc,2,67108864\nfree,1\n");
    let flags = |cap| ["--limit", "100MiB", "--options", cap, path(&file)];
    let page = report(&flags("overflow:1GiB"));
    let map = map_after(&page, &2.into());
    assert_eq!(
        [&page["history"]["strategies"][0]["peakOverflow"], &map["overflow"]],
        [28 << 20; 2]
    );
    assert_eq!(map["onHost"], serde_json::json!([[100 << 20, 128 << 20]]));
    assert_eq!(page["history"]["strategies"][1]["failedCall"], 2);

    let replay =
        |cap| vralloc(&[&["replay", "--device", "sim", "--compare"], &flags(cap)[..]].concat());
    let (ran, capped) = (replay("overflow:1GiB"), replay("overflow:16MiB"));
    assert_eq!((ran.status, capped.status), (0, 3));
    assert_has(&ran.out, "Peak overflow");
    assert_has(&capped.err, "its cap of 16.00 MiB");
}
