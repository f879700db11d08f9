// PyTorch's allocator interface. Each method converts and delegates.
#pragma once

#include <c10/cuda/CUDAGuard.h>

#include "blocks.hpp"
#include "checkpoint.hpp"
#include "sharing.hpp"
#include "workspaces.hpp"

namespace vralloc_torch {

class Allocator final : public NewestAllocator {
 public:
  // Never destroyed: tensors are still freed while the process exits.
  static inline Allocator *instance = nullptr;

  explicit Allocator(CUDAAllocator *replaced) : blocks_(replaced) {}

  void mark_forked() { blocks_.forked = initialized(); }

  void apply_configured_fraction() {
    for (DeviceIndex device = 0; device < blocks_.device_count(); ++device) {
      setMemoryFraction(configured_fraction(), device);
    }
  }

  // vralloc's pressure callback.
  void make_room(DeviceIndex device) {
    collect_sent_tensors();
    // The native allocator's frees would ruin a capture.
    if (blocks_.native.if_started() && !may_be_capturing(device)) blocks_.native.empty_cache(kNoPool);
  }

  // To PyTorch's history and profiler, a block is freed when it is parked and made when it returns.
  void disown(c10::DataPtr data, const BlockFacts &block) {
    data.release_context();
    blocks_.report_parking(block, false);
  }
  c10::DataPtr adopt(const BlockFacts &block) {
    blocks_.report_parking(block, true);
    return owned(block.ptr, block.device);
  }

  void serve_plain_memory() { blocks_.needs_plain_memory = true; }
  void pass_for_native() { passes_for_native_ = true; }

  std::string name() override {
    // PyTorch asserts that `backend:` names its allocator whenever it parses its settings. Only the
    // caller gives that away: the first parse has no hook, nor has any before 2.11.
    const bool is_parser_asking =
        library_of(__builtin_return_address(0)).dli_fbase == library_of(&c10::cuda::device_count).dli_fbase;
    return is_parser_asking ? blocks_.native.name() : passes_for_native_ ? "native" : "vralloc";
  }

  bool initialized() override { return blocks_.device_count() > 0; }

  void init(int device_count) override {
    const bool first = !initialized();
    blocks_.add_devices(static_cast<DeviceIndex>(device_count));
    // The settings are read no sooner than PyTorch would, since a script may set them after its imports.
    if (first && configured_fraction() < 1) apply_configured_fraction();
  }

  // Blocks

  c10::DataPtr allocate(size_t bytes) override {
    const DeviceIndex device = c10::cuda::current_device();
    const bool apart = Workspaces::is_at_risk(__builtin_return_address(0));
    return owned(allocate_on_current_stream(bytes, device, apart), device);
  }

  void *raw_alloc(size_t bytes) override {
    return allocate_on_current_stream(bytes, c10::cuda::current_device());
  }

  void *raw_alloc_with_stream(size_t bytes, cudaStream_t stream) override {
    const DeviceIndex device = c10::cuda::current_device();
    if (bytes == 0 || stream == c10::cuda::getCurrentCUDAStream(device).stream()) {
      return allocate_on_current_stream(bytes, device);
    }
    state_of(device);
    return blocks_.allocate(bytes, device, stream);
  }

  void raw_delete(void *ptr) override {
    if (ptr) check(blocks_.free(ptr));
  }

  c10::DeleterFnPtr raw_deleter() const override { return &deleter; }

  using NewestAllocator::recordStream;
  void recordStream(const c10::DataPtr &data, c10::cuda::CUDAStream stream) override {
    // Tensors over another owner's memory have another deleter, and that owner orders their reuse.
    if (!data.get() || data.get_deleter() != &deleter) return;
    if (blocks_.ledger.is_native(data.get())) return blocks_.native.record_stream(data, stream);
    const cudaStream_t handle = stream.stream();
    OwnStreams &streams = state_of(stream.device_index()).streams;
    streams.attach(stream, handle);
    // To vralloc, a null handle is the default stream of the block's own GPU.
    const bool is_others_default = !handle && stream.device() != data.device();
    check(vralloc_block_use(data.get(), is_others_default ? streams.behind_default(stream.device()) : handle));
  }

