// Converts vralloc's statistics to PyTorch's.
#pragma once

#include "pools.hpp"

namespace vralloc_torch {

using c10::CachingAllocator::Stat;
using c10::CachingAllocator::StatArray;

template <class Source> void add(Stat &sum, const Source &part) {
  sum.current += part.current;
  sum.peak += part.peak;
  sum.allocated += part.allocated;
  sum.freed += part.freed;
}

inline void add(StatArray &sum, const vralloc_stat &all, const vralloc_stat &small,
                const vralloc_stat &large) {
  add(sum[0], all);
  add(sum[1], small);
  add(sum[2], large);
}

inline DeviceStats device_stats(DeviceIndex device, Pools &pools, const Native &native) {
  CUDAAllocator *const native_pools = native.if_started();
  DeviceStats sum = native_pools ? native_pools->getDeviceStats(device) : DeviceStats{};
  const vralloc_stats ours = stats_of(device);
  const auto add_ours = [&](auto to, auto all, auto of_class) {
    add(sum.*to, ours.*all, ours.small_pool.*of_class, ours.large_pool.*of_class);
  };
  for_shared_figures([&](auto to, auto all, auto of_class) {
    sum.*to = {};
    add_ours(to, all, of_class);
  });
  add_ours(&DeviceStats::inactive_split, &vralloc_stats::inactive_split, &vralloc_class_stats::inactive_split);
  add_ours(&DeviceStats::inactive_split_bytes, &vralloc_stats::inactive_split_bytes,
           &vralloc_class_stats::inactive_split_bytes);
  sum.num_alloc_retries += ours.num_alloc_retries;
  sum.num_sync_all_streams = ours.num_sync_all_streams;
  sum.num_device_alloc = ours.num_device_alloc;
  sum.num_device_free = ours.num_device_free;
  sum.max_split_size = -1;  // PyTorch's value for "any block may be split".
  if constexpr (kCountsPrivatePools) {
    for (const auto &[handle, id] : pools.ids()) {
      auto pool = sized<vralloc_stats>();
      if (vralloc_pool_stats_get(handle, &pool) != VRALLOC_OK) continue;
      add(*reserved_by_pool(sum, id), pool.reserved_bytes, pool.small_pool.reserved_bytes,
          pool.large_pool.reserved_bytes);
    }
  }
  return sum;
}

// The largest block that could be allocated now. Idle pages can be moved, so they all count.
inline size_t available_bytes(DeviceIndex device) {
  const size_t free = free_bytes(device);
  const vralloc_stats stats = stats_of(device);
  const size_t limit = stats.initialized ? stats.limit_bytes : SIZE_MAX;
  const size_t reachable = std::min<size_t>(limit, free + stats.reserved_bytes.current);
  return reachable - std::min<size_t>(reachable, stats.active_bytes.current);
}

}  // namespace vralloc_torch
