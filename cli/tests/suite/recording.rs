use std::fs;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use vralloc::allocator::{Allocator, Target};
use vralloc::device::FreeOrder;
use vralloc::driver::sim::Sim;
use vralloc::options::Options;
use vralloc::stats::Gauge;
use vralloc::trace::{CHUNK_WORDS, Call, ChunkWriter, Header};
use vralloc::units::{Address, DeviceId, Kind, MIB, StreamHandle};
use vralloc_cli::input::{Action, Order};

use crate::support::*;

#[test]
fn the_sample_of_version_1_gives_every_sort_of_call() {
    let sample = read(fs::read(repository("tests/data/recording-v1.vrec")).unwrap());
    let allocate = |block, bytes, stream, tag: Option<&str>| {
        let tag = tag.map(Into::into);
        Action::Allocate { block, bytes, stream, tag }
    };
    let open = Action::OpenStream { is_paced: false };
    let expected = [
        open.clone(),
        allocate(0, 64 * MIB, Some(0), Some("weights")),
        open,
        allocate(1, 1000, Some(1), Some("a tag that is longer than one slot: größe")),
        allocate(2, 32 * MIB, None, None),
        Action::Use { block: 0, stream: Some(1) },
        Action::Free { block: 1, bytes: 1000, order: Order::On(Some(0)) },
        Action::Free { block: 0, bytes: 64 * MIB, order: Order::Own },
        Action::Free { block: 2, bytes: 32 * MIB, order: Order::Idle },
        Action::Trim { keep_bytes: MIB },
    ];
    assert_eq!(sample.actions(), expected);
}

#[test]
fn one_device_is_read_at_a_time() {
    let words = [const { AtomicU64::new(0) }; CHUNK_WORDS];
    let mut writer = ChunkWriter::open(&words, 0, 1);
    for (kind, index, bytes) in [(Kind::Cuda, 0, 100), (Kind::Cuda, 1, 200), (Kind::Pinned, 0, 300)]
    {
        let (device, address) = (DeviceId { kind, index }, Address(512));
        let allocation = Call::Allocate { device, address, bytes, stream: StreamHandle::LEGACY };
        assert!(writer.write(1, allocation, None) && writer.write(1, Call::Free { address }, None));
    }
    let header = Header { stopped_early: true, ..Header::default() };
    let chunk = words.into_iter().flat_map(|word| word.into_inner().to_ne_bytes());
    let file: Vec<u8> = header.encode().into_iter().chain(chunk).collect();

    for (wanted, peak) in
        [(None, 200), (Some("0"), 100), (Some("CUDA:0"), 100), (Some("pinned"), 300)]
    {
        let contents = read_device(&file, wanted).unwrap();
        assert_eq!(contents.live_bytes(), (peak, 0));
        assert_eq!(contents.notes.contains("This is gpu:1"), wanted.is_none());
        assert_has(&contents.notes, "stopped before the program did");
        assert!(!contents.notes.contains("no matching"));
    }
    let error = read_device(&file, Some("gpu:2")).unwrap_err();
    assert_has(&error.to_string(), "only gpu:0, gpu:1, pinned");
}

#[test]
fn what_the_library_records_replays_to_the_memory_that_it_held() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("job.vrec").to_str().unwrap().to_owned();
    let sim = Arc::new(Sim::new(1, 512 << 30));
    let allocator = Allocator::with_gpu(sim.clone(), Options::default());
    allocator.configure(&format!("record:{file}")).unwrap();
    let device = allocator.device(Target::gpu(0)).unwrap();
    let streams = [sim.create_stream(0), sim.create_stream(0)];
    let (mut random, mut slots) = (fastrand::Rng::with_seed(1), [Address(0); 32]);
    for _ in 0..2000 {
        let (slot, stream) = (&mut slots[random.usize(..32)], streams[random.usize(..2)]);
        allocator.free(*slot, FreeOrder::On(stream)).unwrap();
        *slot = allocator.allocate(device, random.u64(1..40 * MIB), stream).unwrap().start;
    }
    allocator.configure("record:none").unwrap();

    // Options that would write files are not the replay's to follow.
    let variables = [("VRALLOC_CONF", &*format!("record:{file}"))];
    let ran =
        vralloc_with(&variables, &["replay", "--device", "sim", "--lag", "0", "--json", &file]);
    let result: serde_json::Value = serde_json::from_str(&ran.out).expect(&ran.err);
    assert_eq!(result["peak_live_bytes"], device.stats()[Gauge::RequestedBytes].peak);
    assert_eq!(result["peak_held_bytes"], sim.peak_held_bytes(0));
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 1);
}
