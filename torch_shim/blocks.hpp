// Allocation and free. The common path is a few flag tests and one call into vralloc.
#pragma once

#include <c10/core/impl/GPUTrace.h>

#include "history.hpp"
#include "holders.hpp"
#include "ledger.hpp"
#include "statistics.hpp"
#include "streams.hpp"

namespace vralloc_torch {

struct Gpu {
  Gpu(DeviceIndex index, Native &native) : pools(index, native) {}

  OwnStreams streams;
  Pools pools;
  std::atomic<double> fraction{1.0};  // As last set through PyTorch.
  std::atomic<vralloc_pool> uncached_pool{0};
  std::atomic<vralloc_pool> plain_pool{0};
  std::atomic<vralloc_pool> workspace_pool{0};  // It never sleeps.
  // Errors thrown. vralloc's own count includes each failed last resort.
  std::atomic<int64_t> out_of_memory_errors{0};
  // PyTorch counts each as a wait for all streams, whether it waited or not.
  std::atomic<int64_t> caches_emptied{0};
};

class Blocks {
 public:
  explicit Blocks(CUDAAllocator *replaced)
      : native(replaced),
        history([this](DeviceIndex device) { return segments_of(device, at(device).pools, native); },
                [this](const BlockFacts &block) { return mapping_around(block, native); }) {}

  Native native;
  History history;
  Ledger ledger;
  std::atomic<bool> caching{true};
  // A library is loaded that opens ordinary tensors by CUDA IPC, which pages do not allow.
  std::atomic<bool> needs_plain_memory{false};
  // Set in a forked child, where another thread may have been holding any of the locks.
  bool forked = false;

  DeviceIndex device_count() const { return device_count_.load(std::memory_order_acquire); }

  void add_devices(DeviceIndex count) {
    Lock lock(mutex_);
    for (DeviceIndex index = device_count(); index < count; ++index) {
      gpus_.at(index) = std::make_unique<Gpu>(index, native);
      device_count_.store(index + 1, std::memory_order_release);
    }
  }

  Gpu &at(DeviceIndex device) {
    TORCH_CHECK(0 <= device && device < device_count(), "Invalid device argument ", int{device},
                ": vralloc was told of ", int{device_count()}, " devices");
    return *gpus_[device];
  }

  void add_observer(OutOfMemoryObserver observer) {
    Lock lock(mutex_);
    observers_.push_back(std::move(observer));
  }

  void *allocate(size_t bytes, DeviceIndex device, cudaStream_t stream, bool is_workspace = false) {
    give_thread_a_context(stream);
    PoolChoice pool = at(device).pools.choose(stream);
    if (C10_UNLIKELY(pool.native)) return allocate_native(bytes, device, stream, pool.id);
    if (C10_UNLIKELY(!caching.load(std::memory_order_relaxed) && pool.handle == 0)) {
      pool.handle = made_once(at(device).uncached_pool, device, "strategy:direct");
    }
    if (C10_UNLIKELY(is_workspace && pool.handle == 0)) {
      pool.handle = made_once(at(device).workspace_pool, device, nullptr);
    }
    if (C10_UNLIKELY(needs_plain_memory.load(std::memory_order_relaxed) && pool.handle == 0) && !pool_of_thread()) {
      pool.handle = made_once(at(device).plain_pool, device, "strategy:segments,overflow:none");
    }
    // Overflow must come after the pools that lend their memory.
    const uint32_t flags = at(device).pools.may_have_spares() ? VRALLOC_REQUEST_NO_OVERFLOW : 0;
    vralloc_block block;
    const vralloc_status status = take(bytes, device, stream, pool.handle, flags, block);
    if (C10_UNLIKELY(status != VRALLOC_OK)) block = recover(status, bytes, device, stream, flags, pool);
    if (C10_UNLIKELY(pool.native)) return adopt_native(block.ptr, bytes, device, stream, pool.id);
    if (C10_UNLIKELY(pool.is_mem_pool)) at(device).pools.tracked().allocated(block.ptr, pool.id);
    if (C10_UNLIKELY(watched())) report_allocation({block.ptr, block.size, bytes, device, stream, pool.id});
    return block.ptr;
  }

  vralloc_status free(void *ptr) {
    if (C10_LIKELY(ledger.empty() && !watched())) return vralloc_free_cached(ptr);
    return free_with_care(ptr);
  }

