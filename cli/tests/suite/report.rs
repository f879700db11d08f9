//! The page's data. `tests/browser` tests the page itself.

use std::fs;

use serde_json::Value;

use crate::support::*;

fn report(arguments: &[&str]) -> Value {
    let page = saved("");
    let ran = vralloc(&[&["report", "-o", path(&page)], arguments].concat());
    assert_eq!(ran.status, 0, "{}", ran.err);
    let html = fs::read_to_string(page.path()).unwrap();
    let data = html.split_once("type=\"application/json\">").unwrap().1;
    serde_json::from_str(data.split_once("</script>").unwrap().0).unwrap()
}

fn total(list: &Value, key: &str) -> u64 {
    list.as_array().unwrap().iter().map(|item| item[key].as_u64().unwrap()).sum()
}

#[test]
fn the_parts_of_a_report_agree() {
    let file = data("torch-midrun.pickle.xz");
    let (contents, page) = (read(fs::read(&file).unwrap()), report(&[&file]));
    let (history, map) = (&page["history"], &page["map"]);
    let (peak, at_end) = contents.live_bytes();
    assert_eq!((&history["peakLive"], &map["live"]["bytes"]), (&peak.into(), &peak.into()));
    assert_eq!(history["neverFreed"]["bytes"], at_end);
    assert_eq!(total(&history["sizes"], "bytes"), total(&history["lifetimes"], "bytes") + at_end);
    assert_eq!(total(&map["pieces"], "end") - total(&map["pieces"], "start"), map["mapped"]);
    assert_eq!(map["mapped"], map["held"]);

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
    assert_has(page["message"].as_str().unwrap(), "out of memory");
    assert_eq!(page["history"]["strategies"][0]["failedCall"], 2);
    assert_eq!(page["map"]["holders"][0]["name"], "kept");
    assert_eq!(page["map"]["live"]["blocks"], 1);
}

#[test]
fn many_blocks_give_a_bounded_page_with_exact_totals() {
    let rows: String = (0..150_000).map(|id| format!("alloc,{id},512\n")).collect();
    let page = report(&[path(&saved(format!("op,id,bytes\n{rows}")))]);
    let pieces = &page["map"]["pieces"];
    assert!(pieces.as_array().unwrap().len() <= 1 << 16 && total(pieces, "count") >= 150_000);
    assert_eq!(page["map"]["holders"][0]["blocks"], 150_000);
    let live = page["history"]["mostLiveKib"].as_array().unwrap();
    assert!(live.len() <= 1 << 14 && live[live.len() - 1] == 75_000);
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
    assert_eq!(
        [&page["history"]["strategies"][0]["peakOverflow"], &page["map"]["overflow"]],
        [28 << 20; 2]
    );
    assert_eq!(page["map"]["onHost"], serde_json::json!([[100 << 20, 128 << 20]]));
    assert_eq!(page["history"]["strategies"][1]["failedCall"], 2);

    let replay =
        |cap| vralloc(&[&["replay", "--device", "sim", "--compare"], &flags(cap)[..]].concat());
    let (ran, capped) = (replay("overflow:1GiB"), replay("overflow:16MiB"));
    assert_eq!((ran.status, capped.status), (0, 3));
    assert_has(&ran.out, "Peak overflow");
    assert_has(&capped.err, "its cap of 16.00 MiB");
}
