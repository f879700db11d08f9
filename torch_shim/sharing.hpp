// The handles that `torch.multiprocessing` sends between processes.
#pragma once

#include <cstring>
#include <string_view>

#include "common.hpp"

namespace vralloc_torch {

// PyTorch reads a handle's first byte as its version, so its own allocator refuses this one.
constexpr std::string_view kHandlePrefix = "vralloc:";

inline ShareableHandle export_block(void *ptr) {
  const auto block = block_at(ptr);
  TORCH_CHECK(block, "only tensors that vralloc allocated can be sent to another process: ",
              vralloc_last_error());
  auto share = sized<vralloc_share>();
  check(vralloc_share_export(block->ptr, &share));
  std::string handle(kHandlePrefix);
  handle.append(reinterpret_cast<const char *>(&share), sizeof share);
  return {static_cast<char *>(ptr) - static_cast<char *>(block->ptr), std::move(handle)};
}

inline bool is_our_handle(std::string_view handle) {
  return handle.substr(0, kHandlePrefix.size()) == kHandlePrefix;
}

inline std::shared_ptr<void> open_block(DeviceIndex device, std::string_view handle) {
  handle.remove_prefix(kHandlePrefix.size());
  vralloc_share share;
  TORCH_CHECK(handle.size() == sizeof share, "the tensor was sent by another version of vralloc");
  std::memcpy(&share, handle.data(), sizeof share);
  vralloc_block block;
  check(vralloc_share_open(gpu(device), &share, &block));
  return {block.ptr, [](void *ptr) {
            if (vralloc_share_close(ptr) != VRALLOC_OK) TORCH_WARN("vralloc: ", vralloc_last_error());
          }};
}

// Frees the sent tensors that their receivers have finished with.
inline void collect_sent_tensors() {
  auto *const registry = c10::FreeCudaMemoryCallbacksRegistry();
  for (const std::string &name : registry->Keys()) registry->Create(name)->Execute();
}

}  // namespace vralloc_torch