  // Makes exactly `blocks` live in the pool, where `before` are live now.
  void restore(vralloc_pool pool, const std::vector<vralloc_saved_block> &before,
               const std::vector<vralloc_saved_block> &blocks) {
    std::vector<BlockFacts> freed;
    if (history.enabled()) freed = facts_of(before);
    check(vralloc_pool_restore(pool, blocks.data(), blocks.size()));
    for (const BlockFacts &block : freed) history.freeing(block);
    if (!history.enabled()) return;
    for (const BlockFacts &block : facts_of(blocks)) history.allocated(block);
  }

  // The same for a pool of the native allocator. The new pointers still carry its deleter.
  CheckpointDelta restore_native(DeviceIndex device, std::shared_ptr<AllocatorState> state) {
    CheckpointDelta delta = native.start().setCheckpointPoolState(device, std::move(state));
    native.report(device);
    for (void *const ptr : delta.ptrs_freed) ledger.take(ptr);
    for (const c10::DataPtr &data : delta.dataptrs_allocd) {
      ledger.add({data.get(), 0, 0, device, nullptr, kNoPool});
    }
    return delta;
  }

  void report_parking(const BlockFacts &block, bool is_back) {
    if (history.enabled()) is_back ? history.allocated(block) : history.freeing(block);
    tell_profiler(block, (is_back ? 1 : -1) * static_cast<int64_t>(block.size));
  }

  void annotate(void *ptr, std::string metadata) {
    const auto facts = facts_of(ptr);
    if (!facts || !kAnnotateAction) return;
    std::swap(metadata, History::user_metadata);
    const auto restore = c10::make_scope_exit([&] { History::user_metadata = metadata; });
    history.note(*kAnnotateAction, *facts);
  }

 private:
  // As the runtime's first call does. Code that calls the driver counts on it.
  static void give_thread_a_context(cudaStream_t stream) {
    static thread_local bool is_done = false;
    if (C10_LIKELY(std::exchange(is_done, true))) return;
    cudaStreamCaptureStatus status;
    if (cudaStreamIsCapturing(stream, &status) != cudaSuccess) static_cast<void>(cudaGetLastError());
  }

  bool watched() const {
    return history.enabled() || c10::impl::GPUTrace::get_trace() || c10::memoryProfilingEnabled();
  }

  static vralloc_status take(size_t bytes, DeviceIndex device, cudaStream_t stream,
                             vralloc_pool pool, uint32_t flags, vralloc_block &block) {
    if (pool == 0 && flags == 0) return vralloc_allocate(gpu(device), bytes, stream, &block);
    auto request = sized<vralloc_request>();
    request.pool = pool;
    request.flags = flags;
    return vralloc_allocate_with(gpu(device), bytes, stream, &request, &block);
  }

  static std::optional<BlockFacts> facts_of(void *ptr) {
    const auto block = block_at(ptr);
    if (!block || block->ptr != ptr) return std::nullopt;
    return BlockFacts{ptr, block->size, block->requested_size,
                      static_cast<DeviceIndex>(block->device.index),
                      static_cast<cudaStream_t>(block->stream), kNoPool};
  }

  static std::vector<BlockFacts> facts_of(const std::vector<vralloc_saved_block> &blocks) {
    std::vector<BlockFacts> all;
    for (const auto &block : blocks) {
      if (const auto facts = facts_of(block.ptr)) all.push_back(*facts);
    }
    return all;
  }

  C10_NOINLINE vralloc_pool made_once(std::atomic<vralloc_pool> &known, DeviceIndex device,
                                      const char *options) {
    Lock lock(mutex_);
    vralloc_pool pool = known;
    if (pool == 0) check(vralloc_pool_create(gpu(device), options, 0, &pool));
    return known = pool;
  }

  C10_NOINLINE void *allocate_native(size_t bytes, DeviceIndex device, cudaStream_t stream,
                                     MempoolId_t pool) {
    if (void *const ptr = native.allocate(bytes, device, stream)) {
      return adopt_native(ptr, bytes, device, stream, pool);
    }
    using c10::CachingAllocator::format_size;
    const vralloc_stats stats = stats_of(device);
    const size_t limit = stats.limit_bytes;
    fail(bytes, device, stream, pool,
         c10::str("a pool that PyTorch's allocator serves could not grow on cuda:", int{device}, ". ",
                  format_size(stats.allocated_bytes.current), " is allocated and ",
                  format_size(stats.reserved_bytes.current), " reserved",
                  limit == SIZE_MAX ? "" : ", under a limit of " + format_size(limit), ". The GPU has ",
                  format_size(free_bytes(device)), " free."));
  }

  // The native allocator tells the profiler itself.
  C10_NOINLINE void *adopt_native(void *ptr, size_t bytes, DeviceIndex device, cudaStream_t stream,
                                  MempoolId_t pool) {
    const BlockFacts facts{ptr, bytes, bytes, device, stream, pool};
    ledger.add(facts);
    if (history.enabled()) history.allocated(facts);
    return ptr;
  }

