//! Recordings within one process.

use std::collections::HashSet;
use std::fs::File;
use std::io::BufReader;
use std::path::{Path, PathBuf};

use tempfile::TempDir;
use vralloc::device::{FreeOrder, Trim};
use vralloc::trace::{Call, Reader, Record};
use vralloc::units::{MIB, StreamHandle};

use crate::rig::{LEGACY, Rig, assert_has};

pub fn read(path: &Path) -> Vec<Record> {
    let reader = Reader::new(BufReader::new(File::open(path).unwrap())).unwrap();
    reader.map(Result::unwrap).collect()
}

fn record(rig: &Rig) -> (TempDir, PathBuf) {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("run.vrec");
    rig.allocator.configure(&format!("record:{}", path.display())).unwrap();
    (folder, path)
}

#[test]
fn every_sort_of_call_is_recorded_with_its_tag() {
    let rig = Rig::gpu("limit:64MiB");
    let (_folder, path) = record(&rig);
    let (device, side, none) = (rig.device().id, rig.sim.create_stream(0), StreamHandle::NONE);
    let a = rig.tagged("weights", 1000).start;
    let [b, c] = [side, none].map(|stream| rig.try_on(stream, 3 * MIB).unwrap().start);
    rig.try_on(side, 0).unwrap();
    rig.try_on(side, 100 * MIB).unwrap_err();
    rig.allocator.mark_used(a, side).unwrap();
    for (address, order) in
        [(a, FreeOrder::Allocating), (b, FreeOrder::On(LEGACY)), (c, FreeOrder::Idle)]
    {
        rig.allocator.free(address, order).unwrap();
    }
    rig.allocator.trim(rig.device(), Trim::to(MIB)).unwrap();

    let expected = [
        Call::Allocate { device, address: a, bytes: 1000, stream: LEGACY },
        Call::Allocate { device, address: b, bytes: 3 * MIB, stream: side },
        Call::Allocate { device, address: c, bytes: 3 * MIB, stream: none },
        Call::Refused { device, bytes: 100 * MIB, stream: side },
        Call::Use { address: a, stream: side },
        Call::Free { address: a },
        Call::FreeOn { address: b, stream: LEGACY },
        Call::FreeIdle { address: c },
        Call::Trim { device, keep_bytes: MIB },
    ];
    let records = read(&path);
    assert_eq!(records.iter().map(|record| record.call).collect::<Vec<_>>(), expected);
    assert_eq!([records[0].tag.as_deref(), records[1].tag.as_deref()], [Some("weights"), None]);
}

#[test]
fn an_address_is_freed_before_another_thread_gets_it_however_long_the_file() {
    const THREADS: usize = 4;
    // More than one mapping of the file.
    const PAIRS: usize = 140_000;
    let rig = Rig::host("");
    let (_folder, path) = record(&rig);
    std::thread::scope(|scope| {
        for _ in 0..THREADS {
            scope.spawn(|| (0..PAIRS).for_each(|_| rig.free(rig.allocate(512))));
        }
    });
    let (records, mut live) = (read(&path), HashSet::new());
    assert_eq!(records.len(), 2 * THREADS * PAIRS);
    assert!(records.is_sorted_by_key(|record| record.time));
    assert_eq!(records.iter().map(|record| record.thread).collect::<HashSet<_>>().len(), THREADS);
    for record in records {
        match record.call {
            Call::Allocate { address, .. } => assert!(live.insert(address)),
            Call::Free { address } => assert!(live.remove(&address)),
            other => panic!("{other:?}"),
        }
    }
}

#[test]
fn a_recording_can_start_stop_and_move_in_mid_run() {
    let rig = Rig::host("");
    let early = rig.allocate(1);
    let (_first_folder, first) = record(&rig);
    rig.free(early);
    rig.allocator.configure("tracking_step:1GiB").unwrap();
    rig.allocate(2);
    let (_second_folder, second) = record(&rig);
    rig.allocate(3);
    rig.allocator.configure("record:none").unwrap();
    rig.allocate(4);
    assert_eq!((read(&first).len(), read(&second).len()), (2, 1));
    assert_eq!(std::fs::metadata(&second).unwrap().len(), 2 * 4096);
}

#[test]
fn a_path_that_cannot_be_written_is_refused_and_changes_nothing() {
    let rig = Rig::host("");
    let (folder, path) = record(&rig);
    let folder = folder.path().display();
    for (bad, cause) in [
        (format!("{folder}/no/run.vrec"), "No such file"),
        (format!("{folder}"), "Is a directory"),
        ("/dev/null".into(), "not a regular file"),
        (format!("{folder}/run.%d"), "%h, %p, %r"),
    ] {
        let error = rig.allocator.configure(&format!("leaks:true,record:{bad}")).unwrap_err();
        assert_has(&error.to_string(), cause);
    }
    rig.allocate(1);
    assert!(read(&path).len() == 1 && !rig.allocator.options().unwrap().leaks);
}

#[test]
fn restoring_a_pool_is_recorded_as_frees_and_allocations() {
    let rig = Rig::gpu("");
    let pool = rig.device().create_pool("", true).unwrap();
    let saved = rig.try_in(pool, 1000).unwrap();
    let other = rig.try_in(pool, 2000).unwrap();
    rig.free(saved);
    let (_folder, path) = record(&rig);
    rig.allocator.restore_pool(pool, &[(saved.start, 1000)]).unwrap();
    let made = Call::Allocate {
        device: rig.device().id,
        address: saved.start,
        bytes: 1000,
        stream: LEGACY,
    };
    let calls: Vec<Call> = read(&path).iter().map(|record| record.call).collect();
    assert_eq!(calls, [Call::Free { address: other.start }, made]);
}

#[test]
fn an_allocator_made_for_a_replay_writes_no_files() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().display();
    let rig = Rig::gpu(&format!("limit:2MiB,record:{path}/run.vrec,oom_snapshot:{path}/oom.json"));
    rig.allocate(1);
    rig.try_on(LEGACY, 4 * MIB).unwrap_err();
    assert_eq!(std::fs::read_dir(folder.path()).unwrap().count(), 0);
}

#[test]
fn parked_blocks_show_in_recordings_and_snapshots() {
    let rig = Rig::gpu("limit:8MiB");
    let (_folder, path) = record(&rig);
    let first = rig.allocate(8 * MIB).start;
    let id = rig.allocator.park(first, LEGACY, vralloc::parking::Order::Stacked).unwrap();
    rig.free(rig.allocate(8 * MIB));
    assert_has(&rig.allocator.snapshot().replace(' ', ""), "\"parked_host_bytes\":8388608");
    let back = rig.allocator.unpark(id, LEGACY).unwrap().1.start;
    let calls: Vec<Call> = read(&path).into_iter().map(|record| record.call).collect();
    assert_eq!(
        calls[1..3],
        [Call::Park { address: first }, Call::FreeOn { address: first, stream: LEGACY }]
    );
    assert!(matches!(calls[5], Call::Allocate { address, .. } if address == back));
    assert_eq!(calls[6..], [Call::Unpark { address: back }]);
}
