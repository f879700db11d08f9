//! An allocator on a simulated GPU, and what the tests do to it.

use std::ffi::CString;
use std::sync::Arc;

use vralloc::allocator::{Allocator, Placement, Target};
use vralloc::device::{Block, Device, FreeOrder, PoolChoice, PoolId};
use vralloc::driver::sim::Sim;
use vralloc::error::Result;
use vralloc::options::{Options, Origin};
use vralloc::units::{MIB, StreamHandle};

pub const GPU_BYTES: u64 = 1024 * MIB;
pub const LEGACY: StreamHandle = StreamHandle::LEGACY;

pub struct Rig {
    pub sim: Arc<Sim>,
    pub allocator: Allocator,
    target: Target,
}

impl Rig {
    pub fn gpu(options: &str) -> Rig {
        Rig::sharing(Arc::new(Sim::new(1, GPU_BYTES)), options)
    }

    /// As another process would use the same GPU.
    pub fn sharing(sim: Arc<Sim>, options: &str) -> Rig {
        let options = Options::default()
            .with("oom_wait_ms:5", Origin::Program)
            .and_then(|quick| quick.with(options, Origin::Program));
        let allocator = Allocator::with_gpu(sim.clone(), options.unwrap());
        Rig { sim, allocator, target: Target::gpu(0) }
    }

    /// Its blocks are real memory.
    pub fn host(options: &str) -> Rig {
        let mut rig = Rig::gpu(options);
        rig.target = Target::Host;
        rig
    }

    pub fn device(&self) -> &Device {
        self.allocator.device(self.target).unwrap()
    }

    pub fn try_on(&self, stream: StreamHandle, bytes: u64) -> Result<Block> {
        self.allocator.allocate(self.device(), bytes, stream)
    }

    pub fn try_in(&self, pool: PoolId, bytes: u64) -> Result<Block> {
        let placement = Placement::new(Some(PoolChoice::exactly(pool)), 0).unwrap();
        self.allocator.allocate_with(self.device(), bytes, LEGACY, placement)
    }

    pub fn allocate(&self, bytes: u64) -> Block {
        self.try_on(LEGACY, bytes).unwrap()
    }

    pub fn tagged(&self, tag: impl Into<Vec<u8>>, bytes: u64) -> Block {
        self.allocator.set_tag(Some(&CString::new(tag).unwrap())).unwrap();
        let block = self.allocate(bytes);
        self.allocator.set_tag(None).unwrap();
        block
    }

    pub fn free(&self, block: Block) {
        self.allocator.free(block.start, FreeOrder::Allocating).unwrap();
    }

    #[track_caller]
    pub fn assert_no_violation(&self) {
        assert_eq!(self.sim.violations(), [""; 0]);
    }
}

#[track_caller]
pub fn assert_has(text: &str, part: &str) {
    assert!(text.contains(part), "{part:?} is not in:\n{text}");
}