  void *getBaseAllocation(void *ptr, size_t *size) override {
    if (blocks_.ledger.is_native(ptr)) return blocks_.native.start().getBaseAllocation(ptr, size);
    const auto block = block_at(ptr);
    TORCH_CHECK(block, "invalid device pointer: ", ptr);
    if (size) *size = block->segment_size;
    return block->segment;
  }

  void enable(bool caching) override { blocks_.caching = caching; }
  bool isEnabled() const override { return blocks_.caching; }

  // Limits and statistics

  void emptyCache(MempoolId_t pool) override {
    if (blocks_.forked) return;  // A `MemPool`'s destructor calls this, and must not throw.
    for (DeviceIndex device = 0; device < blocks_.device_count(); ++device) {
      // A released pool gives its memory back by itself.
      if (pool == kNoPool) {
        ++state_of(device).caches_emptied;
        empty_cache_of(device);
      }
      state_of(device).pools.forget_emptied();
    }
    blocks_.native.empty_cache(pool);
    if (!blocks_.history.enabled()) return;
    for (DeviceIndex device = 0; device < blocks_.device_count(); ++device) {
      blocks_.history.trimmed(device);
    }
  }

  void setMemoryFraction(double fraction, DeviceIndex device) override {
    TORCH_CHECK(0 <= fraction && fraction <= 1, "the fraction must be from 0 to 1, not ", fraction);
    Gpu &state = state_of(device);
    check(vralloc_limit_set(gpu(device), limit_for(fraction, device)));
    state.fraction = fraction;
  }

  double getMemoryFraction(DeviceIndex device) override {
    const double last_set = state_of(device).fraction;
    const vralloc_stats stats = stats_of(device);
    if (!stats.initialized || stats.limit_bytes == limit_for(last_set, device)) return last_set;
    return std::min(1.0, static_cast<double>(stats.limit_bytes) / total_bytes(device));
  }

  void cacheInfo(DeviceIndex device, size_t *largest) override { *largest = available_bytes(device); }

  DeviceStats getDeviceStats(DeviceIndex device) override {
    Gpu &state = state_of(device);
    DeviceStats stats = device_stats(device, state.pools, blocks_.native);
    stats.num_ooms = state.out_of_memory_errors;
    stats.num_sync_all_streams += state.caches_emptied;
    return stats;
  }

  void resetAccumulatedStats(DeviceIndex device) override {
    reset_stats(device, VRALLOC_RESET_TOTALS, &CUDAAllocator::resetAccumulatedStats);
    state_of(device).out_of_memory_errors = 0;
    state_of(device).caches_emptied = 0;
  }

  void resetPeakStats(DeviceIndex device) override {
    reset_stats(device, VRALLOC_RESET_PEAKS, &CUDAAllocator::resetPeakStats);
  }

  // vralloc reserves addresses per device, not per stream.
  std::vector<StreamSegmentSize> getExpandableSegmentSizes(DeviceIndex) override { return {}; }

  void attachOutOfMemoryObserver(OutOfMemoryObserver observer) override {
    blocks_.add_observer(std::move(observer));
  }

  // Pools

