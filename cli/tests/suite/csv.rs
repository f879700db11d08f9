use std::fs;

use vralloc_cli::input::{Action, Order};

use crate::support::*;

const CLEAN: &str = "op,id,bytes\nalloc,7,4096\nalloc,8,100\nfree,7,\nstep,,\nalloc,7,5\n";
const RMM_HEADER: &str = "Thread,Time,Action,Pointer,Size,Stream\n";

#[test]
fn a_table_gives_its_calls() {
    let allocate = |block, bytes, stream, tag: Option<&str>| {
        let tag = tag.map(Into::into);
        Action::Allocate { block, bytes, stream: Some(stream), tag }
    };
    let table =
        "op,id,bytes,stream,tag\nalloc,7,4096,,\"a, b\"\nuse,7,,0x50\nfree,7,,80\nalloc,9,1,80\n";
    let open = Action::OpenStream { is_paced: false };
    let expected = [
        open.clone(),
        allocate(0, 4096, 0, Some("a, b")),
        open,
        Action::Use { block: 0, stream: Some(1) },
        Action::Free { block: 0, bytes: 4096, order: Order::On(Some(1)) },
        allocate(0, 1, 1, None),
    ];
    assert_eq!(read(table).actions(), expected);
}

#[test]
fn tables_as_people_save_them_read_alike() {
    let variants = [
        CLEAN.replace('\n', "\r\n"),
        CLEAN.replace('\n', "\r"),
        CLEAN.replace('\n', "\n\n,,\n"),
        CLEAN.replace(',', ";"),
        CLEAN.replace(',', "\t"),
        CLEAN.replace(',', " , "),
        CLEAN.replace("4096", "\"4096\""),
        CLEAN.replace("4096", "4096.0"),
        CLEAN.replace("4096", "4.096E+03"),
        CLEAN.replace("step,,", "# a comment\nstep\nop,id,bytes"),
        CLEAN.to_uppercase(),
        CLEAN.trim_end().to_owned(),
        format!("\u{feff}{CLEAN}"),
        format!("My trace, first run\n\n{CLEAN}"),
        "bytes,note,op,id\n4096,x,alloc,7\n100,,alloc,8\n,,free,7\n,,step,\n5,,alloc,7".to_owned(),
    ];
    for variant in variants {
        assert_eq!(read(&variant), read(CLEAN), "{variant:?}");
    }
}

#[test]
fn a_bad_row_is_named_by_its_line() {
    let rows = [
        ("alloc,9,big", "`bytes` is \"big\""),
        ("alloc,9,-4", "`bytes` is \"-4\""),
        ("alloc,9,1.234E+1", "`bytes` is \"1.234E+1\""),
        ("alloc,9,4.096", "`bytes` is \"4.096\""),
        ("alloc,9,4,096", "the row has 4 fields"),
        ("alloc,9", "`bytes` is missing"),
        ("alloc,9,18446744073709551615", "18446744073709551615 live bytes is more than any"),
        ("#N/A,9,4", "`op` is \"#N/A\""),
        ("malloc,9,4", "`op` is \"malloc\""),
        ("alloc,8,4", "block 8 is allocated again"),
        ("free,9,", "block 9 is not allocated"),
        ("# a \"title,\"and more", "a quote is not closed"),
    ];
    for (row, cause) in rows {
        for end in ["\n", "\r\n", "\r"] {
            for rest in ["", "\n", "\nstep,,\n\n"] {
                let table = format!("title\n{CLEAN}\n\n{row}{rest}").replace('\n', end);
                assert_refused(table, &format!("line 10: {cause}"));
            }
        }
    }
}

#[test]
fn other_files_are_refused_by_name() {
    assert_refused("", "the file is empty");
    assert_refused("alloc,1,2\n", "line 1: expected a header row");
    assert_refused("\nop,id,size\n", "line 2: the header has no column `bytes`");
    assert_refused(b"\x1f\x8b\x08", "gzip");
    assert_refused(b"\xff\xfeo\0p\0", "UTF-16");
    assert_refused("{\"a\": 1}", "no vralloc snapshot");
    assert_refused("{\"format\": \"vralloc-snapshot\", \"version\": 2}", "format version 2");
    let packed = fs::read(repository("bench/traces/gnn_train.csv.xz")).unwrap();
    assert_refused(&packed[..packed.len() / 2], "the xz data is damaged or cut short");
}

#[test]
fn other_tools_files_are_named_with_what_to_record() {
    let files: [(&[u8], &str, &str); 7] = [
        (
            b"[[1798779822286828, 1798779822287015], [[0, 256]]]",
            "memory timeline",
            "export_chrome_trace",
        ),
        (
            b"<html>\n<head><title>GPU Memory Timeline HTML</title>",
            "memory timeline",
            "_dump_snapshot",
        ),
        (&fs::read(data("jax.prof")).unwrap(), "JAX memory profile", "vralloc run --jax"),
        (
            b"[ 4242][14:03:59:000125][info  ] ----- RMM LOG BEGIN",
            "RMM's debug log",
            "enable_logging",
        ),
        (
            b"[ 4242][14:03:59:000125][error ] [A][Stream 0x1][Upstream 8B]",
            "RMM's debug log",
            "enable_logging",
        ),
        (b"timestamp, memory.used [MiB]\n", "nvidia-smi", "record:run.vrec"),
        (b"{\"traceEvents\": []}", "no GPU memory events", "profile_memory=True"),
    ];
    for (file, name, advice) in files {
        assert_refused(file, name);
        assert_refused(file, advice);
    }
}

