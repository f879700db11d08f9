// Tells trackers of the segments of `MemPool`s. NCCL registers those of a registered pool.
#pragma once

#include <map>

#include "common.hpp"

namespace vralloc_torch {

// One device's. A pool keeps its segments until it is released, so only that ends one.
class TrackedSegments {
 public:
  void add_tracker(const AllocatorTraceTracker &tracker) {
    Lock lock(mutex_);
    trackers_.push_back(tracker);
  }

  void allocated(void *ptr, MempoolId_t pool) {
    const auto block = block_at(ptr);
    if (!block || block->on_pages) return;  // A run of pages grows, so it cannot be registered once.
    Lock lock(mutex_);
    const Segment segment{block->segment_size, static_cast<DeviceIndex>(block->device.index),
                          static_cast<cudaStream_t>(block->stream), pool, made_};
    const auto [entry, is_new] = segments_.try_emplace(reinterpret_cast<size_t>(block->segment), segment);
    if (!is_new) return;
    ++made_;
    tell(TraceEntry::SEGMENT_ALLOC, entry->first, segment);
  }

  // Called before the pool's memory can go back to the driver.
  void releasing(MempoolId_t pool) {
    Lock lock(mutex_);
    std::map<int32_t, size_t> in_order;
    for (const auto &[address, segment] : segments_) {
      if (segment.pool == pool) in_order[segment.order] = address;
    }
    for (const auto &[order, address] : in_order) {
      tell(TraceEntry::SEGMENT_FREE, address, segments_.extract(address).mapped());
    }
  }

  // Ranks register their segments in the order of their making, which unlike addresses they share.
  int32_t order_of(size_t address) {
    Lock lock(mutex_);
    const auto found = segments_.find(address);
    return found == segments_.end() ? made_ : found->second.order;
  }

 private:
  struct Segment {
    size_t size;
    DeviceIndex device;
    cudaStream_t stream;
    MempoolId_t pool;
    int32_t order;
  };

  void tell(TraceEntry::Action action, size_t address, const Segment &segment) const {
    const TraceEntry entry(action, segment.device, address, segment.size, segment.stream, segment.pool,
                           c10::getApproximateTime());
    for (const auto &tracker : trackers_) tracker(entry);
  }

  std::mutex mutex_;
  std::vector<AllocatorTraceTracker> trackers_;
  std::map<size_t, Segment> segments_;
  int32_t made_ = 0;
};

}  // namespace vralloc_torch
