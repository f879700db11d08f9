//! Saying, once each, that a shortage lasts and that memory stays on the host for no reason.
//!
//! A job in either state may make only cached calls, so a thread looks while anything has overflowed.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Once, Weak};
use std::time::Duration;

use crate::device::Device;
use crate::driver::system::{BackgroundWork, warn};
use crate::units::Size;

/// So many seconds tell a lasting state from a spike, or from a pause between two steps.
const LASTING: u32 = 10;

#[derive(Default)]
pub(super) struct OverflowWatch {
    is_running: AtomicBool,
    has_overflowed: AtomicBool,
}

#[derive(Debug, PartialEq, Eq)]
enum Finding {
    Over,
    LastingShortage,
    LeftOnHost,
}

/// What the looks of each second add up to.
#[derive(Default)]
struct Seconds {
    /// Less those in between that were not.
    short: u32,
    /// In a row, with memory on the host and room for it.
    needless: u32,
}

impl Seconds {
    fn add(&mut self, is_short: bool, on_host: u64) -> Option<Finding> {
        self.short =
            if is_short { LASTING.min(self.short + 1) } else { self.short.saturating_sub(1) };
        self.needless = if is_short || on_host == 0 { 0 } else { self.needless + 1 };
        match (self.short, self.needless) {
            (0, 0) => Some(Finding::Over),
            (LASTING, _) => Some(Finding::LastingShortage),
            (_, LASTING) => Some(Finding::LeftOnHost),
            _ => None,
        }
    }
}

impl OverflowWatch {
    pub fn note_overflow(self: &Arc<Self>, device: &Arc<Device>) {
        self.has_overflowed.store(true, Ordering::SeqCst);
        if !self.is_running.swap(true, Ordering::SeqCst) {
            let (own, device) = (self.clone(), Arc::downgrade(device));
            let thread = std::thread::Builder::new().name("vralloc-watch".into());
            // Only advice is lost if no thread can be had.
            let _ = thread.spawn(move || own.run(&device));
        }
    }

    fn run(&self, device: &Weak<Device>) {
        static SAID: [Once; 2] = [const { Once::new() }; 2];
        let mut seconds = Seconds::default();
        loop {
            std::thread::sleep(Duration::from_secs(1));
            let Some(device) = device.upgrade() else { return };
            let (_work, id) = (BackgroundWork::begin(), device.id);
            let (on_host, has_room) = device.overflow_and_room();
            let is_short = self.has_overflowed.swap(false, Ordering::SeqCst) || !has_room;
            match seconds.add(is_short, on_host) {
                Some(Finding::LastingShortage) => SAID[0].call_once(|| {
                    warn(format_args!(
                        "{id} has been short of memory for {LASTING} s, so this is no spike, and kernels \
                         that use the host's part are many times slower. Use a smaller batch, recompute \
                         activations, or give the job more memory. Run a batch-size finder before \
                         overflow is turned on."
                    ))
                }),
                Some(Finding::LeftOnHost) => SAID[1].call_once(|| {
                    warn(format_args!(
                        "{} is still on the host, where kernels reach it slowly, though {id} has room \
                         again. Bring it back between two steps with vralloc.Pool.default().wake() or \
                         vralloc_pool_wake, or allocate it anew.",
                        Size(on_host)
                    ))
                }),
                Some(Finding::Over) => {
                    self.is_running.store(false, Ordering::SeqCst);
                    // A block that has overflowed just now may have found it still running.
                    let is_needed = self.has_overflowed.load(Ordering::SeqCst);
                    if !is_needed || self.is_running.swap(true, Ordering::SeqCst) {
                        return;
                    }
                }
                None => {}
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The first finding, where `S` is a short second, `h` one with room for what is on the host, and
    /// `.` one with nothing there.
    fn first_finding(looks: &str) -> Option<Finding> {
        let mut seconds = Seconds::default();
        looks.chars().find_map(|look| seconds.add(look == 'S', u64::from(look != '.')))
    }

    #[test]
    fn a_spike_is_told_from_a_lasting_shortage_and_from_what_it_has_left_behind() {
        assert_eq!(first_finding("SSShh....."), Some(Finding::Over));
        assert_eq!(first_finding(&"SSSh.".repeat(10)), Some(Finding::LastingShortage));
        assert_eq!(first_finding("SShhhhhhhhhh"), Some(Finding::LeftOnHost));
        assert_eq!(first_finding(&"Shhhhhh".repeat(5)), None);
    }
}
