//! Threads that want the same memory, or that meet one that is slow.

use std::sync::{Mutex, mpsc};
use std::time::Duration;

use vralloc::device::Trim;
use vralloc::units::{GIB, KIB, MIB, StreamHandle};

use crate::rig::Rig;

/// Runs `slow` on a thread that stalls in its first driver call of that name until `other` is done,
/// or for `patience` at most. Returns whether `other` was done in time.
fn beside_a_stalled(
    rig: &Rig,
    stalled_call: &'static str,
    patience: Duration,
    slow: impl FnOnce() + Send,
    other: impl FnOnce(),
) -> bool {
    let ((has_stalled, stalled), (is_done, done)) = (mpsc::channel(), mpsc::channel());
    let (tell_outcome, outcome) = mpsc::channel();
    let first = Mutex::new(Some(done));
    rig.sim.observe_calls(move |call| {
        let done = first.lock().unwrap().take_if(|_| call == stalled_call);
        if let Some(done) = done {
            has_stalled.send(()).unwrap();
            tell_outcome.send(done.recv_timeout(patience).is_ok()).unwrap();
        }
    });
    std::thread::scope(|scope| {
        scope.spawn(slow);
        stalled.recv_timeout(FOREVER).unwrap();
        other();
        let _ = is_done.send(());
    });
    outcome.recv().unwrap()
}

const FOREVER: Duration = Duration::from_secs(30);

#[test]
fn threads_that_fit_under_a_limit_together_never_run_out() {
    let rig = Rig::roomy("limit:1100MiB");
    std::thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| {
                (0..500).for_each(|_| rig.free(rig.allocate(256 * MIB, StreamHandle::NONE)));
            });
        }
    });
    rig.assert_sound();
}

#[test]
fn an_allocation_waits_for_memory_that_a_trim_is_giving_back() {
    let rig = Rig::roomy("limit:256MiB");
    rig.free(rig.allocate(200 * MIB, StreamHandle::LEGACY));
    let trim = || rig.gpu().trim(None, Trim::to(0)).unwrap();
    let allocate = || rig.free(rig.allocate(200 * MIB, StreamHandle::LEGACY));
    assert!(!beside_a_stalled(&rig, "unmap", Duration::from_millis(200), trim, allocate));
    rig.assert_sound();
}

#[test]
fn a_slow_fence_holds_up_no_other_call_even_on_its_stream() {
    let rig = Rig::roomy("");
    let (plain, attached) = (rig.sim.create_stream(0), rig.attached_stream());
    let block = rig.allocate(4 * KIB, plain);
    let others = || {
        rig.free(rig.allocate(4 * KIB, attached));
        rig.allocate(4 * KIB, plain);
        rig.gpu().stats();
    };
    assert!(beside_a_stalled(&rig, "record", FOREVER, || rig.free(block), others));
    rig.assert_sound();
}

#[test]
fn one_threads_growth_does_not_hold_up_anothers() {
    let rig = Rig::roomy("");
    let streams = [rig.attached_stream(), rig.attached_stream()];
    rig.gpu().default_pool().unwrap();
    let huge = || _ = rig.allocate(20 * GIB, streams[0]);
    let small = || streams.into_iter().for_each(|stream| rig.free(rig.allocate(4 * KIB, stream)));
    assert!(beside_a_stalled(&rig, "map", FOREVER, huge, small));
    rig.assert_sound();
}

#[test]
fn a_pool_that_is_going_to_sleep_holds_up_no_other() {
    let rig = Rig::roomy("");
    let (pool, stream) = (rig.gpu().create_pool("", false).unwrap(), rig.attached_stream());
    rig.allocate_in(pool, 4 * MIB, stream);
    let sleep = || rig.gpu().sleep(pool, true).unwrap();
    let other = || rig.free(rig.allocate(32 * MIB, stream));
    assert!(beside_a_stalled(&rig, "copy_all", FOREVER, sleep, other));
    rig.assert_sound();
}

#[test]
fn no_old_mapping_is_removed_while_another_thread_moves_pages() {
    let rig = Rig::roomy("prefer:memory");
    let stream = rig.attached_stream();
    let pools = [0; 2].map(|_| rig.gpu().create_pool("", false).unwrap());
    pools.into_iter().for_each(|pool| rig.scatter_idle_pages(pool, stream));
    rig.sim.hold(stream, true);
    rig.sim.enqueue(stream);
    rig.allocate_in(pools[0], 128 * MIB, stream);
    let unmaps = || rig.sim.calls().get("unmap").copied();
    let (before, pool) = (unmaps(), pools[0]);
    let moving = || _ = rig.allocate_in(pools[1], 128 * MIB, stream);
    let unmapping = || {
        rig.sim.finish_all();
        rig.gpu().trim(Some(pool), Trim::to(0)).unwrap();
    };
    assert!(!beside_a_stalled(&rig, "grant_access", Duration::from_millis(200), moving, unmapping));
    assert!(unmaps() > before);
    rig.assert_sound();
}

#[test]
fn a_trim_does_not_return_before_what_another_thread_is_giving_back() {
    let rig = Rig::new("");
    rig.free(rig.allocate(64 * MIB, rig.attached_stream()));
    let trim = || rig.gpu().trim(None, Trim::to(0)).unwrap();
    let later = || {
        trim();
        assert_eq!(rig.sim.held_bytes(0), 0);
    };
    assert!(!beside_a_stalled(&rig, "unmap", Duration::from_millis(100), trim, later));
}
