// RMM's pool, growing from nothing, and its arena, which takes all its memory at the start.
#include <rmm/error.hpp>
#include <rmm/mr/arena_memory_resource.hpp>
#include <rmm/mr/cuda_memory_resource.hpp>
#include <rmm/mr/pool_memory_resource.hpp>

#include "../allocator.hpp"

namespace {

template <class Resource>
class Rmm final : public Allocator {
 public:
  explicit Rmm(size_t initial_bytes) : resource_(rmm::mr::cuda_memory_resource{}, initial_bytes) {}

  void* allocate(size_t bytes, cudaStream_t stream) override {
    try {
      return resource_.allocate(cuda::stream_ref{stream}, bytes, rmm::CUDA_ALLOCATION_ALIGNMENT);
    } catch (const rmm::out_of_memory&) {
      throw OutOfMemory();
    }
  }

  void free(void* ptr, size_t bytes, cudaStream_t stream) override {
    resource_.deallocate(cuda::stream_ref{stream}, ptr, bytes, rmm::CUDA_ALLOCATION_ALIGNMENT);
  }

  std::unique_ptr<Allocator> make_pool() override { return std::make_unique<Rmm<rmm::mr::pool_memory_resource>>(0); }

 private:
  Resource resource_;
};

}  // namespace

std::unique_ptr<Allocator> make_allocator(const std::string& name) {
  constexpr size_t kLeftToDriver = 8 << 20;
  if (name == "rmm-pool") return std::make_unique<Rmm<rmm::mr::pool_memory_resource>>(0);
  if (name == "rmm-arena")
    return std::make_unique<Rmm<rmm::mr::arena_memory_resource>>(free_device_bytes() - kLeftToDriver);
  return nullptr;
}
