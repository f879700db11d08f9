// Which memory a new graph pool or `MemPool` gets. This finds the facts, and `_backing.py` decides.
#pragma once

#include <dlfcn.h>

#include "common.hpp"

namespace vralloc_torch {

enum class Backing : int { kLikeDefaultPool, kPlain, kNative };

// It takes the GIL, so no lock may be held.
inline Backing (*backing_chooser)(bool is_in_pool_scope, bool is_malloc_hooked, const char *settings);

// A preloaded library that replaces `cudaMalloc` expects to see the calls that fill a pool.
inline bool is_malloc_hooked() {
  const auto library_of = [](auto *function) {
    Dl_info info{};
    dladdr(reinterpret_cast<void *>(function), &info);
    return info.dli_fbase;
  };
  return library_of(static_cast<cudaError_t (*)(void **, size_t)>(&cudaMalloc)) !=
         library_of(&cudaGetDeviceCount);
}

inline Backing choose_backing() {
  return backing_chooser(pool_of_thread() != 0, is_malloc_hooked(), allocator_settings().c_str());
}

}  // namespace vralloc_torch
