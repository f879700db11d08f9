// Saves and restores which blocks of a pool are live, for `torch.compile`'s graph trees.
#pragma once

#include "common.hpp"

namespace vralloc_torch {

inline std::vector<vralloc_saved_block> live_blocks(vralloc_pool pool) {
  std::vector<vralloc_saved_block> blocks;
  size_t count = 0;
  do {  // Another thread may allocate between the count and the copy.
    blocks.resize(count);
    check(vralloc_pool_save(pool, blocks.data(), blocks.size(), &count));
  } while (count > blocks.size());
  blocks.resize(count);
  return blocks;
}

struct Checkpoint final : AllocatorState {
  explicit Checkpoint(vralloc_pool saved) : pool(saved), blocks(live_blocks(saved)) {}

  const vralloc_pool pool;
  const std::vector<vralloc_saved_block> blocks;
};

inline bool has_exactly(vralloc_pool pool, const std::unordered_set<void *> &expected) {
  const auto blocks = live_blocks(pool);
  return blocks.size() == expected.size() &&
         std::all_of(blocks.begin(), blocks.end(),
                     [&](const auto &block) { return expected.count(block.ptr) != 0; });
}

}  // namespace vralloc_torch
