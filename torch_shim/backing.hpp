// Which memory a new graph pool or `MemPool` gets, and whether vralloc may serve PyTorch at all.
#pragma once

#include "settings.hpp"

namespace vralloc_torch {

enum class Backing { kLikeDefaultPool, kPlain, kNative };

// The value of VRALLOC_TORCH_POOLS, as read at the installation.
enum class Wish { kAuto, kPlain, kPages };
inline Wish wish = Wish::kAuto;

inline Wish read_wish() {
  const std::string word = word_in("VRALLOC_TORCH_POOLS");
  check_word(is_one_of(word, {"", "auto", "plain", "pages"}), "VRALLOC_TORCH_POOLS", "auto, plain or pages");
  return word == "plain" ? Wish::kPlain : word == "pages" ? Wish::kPages : Wish::kAuto;
}

// The file name of a preloaded library that replaces `cudaMalloc`, or nothing.
inline std::string malloc_hook() {
  const Dl_info library = library_of(static_cast<cudaError_t (*)(void **, size_t)>(&cudaMalloc));
  if (library.dli_fbase == library_of(&cudaGetDeviceCount).dli_fbase) return "";
  const std::string path = library.dli_fname;
  return path.substr(path.rfind('/') + 1);
}

// Whether such a library may need more than the pools, which PyTorch's allocator can serve.
inline bool must_step_aside() {
  const std::string hook = malloc_hook();
  if (hook.empty() || wish != Wish::kAuto) return false;
  return !hook.starts_with("torch_memory_saver") || is_one_of(word_in("TMS_INIT_ENABLE"), {"1", "true", "yes", "y"});
}

// A pool may be made before the group is, so until then the launcher's variables count.
inline bool has_other_ranks(int group_size) {
  if (group_size != 0) return group_size > 1;
  for (const char *count : {"WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_NTASKS"}) {
    if (std::getenv(count)) return word_in(count) != "1";
  }
  return std::getenv("MASTER_ADDR");
}

// Pages, which are tighter, unless other ranks may open the memory or NCCL may register it.
// It calls the client, so no lock may be held.
inline Backing choose_backing(bool is_mem_pool) {
  if (wish == Wish::kPages || (wish == Wish::kAuto && pool_of_thread() != 0)) return Backing::kLikeDefaultPool;
  if (!malloc_hook().empty()) return Backing::kNative;
  if (!is_one_of(option_value("strategy"), {"auto", "pages"})) return Backing::kLikeDefaultPool;
  const int group_size = client.group_size();
  const bool may_be_registered = is_mem_pool && group_size == 1 && option_value("overflow") == "none";
  const bool is_shared = (has_other_ranks(group_size) || may_be_registered) && !is_expandable(allocator_settings());
  return wish == Wish::kPlain || is_shared ? Backing::kPlain : Backing::kLikeDefaultPool;
}

// For a library that opens ordinary tensors by CUDA IPC. Under expandable segments its own guards speak.
inline bool may_give_tensors_plain_memory() {
  return wish != Wish::kPages && !is_expandable(settings_in_environment());
}

}  // namespace vralloc_torch