#[test]
fn a_rounded_size_is_read_with_a_note() {
    let table = read("op,id,bytes\nalloc,1,1.23E+11\n");
    assert_eq!(table.live_bytes().0, 123_000_000_000);
    assert_has(&table.notes, "may have been rounded");
}

#[test]
fn a_quoted_tag_may_have_lines_but_a_stray_quote_takes_no_rows() {
    let table = "op,id,bytes,tag\nalloc,1,8,\"first\nsecond\"\nfree,1\n";
    for end in ["\n", "\r\n", "\r"] {
        let actions = read(table.replace('\n', end)).actions();
        assert!(
            matches!(&actions[1..], [Action::Allocate { tag: Some(tag), .. }, _] if &**tag == "first\nsecond")
        );
    }
    assert_refused(
        "op,id,bytes,tag\nalloc,1,8,\"a\nalloc,2,8,b\"\n",
        "line 2: a quote is not closed",
    );
}

#[test]
fn a_log_cut_at_any_byte_is_read_up_to_the_cut() {
    let table =
        (0..1000).fold("op,id,bytes\n".to_owned(), |rows, id| rows + &format!("alloc,{id},8\n"));
    for log in [fs::read_to_string(data("rmm.csv")).unwrap(), table] {
        let mut noted = 0;
        for cut in 5000..5200 {
            let (whole, found) =
                (read(&log[..=log[..cut].rfind('\n').unwrap()]), read(&log[..cut]));
            assert!(found.events.starts_with(&whole.events));
            assert!(!found.notes.contains("is cut short") || found.events == whole.events);
            noted += usize::from(found.notes.contains("is cut short"));
        }
        assert!(noted > 100);
    }
}

#[test]
fn rmm_times_may_be_counts_or_have_dates() {
    for times in [
        ["1700000000.25", "1700000001"],
        ["1700000000250", "1700000001000"],
        ["1700000000250000000", "1700000001000000000"],
        ["2024-05-01 10:00:00.25", "2024-05-01T10:00:01"],
    ] {
        let rows = format!("1,{},allocate,0x10,1,0\n1,{},free,0x10,1,0\n", times[0], times[1]);
        assert_eq!(read(format!("{RMM_HEADER}{rows}")).events[2].time, 750_000_000, "{times:?}");
    }
}

#[test]
fn too_many_live_blocks_are_refused() {
    let rows = (0..=1 << 24)
        .fold("op,id,bytes\n".to_owned(), |rows, id| rows + "alloc," + &id.to_string() + ",1\n");
    assert_refused(rows, "line 16777218: more than 16777216 blocks are live at once");
}

#[test]
fn input_past_a_limit_is_refused() {
    assert_refused(CLEAN.to_owned() + &"9".repeat(2 << 20), "line 7: the row is longer than 1 MiB");
    let rows: String = (0..70_000).map(|id| format!("alloc,{id},1,{id}\n")).collect();
    assert_refused(format!("op,id,bytes,stream\n{rows}"), "more than 65536 streams");
    for start in [&b"{"[..], b"\x80\x04"] {
        let file = saved(start);
        file.as_file().set_len(5 << 30).unwrap();
        assert_has(&vralloc(&["replay", path(&file)]).err, "at most 1 GiB");
    }
}

#[test]
fn a_real_rmm_log_has_the_peak_that_rmm_counted() {
    let log = read(fs::read(data("rmm.csv")).unwrap());
    assert_eq!(log.live_bytes(), (counted("rmm", "peak_live_bytes"), 0));
    // The legacy stream, one that was created, and the default streams of two threads.
    assert_eq!(log.count(|action| matches!(action, Action::OpenStream { .. })), 4);
    assert_eq!(log.count(|action| matches!(action, Action::Free { order: Order::On(_), .. })), 1);
    assert_has(&log.notes, "ran out of memory when recorded are left out: 1, of up to 1024.00 GiB");
}

#[test]
fn an_rmm_log_begun_anywhere_starts_with_the_blocks_that_were_live() {
    let log = fs::read_to_string(data("rmm.csv")).unwrap();
    let rows: Vec<&str> = log.split_inclusive('\n').skip(1).collect();
    for start in (10..rows.len() - 10).step_by(17) {
        let (before, after) = rows.split_at(start);
        let live_then = read(RMM_HEADER.to_owned() + &before.concat()).live_bytes().1;
        let tail = read(RMM_HEADER.to_owned() + &after.concat());
        assert_has(&tail.notes, "begins mid-run");
        assert_has(&tail.notes, &format!("{} in all", vralloc::units::Size(live_then)));
        assert_eq!(tail.live_bytes().1, 0);
    }
}

#[test]
fn rmm_times_pass_midnight_and_never_go_back() {
    let rows = "1,23:59:59.900000,allocate,0x10,1,0\n\
                2,23:59:59.800000,allocate,0x20,1,0\n\
                1,00:00:00:100000,free,0x10,1,0\n";
    let events = read(format!("{RMM_HEADER}{rows}")).events;
    let times: Vec<u64> = events.iter().map(|event| event.time).collect();
    assert_eq!(times, [0, 0, 0, 200_000_000]);
}