  void createOrIncrefPool(DeviceIndex device, MempoolId_t pool, PoolSource source) override {
    pools(device).retain(pool, std::move(source));
  }
  void beginAllocateToPool(DeviceIndex device, MempoolId_t pool, Pools::Filter filter) override {
    if (blocks_.native.needs_polling(device) && !may_be_capturing(device)) blocks_.native.poll(device);
    pools(device).begin_route(pool, std::move(filter));
  }
  void endAllocateToPool(DeviceIndex device, MempoolId_t pool) override {
    pools(device).end_route(pool);
  }
  void markCaptureBegin(DeviceIndex device) override { blocks_.native.capture_began(device); }
  void markCaptureEnd(DeviceIndex device) override { blocks_.native.capture_ended(device); }
  void releasePool(DeviceIndex device, MempoolId_t pool) override {
    if (!blocks_.forked) pools(device).release(pool);
  }
  int getPoolUseCount(DeviceIndex device, MempoolId_t pool) override {
    return pools(device).users(pool);
  }
  void setUseOnOOM(DeviceIndex device, MempoolId_t pool, bool use_on_oom) override {
    pools(device).set_spare(pool, use_on_oom);
  }
  void setNoSplit(DeviceIndex device, MempoolId_t pool) override {
    pools(device).forbid_splitting(pool);
  }
  bool checkPoolLiveAllocations(DeviceIndex device, MempoolId_t pool,
                                const std::unordered_set<void *> &expected) override {
    const PoolChoice found = pools(device).find(pool);
    if (found.native) return blocks_.native.start().checkPoolLiveAllocations(device, pool, expected);
    return has_exactly(found.handle, expected);
  }
  std::shared_ptr<AllocatorState> getCheckpointState(DeviceIndex device, MempoolId_t pool) override {
    const PoolChoice found = pools(device).find(pool);
    if (found.native) return blocks_.native.start().getCheckpointState(device, pool);
    return std::make_shared<Checkpoint>(found.handle);
  }

  CheckpointDelta setCheckpointPoolState(DeviceIndex device,
                                         std::shared_ptr<AllocatorState> state) override {
    const auto *const saved = dynamic_cast<const Checkpoint *>(state.get());
    if (!saved) {
      CheckpointDelta delta = blocks_.restore_native(device, std::move(state));
      for (c10::DataPtr &data : delta.dataptrs_allocd) data = owned(data.release_context(), device);
      return delta;
    }
    const auto before = live_blocks(saved->pool);
    blocks_.restore(saved->pool, before, saved->blocks);
    CheckpointDelta delta;
    for (const auto &block : before) delta.ptrs_freed.push_back(block.ptr);
    for (const auto &block : saved->blocks) delta.dataptrs_allocd.push_back(owned(block.ptr, device));
    return delta;
  }

  // History

  bool isHistoryEnabled() override { return blocks_.history.enabled(); }

  void recordHistory(bool enabled, CreateContextFn gather, size_t max_entries, RecordContext when,
                     bool clear, const std::vector<std::string> &skipped) override {
    init(c10::cuda::device_count());
    blocks_.history.configure(blocks_.device_count(), enabled, gather, max_entries, when, clear, skipped);
  }

  SnapshotInfo snapshot(MempoolId_t pool, bool with_events) override {
    SnapshotInfo info = blocks_.history.snapshot(blocks_.device_count(), with_events);
    if (pool != kNoPool) {
      auto &all = info.segments;
      const auto elsewhere = [&](const auto &each) { return each.owner_private_pool_id != pool; };
      all.erase(std::remove_if(all.begin(), all.end(), elsewhere), all.end());
    }
    info.config_metadata.max_split_size = SIZE_MAX;
    info.config_metadata.pinned_num_register_threads = CUDAAllocatorConfig::pinned_num_register_threads();
    info.config_metadata.pinned_use_host_register = CUDAAllocatorConfig::pinned_use_cuda_host_register();
    info.config_metadata.last_allocator_settings = allocator_settings();
    return info;
  }

  void recordAnnotation(const std::vector<std::pair<std::string, std::string>> &fields) override {
    if (isHistoryEnabled() && !blocks_.forked) {
      blocks_.history.annotate(c10::cuda::current_device(), fields);
    }
  }
  void pushCompileContext(std::string &context) override {
    History::compile_contexts.push_back(context);
  }
  void popCompileContext() override {
    if (!History::compile_contexts.empty()) History::compile_contexts.pop_back();
  }
  void setUserMetadata(const std::string &metadata) override { History::user_metadata = metadata; }
  std::string getUserMetadata() override { return History::user_metadata; }
  void attachAllocatorTraceTracker(AllocatorTraceTracker tracker) override {
    init(c10::cuda::device_count());
    for (DeviceIndex device = 0; device < blocks_.device_count(); ++device) {
      pools(device).tracked().add_tracker(tracker);
    }
    blocks_.native.add_tracker(std::move(tracker));
  }

