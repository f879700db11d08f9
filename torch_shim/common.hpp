// Names and checks that every part of the shim uses.
#pragma once

#include <dlfcn.h>
#include <vralloc.h>

#include <mutex>
#include <optional>
#include <vector>

#include "versions.hpp"

namespace vralloc_torch {

using Lock = std::lock_guard<std::mutex>;

constexpr MempoolId_t kNoPool{0, 0};

inline vralloc_device gpu(DeviceIndex index) { return {VRALLOC_CUDA, index}; }

inline c10::Device torch_device(DeviceIndex index) { return {c10::kCUDA, index}; }

inline void check(vralloc_status status) {
  TORCH_CHECK_WITH(OutOfMemoryError, status != VRALLOC_OUT_OF_MEMORY,
                   "CUDA out of memory. vralloc: ", vralloc_last_error());
  TORCH_CHECK(status == VRALLOC_OK, "vralloc: ", vralloc_last_error());
}

// Waits for the device as PyTorch's own would. Idle host pages stay, as PyTorch's pinned memory does.
inline void empty_cache_of(DeviceIndex device) {
  check(vralloc_trim_with(gpu(device), 0, 0, VRALLOC_TRIM_WAIT | VRALLOC_TRIM_KEEP_HOST_PAGES));
}

// The loaded library that holds a function or a return address.
inline Dl_info library_of(auto *code) {
  Dl_info info{};
  dladdr(reinterpret_cast<const void *>(code), &info);
  return info;
}

// One of the C interface's growable structs, zeroed and with its size filled in.
template <class Struct> Struct sized() {
  Struct value{};
  value.struct_size = sizeof value;
  return value;
}

inline vralloc_stats stats_of(DeviceIndex device) {
  auto stats = sized<vralloc_stats>();
  check(vralloc_stats_get(gpu(device), &stats));
  return stats;
}

// The pool that `vralloc.Pool.use()` or `vralloc::scoped_pool` has given this thread, or 0.
inline vralloc_pool pool_of_thread() {
  vralloc_pool pool = 0;
  check(vralloc_pool_of_thread(&pool));
  return pool;
}

inline size_t total_bytes(DeviceIndex device) {
  auto info = sized<vralloc_device_info>();
  check(vralloc_device_info_get(gpu(device), &info));
  return info.total_bytes;
}

inline size_t free_bytes(DeviceIndex device) {
  size_t free = 0, total = 0;
  check(vralloc_device_memory_get(gpu(device), &free, &total));
  return free;
}

inline std::vector<vralloc_range> ranges_of(DeviceIndex device) {
  std::vector<vralloc_range> ranges;
  const auto append = [](const vralloc_range *range, void *user) noexcept {
    static_cast<std::vector<vralloc_range> *>(user)->push_back(*range);
  };
  check(vralloc_ranges_visit(gpu(device), append, &ranges));
  return ranges;
}

// The live block around `ptr`, if it is vralloc's.
inline std::optional<vralloc_range> block_at(const void *ptr) {
  auto range = sized<vralloc_range>();
  if (vralloc_pointer_query(ptr, &range) != VRALLOC_OK) return std::nullopt;
  return range;
}

// What the profiler and the history are told about a block.
struct BlockFacts {
  void *ptr;
  size_t size;
  size_t requested_size;
  DeviceIndex device;
  cudaStream_t stream;
  MempoolId_t pool;
};

}  // namespace vralloc_torch
