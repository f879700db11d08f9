//! What a panic becomes. C has no way to cause one, so this test is inside the crate.

use std::ffi::CStr;
use std::mem::MaybeUninit;
use std::process::Command;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::blocks::{vralloc_allocate, vralloc_free};
use super::process;
use super::status::vralloc_last_error;
use super::types::{
    VRALLOC_HOST, VRALLOC_INTERNAL_ERROR, VRALLOC_OK, vralloc_block, vralloc_device, vralloc_status,
};
use crate::allocator::Event;

const IN_CHILD: &str = "VRALLOC_TEST_PANIC";
const FAULT: &str = "a fault planted by the test";

fn allocate() -> Result<vralloc_block, vralloc_status> {
    let (host, mut block) =
        (vralloc_device { kind: VRALLOC_HOST, index: 0 }, MaybeUninit::uninit());
    // SAFETY: the output is valid, and a call that succeeds has written it.
    unsafe {
        match vralloc_allocate(host, 4096, null_mut(), block.as_mut_ptr()) {
            VRALLOC_OK => Ok(block.assume_init()),
            status => Err(status),
        }
    }
}

fn panic_inside_a_call() {
    let live = allocate().unwrap();
    // SAFETY: the block is live host memory, and aligned.
    unsafe { live.ptr.cast::<u64>().write(42) };

    // A reporter runs inside the allocation. Only the first call panics, so the later ones fail
    // because the library has stopped.
    let is_first = AtomicBool::new(true);
    let reporter = move |_: &Event<'_>| assert!(!is_first.swap(false, Relaxed), "{FAULT}");
    process::allocator().unwrap().add_reporter(Box::new(reporter), false);
    assert_eq!(allocate().err(), Some(VRALLOC_INTERNAL_ERROR));
    // SAFETY: the message lasts until this thread's next call.
    let message = unsafe { CStr::from_ptr(vralloc_last_error()) }.to_string_lossy();
    assert!(message.contains("a fault of its own"), "{message}");

    assert_eq!(allocate().err(), Some(VRALLOC_INTERNAL_ERROR));
    let on_another_thread = std::thread::spawn(|| allocate().err());
    assert_eq!(on_another_thread.join().unwrap(), Some(VRALLOC_INTERNAL_ERROR));
    assert_eq!(vralloc_free(live.ptr), VRALLOC_INTERNAL_ERROR);
    // SAFETY: the free failed, so the block is still live.
    assert_eq!(unsafe { live.ptr.cast::<u64>().read() }, 42);
}

#[test]
fn a_panic_gives_an_internal_error_and_so_do_later_calls() {
    if std::env::var_os(IN_CHILD).is_some() {
        return panic_inside_a_call();
    }
    // A panic stops the allocator for good, so the test runs again in a process of its own.
    let name = std::thread::current().name().unwrap().to_owned();
    let mut child = Command::new(std::env::current_exe().unwrap());
    child.args([&name, "--exact", "--nocapture"]).env(IN_CHILD, "1").env_remove("VRALLOC_CONF");
    let output = child.output().unwrap();
    let details = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success() && details.matches(FAULT).count() == 1, "{details}");
}
