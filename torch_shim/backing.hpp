// Which memory a new graph pool or `MemPool` gets. This finds the facts, and `_backing.py` decides.
#pragma once

#include "common.hpp"

namespace vralloc_torch {

enum class Backing : int { kLikeDefaultPool, kPlain, kNative };

// It takes the GIL, so no lock may be held.
inline Backing (*backing_chooser)(bool is_mem_pool, bool is_in_pool_scope, const char *settings);

// The path of a preloaded library that replaces `cudaMalloc`, or null.
inline const char *malloc_hook() {
  const Dl_info library = library_of(static_cast<cudaError_t (*)(void **, size_t)>(&cudaMalloc));
  return library.dli_fbase == library_of(&cudaGetDeviceCount).dli_fbase ? nullptr : library.dli_fname;
}

inline Backing choose_backing(bool is_mem_pool) {
  return backing_chooser(is_mem_pool, pool_of_thread() != 0, allocator_settings().c_str());
}

}  // namespace vralloc_torch
