// The few blocks that PyTorch's own allocator has served. Empty in most programs.
#pragma once

#include <unordered_map>

#include "common.hpp"

namespace vralloc_torch {

class Ledger {
 public:
  bool empty() const { return count_.load(std::memory_order_relaxed) == 0; }

  void add(const BlockFacts &block) {
    Lock lock(mutex_);
    entries_.insert_or_assign(block.ptr, block);
    count_ = entries_.size();
  }

  bool is_native(void *ptr) {
    if (empty()) return false;
    Lock lock(mutex_);
    return entries_.count(ptr);
  }

  std::optional<BlockFacts> take(void *ptr) {
    if (empty()) return std::nullopt;
    Lock lock(mutex_);
    auto node = entries_.extract(ptr);
    count_ = entries_.size();
    return node ? std::optional(node.mapped()) : std::nullopt;
  }

 private:
  std::mutex mutex_;
  std::unordered_map<void *, BlockFacts> entries_;
  std::atomic<size_t> count_{0};
};

}  // namespace vralloc_torch
