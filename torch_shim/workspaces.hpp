// Keeps cuBLAS's workspaces out of the user's pools. PyTorch makes one at a stream's first matrix
// product and shares it with all later ones, which must not suffer when that pool sleeps.
#pragma once

#include <dlfcn.h>
#include <execinfo.h>

#include <cstring>
#include <unordered_map>

#include "common.hpp"

namespace vralloc_torch {

class Workspaces {
 public:
  // Whether the allocation that will return to `caller` is a workspace that would go to the thread's pool.
  static bool is_at_risk(void *caller) { return C10_UNLIKELY(pool_of_thread() != 0) && is_workspace(caller); }

 private:
  // Nothing but its caller tells a workspace from a tensor. PyTorch has only a few such callers.
  C10_NOINLINE static bool is_workspace(void *caller) {
    static thread_local std::unordered_map<void *, bool> known;
    const auto [entry, is_new] = known.try_emplace(caller, false);
    if (!is_new) return entry->second;
    void *frames[8];
    void **const end = frames + backtrace(frames, std::size(frames));
    void **const first = std::find(frames, end, caller);
    return entry->second = std::any_of(first, std::min(first + kFramesAsked, end), is_in_blas_setup);
  }

  static bool is_in_blas_setup(void *address) {
    Dl_info info;
    return dladdr(address, &info) && info.dli_sname && std::strstr(info.dli_sname, "CUDABlas");
  }

  // The function that allocates has no public name in some releases, but its callers have.
  static constexpr int kFramesAsked = 3;
};

}  // namespace vralloc_torch
