//! An allocator on one simulated GPU.

use std::sync::Arc;

use vralloc::allocator::{Allocator, Placement, Target};
use vralloc::device::{Device, FreeOrder, PoolChoice, PoolId};
use vralloc::driver::sim::Sim;
use vralloc::options::{Options, Origin};
use vralloc::units::{GIB, KIB, MIB, Span, StreamHandle};

pub struct Rig {
    pub sim: Arc<Sim>,
    pub allocator: Allocator,
}

impl Rig {
    pub fn new(options: &str) -> Rig {
        Rig::of_size(GIB, options)
    }

    /// So large that nothing forces it to reuse memory.
    pub fn roomy(options: &str) -> Rig {
        Rig::of_size(140 * GIB, options)
    }

    pub fn of_size(device_bytes: u64, options: &str) -> Rig {
        Rig::on(Arc::new(Sim::new(1, device_bytes)), options)
    }

    /// Like another process, if `sim` has an allocator already.
    pub fn on(sim: Arc<Sim>, options: &str) -> Rig {
        let options = Options::default().with(options, Origin::Program).unwrap();
        Rig { allocator: Allocator::with_gpu(sim.clone(), options), sim }
    }

    pub fn gpu(&self) -> &Device {
        self.allocator.device(Target::gpu(0)).unwrap()
    }

    pub fn attached_stream(&self) -> StreamHandle {
        let stream = self.sim.create_stream(0);
        self.gpu().attach(stream, true).unwrap();
        stream
    }

    pub fn allocate(&self, bytes: u64, stream: StreamHandle) -> Span {
        self.allocator.allocate(self.gpu(), bytes, stream).unwrap()
    }

    pub fn allocate_in(&self, pool: PoolId, bytes: u64, stream: StreamHandle) -> Span {
        let placement = Placement::new(Some(PoolChoice::exactly(pool)), 0).unwrap();
        self.allocator.allocate_with(self.gpu(), bytes, stream, placement).unwrap()
    }

    pub fn refusal(&self, bytes: u64, stream: StreamHandle) -> String {
        let error = self.allocator.allocate(self.gpu(), bytes, stream).unwrap_err();
        assert!(error.is_out_of_memory(), "{error}");
        error.to_string()
    }

    pub fn calls(&self, name: &str) -> u64 {
        self.sim.calls().get(name).copied().unwrap_or(0)
    }

    pub fn free(&self, block: Span) {
        self.allocator.free(block.start, FreeOrder::Allocating).unwrap();
    }

    /// Frees so many blocks that a plain stream stops fencing each, and ends on one with no fence.
    pub fn make_busy(&self, pool: Option<PoolId>, stream: StreamHandle) {
        let pool = pool.unwrap_or_else(|| self.gpu().default_pool().unwrap());
        (0..=256).for_each(|_| self.free(self.allocate_in(pool, KIB, stream)));
    }

    /// Leaves two holes of 64 MiB, so that a block of 128 MiB moves pages.
    pub fn scatter_idle_pages(&self, pool: PoolId, stream: StreamHandle) {
        let blocks = [0; 4].map(|_| self.allocate_in(pool, 64 * MIB, stream));
        blocks.into_iter().step_by(2).for_each(|block| self.free(block));
    }

    pub fn assert_sound(&self) {
        assert_eq!(self.sim.violations(), [""; 0]);
        self.gpu().validate().unwrap();
    }
}

pub fn on_another_thread<T: Send>(action: impl FnOnce() -> T + Send) -> T {
    std::thread::scope(|scope| scope.spawn(action).join().unwrap())
}