  // Tries the last resorts after a failed allocation, or throws. `pool` becomes the one that served.
  C10_NOINLINE vralloc_block recover(vralloc_status status, size_t bytes, DeviceIndex device,
                                     cudaStream_t stream, uint32_t flags, PoolChoice &pool) {
    if (status != VRALLOC_OUT_OF_MEMORY) check(status);
    std::string cause = vralloc_last_error();
    vralloc_block block{};
    if (pool.id == kNoPool) {
      for (const PoolChoice &spare : at(device).pools.spares()) {
        // With no room to grow, the native allocator turns to its own spare pools.
        const bool is_served = spare.native
                                   ? (block.ptr = native.try_allocate(bytes, device, stream)) != nullptr
                                   : take(bytes, device, stream, spare.handle, flags, block) == VRALLOC_OK;
        if (!is_served) continue;
        pool = spare;
        return block;
      }
    }
    if (flags != 0) {
      if (take(bytes, device, stream, pool.handle, 0, block) == VRALLOC_OK) return block;
      cause = vralloc_last_error();
    }
    fail(bytes, device, stream, pool.id, cause);
  }

  [[noreturn]] void fail(size_t bytes, DeviceIndex device, cudaStream_t stream, MempoolId_t pool,
                         const std::string &cause) {
    ++at(device).out_of_memory_errors;
    report_out_of_memory(bytes, device, stream, pool);
    // Batch-size finders look for the first sentence.
    C10_THROW_ERROR(OutOfMemoryError, "CUDA out of memory. Tried to allocate " +
                                          c10::CachingAllocator::format_size(bytes) +
                                          ". vralloc: " + cause + name_holders(history, device));
  }

  C10_NOINLINE vralloc_status free_with_care(void *ptr) {
    if (forked || Native::puts_off_free(ptr)) return VRALLOC_OK;
    const auto entry = ledger.take(ptr);
    const auto facts = entry ? entry : watched() ? facts_of(ptr) : std::nullopt;
    if (facts && history.enabled()) history.freeing(*facts);
    if (entry) {
      native.free(ptr, facts->device);
      return VRALLOC_OK;
    }
    if (const auto *trace = c10::impl::GPUTrace::get_trace()) {
      (*trace)->trace_gpu_memory_deallocation(c10::kCUDA, reinterpret_cast<uintptr_t>(ptr));
    }
    const auto status = vralloc_free_cached(ptr);
    if (facts && status == VRALLOC_OK) tell_profiler(*facts, -static_cast<int64_t>(facts->size));
    return status;
  }

  C10_NOINLINE void report_allocation(const BlockFacts &block) {
    if (history.enabled()) history.allocated(block);
    if (const auto *trace = c10::impl::GPUTrace::get_trace()) {
      (*trace)->trace_gpu_memory_allocation(c10::kCUDA, reinterpret_cast<uintptr_t>(block.ptr));
    }
    tell_profiler(block, static_cast<int64_t>(block.size));
  }

  static void tell_profiler(const BlockFacts &block, int64_t change) {
    if (!c10::memoryProfilingEnabled()) return;
    const vralloc_stats stats = stats_of(block.device);
    c10::reportMemoryUsageToProfiler(block.ptr, change, stats.allocated_bytes.current,
                                     stats.reserved_bytes.current, torch_device(block.device));
  }

  void report_out_of_memory(size_t bytes, DeviceIndex device, cudaStream_t stream, MempoolId_t pool) {
    const size_t free = free_bytes(device);
    const vralloc_stats stats = stats_of(device);
    // This event carries the device's free memory in place of an address.
    history.note(TraceEntry::OOM, {reinterpret_cast<void *>(free), bytes, bytes, device, stream, pool});
    c10::reportOutOfMemoryToProfiler(static_cast<int64_t>(bytes), stats.allocated_bytes.current,
                                     stats.reserved_bytes.current, torch_device(device));
    const size_t allowed = std::min<size_t>(stats.limit_bytes, total_bytes(device));
    for (const auto &observer : observers()) observer(device, bytes, allowed, free);
  }

  // A copy, since observers take the GIL and may take snapshots.
  std::vector<OutOfMemoryObserver> observers() {
    Lock lock(mutex_);
    return observers_;
  }

  std::mutex mutex_;
  std::array<std::unique_ptr<Gpu>, std::numeric_limits<DeviceIndex>::max()> gpus_;
  std::atomic<DeviceIndex> device_count_{0};
  std::vector<OutOfMemoryObserver> observers_;
};

}  // namespace vralloc_torch
