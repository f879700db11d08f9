// PyTorch's pinned memory from vralloc, which does not round it to powers of two.
#pragma once

#include <c10/cuda/CUDAGuard.h>

#include <cstring>

#include "statistics.hpp"

namespace vralloc_torch {

class PinnedAllocator final : public HostAllocatorWithPools {
 public:
  using HostAllocatorWithPools::HostAllocatorWithPools;

  c10::DataPtr allocate(size_t bytes) override {
    if (is_for_native()) return native().allocate(bytes);
    // Pinning needs a context, and a loader's thread must not make one on another rank's GPU.
    c10::cuda::OptionalCUDAGuard guard;
    if (const auto device = c10::cuda::getDeviceIndexWithPrimaryContext()) guard.set_index(*device);
    vralloc_block block;
    check(vralloc_allocate(kPinned, bytes, VRALLOC_NO_STREAM, &block));
    return {block.ptr, block.ptr, &deleter, c10::kCPU};
  }

  c10::DeleterFnPtr raw_deleter() const override { return nullptr; }  // It hands out two kinds.

  // Called after each asynchronous copy, with any CPU tensor. `context` is that of its storage.
  bool record_event(void *ptr, void *context, c10::Stream stream) override {
    for (void *const start : {context, ptr}) {
      const auto block = block_at(start);
      if (!block || block->device.kind != VRALLOC_PINNED) continue;
      const c10::cuda::CUDAGuard guard(stream.device_index());
      check(vralloc_block_use(block->ptr, c10::cuda::CUDAStream(stream).stream()));
      return true;
    }
    return native().record_event(ptr, context, stream);
  }

  void empty_cache() override {
    check(vralloc_trim(kPinned, 0));
    native().empty_cache();
  }

  void copy_data(void *to, const void *from, size_t bytes) const override { std::memcpy(to, from, bytes); }

  at::HostStats get_stats() override {
    at::HostStats sum = native().get_stats();
    auto ours = sized<vralloc_stats>();
    check(vralloc_stats_get(kPinned, &ours));
    const auto [blocks, block_bytes, segments, segment_bytes] = host_figures(sum);
    add(*blocks, ours.active);
    add(*block_bytes, ours.active_bytes);
    add(*segments, ours.segment);
    add(*segment_bytes, ours.reserved_bytes);
    sum.num_host_alloc += ours.num_device_alloc;
    sum.num_host_free += ours.num_device_free;
    return sum;
  }

  void reset_accumulated_stats() override {
    check(vralloc_stats_reset(kPinned, VRALLOC_RESET_TOTALS));
    native().reset_accumulated_stats();
  }

  void reset_peak_stats() override {
    check(vralloc_stats_reset(kPinned, VRALLOC_RESET_PEAKS));
    native().reset_peak_stats();
  }

 private:
  static constexpr vralloc_device kPinned{VRALLOC_PINNED, 0};

  // Only the streams that were recorded can still be using it.
  static void deleter(void *ptr) {
    if (vralloc_free_idle(ptr) != VRALLOC_OK) {
      TORCH_WARN("vralloc could not free a pinned tensor: ", vralloc_last_error());
    }
  }
};

}  // namespace vralloc_torch
