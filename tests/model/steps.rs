//! The things that a random program does. Each does nothing where the rules would forbid it.

use vralloc::allocator::{Placement, Target};
use vralloc::device::{FreeOrder, PoolChoice, Trim};
use vralloc::options::Limit;
use vralloc::units::{MIB, Span, StreamHandle};

use super::world::{
    Block, DEVICE_BYTES, DEVICES, Graph, Pool, Program, STRATEGIES, Stream, claim_of, new_id,
};

const MOST_BLOCKS: usize = 48;
const MOST_STREAMS: usize = 18;

impl Program<'_> {
    pub fn step(&mut self) {
        self.step_among(250, &[9, 14, 20, 21, 23, 24, 25, 27]);
    }

    /// Few such blocks fill a budget.
    pub fn step_with_large_blocks(&mut self) {
        self.step_among(250, &[20, 27, 28, 28]);
    }

    /// As in real programs, most steps are about small blocks. One in 16 can be anything.
    pub fn everyday_step(&mut self) {
        if self.choices.one_in(16) {
            self.step()
        } else {
            self.step_among(208, &[9, 12, 14, 17, 20, 22])
        }
    }

    fn step_among(&mut self, choices: u64, size_bits: &[u32]) {
        let choice = self.choices.below(choices);
        self.log(format_args!("step {choice}"));
        match choice {
            0..80 if self.blocks.len() < MOST_BLOCKS => self.allocate(size_bits),
            0..150 => self.pick_block().and_then(|block| self.free(block)),
            150..170 => self.launch(),
            170..180 => self.use_elsewhere(),
            180..208 => self.advance(),
            208..216 => self.create_stream(),
            216..221 => {
                self.pick_stream(|stream| !stream.is_default()).and_then(|s| self.destroy_stream(s))
            }
            221..227 => self.toggle_attachment(),
            227..234 => self.toggle_capture(),
            234..239 => self.replay_or_destroy_graph(),
            239..242 => self.add_or_release_pool(),
            242..245 if self.may_trim => self.trim(),
            245..247 => self.toggle_anchor(),
            247 if self.budget.is_none() => self.set_limit(),
            248 if self.choices.one_in(2) => self.bring_back(),
            248 => self.sleep_and_wake(),
            _ => self.choices.one_in(8).then(|| self.reset()).flatten(),
        };
    }

    pub fn finish(mut self) {
        self.sim.fail_after(None);
        for stream in self.streams.clone().into_values().filter(|stream| stream.capture.is_some()) {
            self.end_capture(stream);
        }
        while let Some(block) = self.pick_block() {
            self.free(block);
        }
        while let Some(stream) = self.pick_stream(|stream| !stream.is_default()) {
            self.destroy_stream(stream);
        }
        self.graphs.iter().for_each(|graph| self.sim.destroy_graph(graph.id));
        self.pools.iter().for_each(|pool| self.gpu(pool.device).release_pool(pool.id).unwrap());
        self.anchors.iter().for_each(|&(device, span)| self.remove_anchor(device, span));
    }

    fn allocate(&mut self, size_bits: &[u32]) -> Option<()> {
        let stream = self.pick_stream(|_| true)?;
        let bits = *self.choices.pick(size_bits)?;
        let bytes = 1 + self.choices.below(1 << bits);
        self.budget.is_none_or(|budget| self.claim() + claim_of(bytes) <= budget).then_some(())?;
        let alignment = if self.choices.one_in(12) { 1 << self.choices.below(22) } else { 0 };
        let target =
            if self.choices.one_in(12) { Target::Pinned } else { Target::gpu(stream.device) };
        let pools = self.pools.iter().copied().filter(|pool| target == Target::gpu(pool.device));
        let pool = self.choices.pick(pools).filter(|_| self.choices.one_in(3));
        let is_unordered = stream.capture.is_none() && self.choices.one_in(10);
        let own = self.on(stream);
        let handle = if is_unordered { StreamHandle::NONE } else { own };
        let placement =
            Placement::new(pool.map(|pool| PoolChoice::exactly(pool.id)), alignment).unwrap();
        let device = self.allocator.device(target).unwrap();
        let allocate = || self.allocator.allocate_with(device, bytes, handle, placement);
        let Some(span) = self.allow(allocate()) else {
            if self.is_alone && !self.expects_failures {
                self.sim.finish_all();
                device.trim(None, Trim::to(0)).unwrap();
                assert!(allocate().is_err(), "{bytes} bytes were refused, though they fit");
            }
            return None;
        };

        self.log(format_args!("allocate {span:x?} on {handle:x?} of {stream:x?} in {pool:?}"));
        assert!(span.len >= bytes && span.start.0.is_multiple_of(alignment.max(256)));
        let below = self.blocks.range(..span.end()).next_back();
        assert!(below.is_none_or(|(_, other)| !other.span.overlaps(span)), "live blocks overlap");
        let shared = pool.filter(|pool| pool.is_for_graphs);
        for graph in self.graphs.iter().filter(|graph| Some(graph.id) != stream.capture) {
            let mut kept = graph.spans.iter().filter(|(_, from)| from.is_none() || *from != shared);
            assert!(kept.all(|(kept, _)| !kept.overlaps(span)), "a graph's memory was handed out");
        }
        let block = Block {
            id: new_id(),
            span,
            target,
            device: stream.device,
            stream: Some(stream.id),
            is_inherited: false,
            is_unordered,
            other_users: Vec::new(),
            pool,
            is_on_pages: self
                .allocator
                .block_around(span.start + span.len / 2)
                .unwrap()
                .is_on_pages,
        };
        if target == Target::Pinned || is_unordered {
            self.sim.touch(block.id, span);
        }
        self.run_kernel(&block, stream);
        self.blocks.insert(span.start, block);
        Some(())
    }

    fn run_kernel(&mut self, block: &Block, stream: Stream) {
        self.sim.launch(self.on(stream), block.id, block.span);
        if let Some(graph) = self.graphs.iter_mut().find(|graph| Some(graph.id) == stream.capture) {
            graph.spans.push((block.span, block.pool.filter(|pool| pool.is_for_graphs)));
        }
    }

    fn stream_of(&self, block: &Block) -> Option<Stream> {
        self.streams.get(&block.stream?).copied()
    }

    fn launch(&mut self) -> Option<()> {
        let block = self.pick_block()?;
        let stream = if block.is_unordered {
            self.eager_stream(block.device)
        } else {
            self.stream_of(&block)?
        };
        stream.capture.is_none().then(|| self.run_kernel(&block, stream))
    }

    fn use_elsewhere(&mut self) -> Option<()> {
        let block = self.pick_block()?;
        let (own, other) = (self.stream_of(&block)?, self.eager_stream(block.device));
        own.capture.is_none().then_some(())?;
        self.allow(self.allocator.mark_used(block.span.start, self.on(other)))?;
        self.sim.follow(self.on(other), own.handle);
        self.run_kernel(&block, other);
        self.blocks.get_mut(&block.span.start)?.other_users.push(other.id);
        Some(())
    }

    fn free(&mut self, block: Block) -> Option<()> {
        let own = self.stream_of(&block).filter(|_| !block.is_unordered);
        let order = match (own, self.choices.below(8)) {
            (None, _) => FreeOrder::Allocating,
            (Some(own), choice) if own.capture.is_some() => {
                self.run_kernel(&block, own);
                let is_named = block.is_inherited || choice < 3;
                if is_named { FreeOrder::On(self.on(own)) } else { FreeOrder::Allocating }
            }
            (Some(own), 0) => {
                self.sim.advance(self.on(own), 0);
                FreeOrder::Idle
            }
            (Some(own), 1) => {
                let other = self.eager_stream(block.device);
                self.sim.follow(self.on(other), own.handle);
                FreeOrder::On(other.handle)
            }
            (Some(own), choice) if block.is_inherited || choice == 2 => FreeOrder::On(self.on(own)),
            _ => {
                self.sim.set_device(self.choices.below(DEVICES.into()) as u32);
                FreeOrder::Allocating
            }
        };
        self.log(format_args!("free {block:x?} {order:x?}"));
        if self.allow(self.allocator.free(block.span.start, order)).is_none() {
            self.allocator.free(block.span.start, order).unwrap();
        }
        self.blocks.remove(&block.span.start).map(drop)
    }

    fn advance(&mut self) -> Option<()> {
        let stream = self.pick_stream(|_| true)?;
        self.sim.advance(self.on(stream), self.choices.below(3) as usize);
        Some(())
    }

    fn create_stream(&mut self) -> Option<()> {
        // Most of the work is on one device, so that it fills up.
        let device = u32::from(self.choices.one_in(5));
        (self.streams.len() < MOST_STREAMS)
            .then(|| self.add_stream(self.sim.create_stream(device), device))
    }

    fn destroy_stream(&mut self, stream: Stream) -> Option<()> {
        stream.capture.is_none().then_some(())?;
        if stream.attachment.is_some() {
            self.allow(self.gpu(stream.device).detach(stream.handle))?;
        } else {
            for block in self.blocks.clone().into_values() {
                if block.other_users.contains(&stream.id) {
                    self.free(block);
                }
            }
        }
        let is_heir =
            |heir: &&Stream| (heir.handle, heir.device) == (StreamHandle::LEGACY, stream.device);
        let heir = *self.streams.values().find(is_heir)?;
        self.sim.set_device(stream.device);
        for block in self.blocks.values_mut().filter(|block| block.stream == Some(stream.id)) {
            block.is_inherited = stream.attachment.is_none();
            block.stream = block.is_inherited.then_some(heir.id);
            if block.is_inherited {
                self.sim.follow(heir.handle, stream.handle);
            }
        }
        // Graphs that share a pool must not overlap with those of the handle's next stream.
        if self.pools.iter().any(|pool| pool.is_for_graphs) {
            self.sim.advance(stream.handle, 0);
        }
        self.sim.destroy_stream(stream.handle);
        self.streams.remove(&stream.id).map(drop)
    }

    fn toggle_attachment(&mut self) -> Option<()> {
        let stream = self.pick_stream(|stream| !stream.is_default() && stream.capture.is_none())?;
        if stream.attachment.is_some() {
            return self.destroy_stream(stream);
        }
        // Beside other threads, only announcing closes the race with a late fence.
        let announces = !self.is_alone || self.choices.one_in(2);
        self.allow(self.gpu(stream.device).attach(stream.handle, announces))?;
        self.streams.get_mut(&stream.id)?.attachment = Some(announces);
        Some(())
    }

    fn announces(&self, stream: Stream) -> bool {
        let no_stream_fence = self.allocator.options().unwrap().no_stream_fence;
        stream.attachment == Some(true) || no_stream_fence == vralloc::options::NoStreamFence::Event
    }

    fn toggle_capture(&mut self) -> Option<()> {
        if let Some(stream) = self.pick_stream(|stream| stream.capture.is_some()) {
            return self.end_capture(stream);
        }
        let stream = self.pick_stream(|stream| !stream.is_default())?;
        if self.announces(stream) {
            self.gpu(stream.device).begin_capture();
        }
        let id = self.sim.begin_capture(stream.handle);
        self.streams.get_mut(&stream.id)?.capture = Some(id);
        self.graphs.push(Graph { id, stream, spans: Vec::new() });
        Some(())
    }

    fn end_capture(&mut self, stream: Stream) -> Option<()> {
        self.sim.end_capture(stream.handle);
        if self.announces(stream) {
            self.gpu(stream.device).end_capture().unwrap();
        }
        self.streams.get_mut(&stream.id)?.capture.take().map(drop)
    }

    fn replay_or_destroy_graph(&mut self) -> Option<()> {
        let index = self.choices.pick(0..self.graphs.len())?;
        let stream = self.streams.get(&self.graphs[index].stream.id).copied();
        match stream {
            Some(stream) if stream.capture.is_some() => {}
            Some(stream) if self.choices.one_in(2) => {
                // A replay overwrites its blocks, so other streams must be done with them.
                self.sim.finish_all();
                self.sim.launch_graph(self.graphs[index].id, stream.handle);
            }
            _ => self.sim.destroy_graph(self.graphs.swap_remove(index).id),
        }
        Some(())
    }

    fn add_or_release_pool(&mut self) -> Option<()> {
        if self.pools.len() > self.choices.below(4) as usize {
            let pool = self.pools.remove(0);
            return self.allow(self.gpu(pool.device).release_pool(pool.id));
        }
        let (device, is_for_graphs) = (u32::from(self.choices.one_in(5)), self.choices.one_in(3));
        let (strategy, limit) =
            (self.choices.pick(STRATEGIES)?, self.choices.pick(["none", "160MiB"])?);
        // A claim does not cover these: a block keeps a whole segment, and a graph's pool all it had.
        let is_unbounded = is_for_graphs || strategy == "segments" || limit != "none";
        (self.budget.is_none() || !is_unbounded).then_some(())?;
        let options = format!("strategy:{strategy},limit:{limit},bin_cache:32MiB");
        let id = self.allow(self.gpu(device).create_pool(&options, is_for_graphs))?;
        self.pools.push(Pool { id, device, is_for_graphs });
        Some(())
    }

    fn trim(&mut self) -> Option<()> {
        let device = self.choices.pick(self.allocator.devices())?;
        let keep = self.choices.below(4) * 100 * MIB;
        self.allow(device.trim(None, Trim::to(keep)))
    }

    fn set_limit(&mut self) -> Option<()> {
        let limit = Limit::Bytes((1 + self.choices.below(6)) * DEVICE_BYTES / 4);
        self.allow(self.allocator.set_limit(self.gpu(0), limit))
    }

    fn remove_anchor(&self, device: u32, span: Span) {
        let (_, heap) = self.allocator.owner(span.start).unwrap();
        self.gpu(device).sharing().remove_anchor(heap, span).unwrap();
    }

    fn toggle_anchor(&mut self) -> Option<()> {
        if let Some((device, span)) = self.anchors.pop() {
            self.remove_anchor(device, span);
            return Some(());
        }
        let block = self.pick_block().filter(|block| block.target != Target::Pinned)?;
        let (device, heap) = self.allocator.owner(block.span.start).unwrap();
        let has_overflowed = self.sim.host_page_bytes_under(block.span) > 0;
        assert_eq!(device.sharing().add_anchor(heap, block.span).is_err(), has_overflowed);
        (!has_overflowed).then_some(())?;
        self.anchors.push((block.device, block.span));
        Some(())
    }

    /// Other programs' blocks would be in use meanwhile.
    fn bring_back(&mut self) -> Option<()> {
        let block =
            self.pick_block().filter(|block| self.is_alone && block.target != Target::Pinned)?;
        let pool = block.pool.map_or(self.gpu(block.device).default_pool().ok(), |pool| {
            self.pools.contains(&pool).then_some(pool.id)
        })?;
        self.allow(self.allocator.wake(pool))?;
        assert_eq!(self.sim.host_page_bytes_under(block.span), 0);
        Some(())
    }

    fn sleep_and_wake(&mut self) -> Option<()> {
        let pool = self.choices.pick(self.pools.iter().copied())?;
        let block = self.blocks.values().find(|block| block.pool == Some(pool))?.clone();
        (block.is_on_pages && self.anchors.is_empty()).then_some(())?;
        let device = self.gpu(pool.device);
        let keeps_contents = self.choices.one_in(2);
        let is_asleep = self.allow(device.sleep(pool.id, keeps_contents)).is_some();
        // A kernel may still use what sleeps on the host. Only a refusal by the driver prevents that.
        if is_asleep && keeps_contents && !self.expects_failures {
            let stream = self.eager_stream(block.device);
            self.run_kernel(&block, stream);
        }
        let is_awake = self.allow(device.wake(pool.id)).is_some();
        if is_awake || !device.pool_stats(pool.id).unwrap().is_asleep {
            return Some(());
        }
        // Its memory has gone to others, so nothing in it can be used again.
        let in_pool = |block: &Block| block.pool == Some(pool);
        for (start, _) in self.blocks.extract_if(.., |_, block| in_pool(block)) {
            self.allocator.free(start, FreeOrder::Idle).unwrap();
        }
        for stream in self.streams.clone().into_values().filter(|stream| stream.capture.is_some()) {
            self.end_capture(stream);
        }
        self.graphs.drain(..).for_each(|graph| self.sim.destroy_graph(graph.id));
        self.pools.retain(|other| *other != pool);
        self.allow(device.release_pool(pool.id))
    }

    /// Pages outlive a context; its streams, graphs and plain allocations do not.
    fn reset(&mut self) -> Option<()> {
        let is_capturing = self.streams.values().any(|stream| stream.capture.is_some());
        (self.is_alone && !self.expects_failures && !is_capturing && self.anchors.is_empty())
            .then_some(())?;
        let device = self.choices.below(DEVICES.into()) as u32;
        for graph in self.graphs.extract_if(.., |graph| graph.stream.device == device) {
            self.sim.destroy_graph(graph.id);
        }
        self.sim.reset(device);
        self.streams.retain(|_, stream| stream.device != device || stream.is_default());
        self.blocks.retain(|_, block| block.device != device || block.is_on_pages);
        let heir = self.eager_stream(device).id;
        for block in self.blocks.values_mut().filter(|block| block.device == device) {
            (block.stream, block.is_inherited, block.is_unordered) = (Some(heir), true, false);
            block.other_users.clear();
        }
        // The allocator learns of a reset on its next slow path.
        self.allocator.devices().try_for_each(|device| self.allow(device.trim(None, Trim::to(0))))
    }
}
