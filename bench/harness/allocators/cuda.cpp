// The allocators of the CUDA runtime.
#include "../allocator.hpp"

namespace {

struct Malloc final : Allocator {
  void* allocate(size_t bytes, cudaStream_t) override {
    void* ptr;
    check(cudaMalloc(&ptr, bytes));
    return ptr;
  }
  void free(void* ptr, size_t, cudaStream_t) override { check(cudaFree(ptr)); }
};

struct MallocHost final : Allocator {
  void* allocate(size_t bytes, cudaStream_t) override {
    void* ptr;
    check(cudaMallocHost(&ptr, bytes));
    return ptr;
  }
  void free(void* ptr, size_t, cudaStream_t) override { check(cudaFreeHost(ptr)); }
};

void keep_everything(cudaMemPool_t pool) {
  uint64_t threshold = UINT64_MAX;
  check(cudaMemPoolSetAttribute(pool, cudaMemPoolAttrReleaseThreshold, &threshold));
}

class OwnPool final : public Allocator {
 public:
  OwnPool() {
    cudaMemPoolProps properties{};
    properties.allocType = cudaMemAllocationTypePinned;
    properties.location = {cudaMemLocationTypeDevice, 0};
    // A pool reserves addresses for its largest size, by default more than the whole card.
    properties.maxSize = size_t{1} << 30;
    check(cudaMemPoolCreate(&pool_, &properties));
    keep_everything(pool_);
  }
  ~OwnPool() override { cudaMemPoolDestroy(pool_); }

  void* allocate(size_t bytes, cudaStream_t stream) override {
    void* ptr;
    check(cudaMallocFromPoolAsync(&ptr, bytes, pool_, stream));
    return ptr;
  }
  void free(void* ptr, size_t, cudaStream_t stream) override { check(cudaFreeAsync(ptr, stream)); }

 private:
  cudaMemPool_t pool_;
};

class MallocAsync final : public Allocator {
 public:
  MallocAsync() {
    check(cudaDeviceGetDefaultMemPool(&pool_, 0));
    keep_everything(pool_);
  }
  ~MallocAsync() override { cudaMemPoolTrimTo(pool_, 0); }

  void* allocate(size_t bytes, cudaStream_t stream) override {
    void* ptr;
    check(cudaMallocAsync(&ptr, bytes, stream));
    return ptr;
  }
  void free(void* ptr, size_t, cudaStream_t stream) override { check(cudaFreeAsync(ptr, stream)); }
  std::unique_ptr<Allocator> make_pool() override { return std::make_unique<OwnPool>(); }

 private:
  cudaMemPool_t pool_;
};

}  // namespace

std::unique_ptr<Allocator> make_allocator(const std::string& name) {
  if (name == "malloc") return std::make_unique<Malloc>();
  if (name == "malloc-host") return std::make_unique<MallocHost>();
  if (name == "async") return std::make_unique<MallocAsync>();
  return nullptr;
}
