// Tells PyTorch's own streams, which are never destroyed, from external ones, which may be.
#pragma once

#include <c10/cuda/CUDAGuard.h>

#include <array>

#include "common.hpp"

namespace vralloc_torch {

// One device's streams that are attached to vralloc, so that frees on them record no event.
class OwnStreams {
 public:
  // The first call for a stream that PyTorch owns attaches it.
  void attach(c10::cuda::CUDAStream stream, cudaStream_t handle) {
    const auto id = static_cast<uintptr_t>(stream.id());
    if (handle == nullptr) return;
    // An external stream's id is its handle, and a pooled stream's is a small number.
    if (id >= attached_.size() || id == reinterpret_cast<uintptr_t>(handle)) return;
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
  std::array<std::atomic<cudaStream_t>, 1024> attached_{};
  std::atomic<cudaStream_t> behind_default_{nullptr};
};

}  // namespace vralloc_torch