  History::Stack getContextForPointer(const void *ptr) override {
    const auto block = block_at(ptr);
    return blocks_.history.stack_of(block ? block->ptr : ptr);
  }
  // Only `throw_on_cudamalloc_oom` rejects allocations, and that setting is ignored.
  void attachOomRejectionObserver(OomRejectionObserver) override {}
  bool supportsUserMetadata() override { return true; }
  void annotateMemory(const void *ptr, const std::string &metadata) override {
    blocks_.annotate(const_cast<void *>(ptr), metadata);
  }

  // Other devices and processes

  void enablePeerAccess(DeviceIndex device, DeviceIndex owner) override {
    check(vralloc_peer_enable(gpu(device), gpu(owner)));
    // The runtime keeps its own record, and memory that is not vralloc's needs the access too.
    const c10::cuda::CUDAGuard guard(device);
    const cudaError_t error = cudaDeviceEnablePeerAccess(owner, 0);
    if (error == cudaErrorPeerAccessAlreadyEnabled) return static_cast<void>(cudaGetLastError());
    C10_CUDA_CHECK(error);
  }

  // Between devices with no peer access, only the peer copy works on mapped pages.
  cudaError_t memcpyAsync(void *to, int to_device, const void *from, int from_device, size_t bytes,
                          cudaStream_t stream, bool peer_access) override {
    if (peer_access || to_device == from_device) {
      return cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, stream);
    }
    return cudaMemcpyPeerAsync(to, to_device, from, from_device, bytes, stream);
  }

  void copy_data(void *to, const void *from, size_t bytes) const override {
    C10_CUDA_CHECK(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice,
                                   c10::cuda::getCurrentCUDAStream()));
  }

  ShareableHandle shareIpcHandle(void *ptr) override {
    return blocks_.ledger.is_native(ptr) ? blocks_.native.start().shareIpcHandle(ptr) : export_block(ptr);
  }

  std::shared_ptr<void> getIpcDevPtr(std::string handle) override {
    if (is_our_handle(handle)) return open_block(c10::cuda::current_device(), handle);
    return blocks_.native.start().getIpcDevPtr(std::move(handle));
  }

 private:
  // It runs in destructors, where a throw would end the process.
  static void deleter(void *ptr) {
    if (ptr && C10_UNLIKELY(instance->blocks_.free(ptr) != VRALLOC_OK)) {
      TORCH_WARN("vralloc could not free a tensor: ", vralloc_last_error());
    }
  }

  // Graph trees rely on there being one deleter, whose context is the address.
  static c10::DataPtr owned(void *ptr, DeviceIndex device) {
    return {ptr, ptr, &deleter, torch_device(device)};
  }

  static size_t limit_for(double fraction, DeviceIndex device) {
    return fraction < 1 ? static_cast<size_t>(fraction * total_bytes(device)) : SIZE_MAX;
  }

  void *allocate_on_current_stream(size_t bytes, DeviceIndex device, bool is_workspace = false) {
    if (bytes == 0) return nullptr;
    const c10::cuda::CUDAStream stream = c10::cuda::getCurrentCUDAStream(device);
    const cudaStream_t handle = stream.stream();
    state_of(device).streams.attach(stream, handle);
    return blocks_.allocate(bytes, device, handle, is_workspace);
  }

  bool may_be_capturing(DeviceIndex device) {
    if (pools(device).may_be_capturing()) return true;
    const c10::cuda::CUDAGuard guard(device);
    return c10::cuda::currentStreamCaptureStatusMayInitCtx() != c10::cuda::CaptureStatus::None;
  }

  // A C++ program may ask before anything has made PyTorch call `init`.
  Gpu &state_of(DeviceIndex device) {
    if (C10_UNLIKELY(!initialized())) init(c10::cuda::device_count());
    return blocks_.at(device);
  }

  Pools &pools(DeviceIndex device) { return state_of(device).pools; }

  template <class Reset> void reset_stats(DeviceIndex device, uint32_t what, Reset reset_native) {
    state_of(device);
    check(vralloc_stats_reset(gpu(device), what));
    if (CUDAAllocator *native = blocks_.native.if_started()) (native->*reset_native)(device);
  }

  Blocks blocks_;
  std::atomic<bool> passes_for_native_{false};
};

}  // namespace vralloc_torch
