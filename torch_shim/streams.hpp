// Tells PyTorch's own streams, which are never destroyed, from external ones, which may be.
#pragma once

#include <c10/cuda/CUDAGuard.h>

#include <array>

#include "common.hpp"

namespace vralloc_torch {

// One device's streams that are attached to vralloc, so that frees on them record no event.
class OwnStreams {
 public:
  // An external stream's id is its handle, and a pooled stream's is a small number.
  static bool is_own(c10::cuda::CUDAStream stream, cudaStream_t handle) {
    const auto id = static_cast<uintptr_t>(stream.id());
    return handle == nullptr || (id < kMost && id != reinterpret_cast<uintptr_t>(handle));
  }

  // The first call for a stream that PyTorch owns attaches it.
  void attach(c10::cuda::CUDAStream stream, cudaStream_t handle) {
    if (handle == nullptr || !is_own(stream, handle)) return;
    const auto id = static_cast<uintptr_t>(stream.id());
    if (C10_UNLIKELY(attached_[id].load(std::memory_order_acquire) == nullptr)) {
      // Attachments are counted and these never end, so two threads may both attach.
      // Its captures are not announced, since any library may begin one behind PyTorch's back.
      check(vralloc_stream_attach(gpu(stream.device_index()), handle, 0));
      attached_[id].store(handle, std::memory_order_release);
    }
  }

  // A blocking stream, whose events therefore follow the default stream's work. It is never destroyed.
  cudaStream_t behind_default(c10::Device device) {
    cudaStream_t handle = behind_default_;
    if (handle) return handle;
    const c10::cuda::CUDAGuard guard(device);
    C10_CUDA_CHECK(cudaStreamCreate(&handle));
    return behind_default_ = handle;
  }

 private:
  static constexpr size_t kMost = 1024;

  std::array<std::atomic<cudaStream_t>, kMost> attached_{};
  std::atomic<cudaStream_t> behind_default_{nullptr};
};

}  // namespace vralloc_torch
