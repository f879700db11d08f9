// vralloc through libvralloc.so, with default options.
#include <dlfcn.h>
#include <vralloc.h>

#include <optional>
#include <vector>

#include "../allocator.hpp"

namespace {

// The peers look up the thread's device on every call, so vralloc is made to as well.
constexpr vralloc_device kGpu{VRALLOC_GPU, VRALLOC_CURRENT};
constexpr vralloc_device kPinned{VRALLOC_PINNED, 0};

// The functions of one build. Both builds of a comparison are called through pointers, so neither has an edge.
class Library {
  template <class Function>
  Function find(Function linked, const char* name) const {
    void* found = handle_ ? dlsym(handle_, name) : reinterpret_cast<void*>(linked);
    if (!found) throw std::runtime_error(std::string("the other build has no ") + name);
    return reinterpret_cast<Function>(found);
  }

  static void* open(const std::string& path) {
    // Without deep binding, its calls to its own exports would reach the linked build.
    void* handle = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL | RTLD_DEEPBIND);
    if (!handle) throw std::runtime_error(dlerror());
    if (dlsym(handle, "vralloc_free") == reinterpret_cast<void*>(&vralloc_free))
      throw std::runtime_error(path + " is the file under test; to compare a build with itself, copy it");
    return handle;
  }

  void* handle_;

 public:
  // An empty path means the linked build.
  explicit Library(const std::string& path) : handle_(path.empty() ? nullptr : open(path)) {}

#define FUNCTION(name) decltype(&vralloc_##name) name = find(&vralloc_##name, "vralloc_" #name)
  FUNCTION(allocate);
  FUNCTION(allocate_with);
  FUNCTION(free);
  FUNCTION(last_error);
  FUNCTION(pool_create);
  FUNCTION(pool_release);
  FUNCTION(stats_get);
  FUNCTION(stream_attach);
  FUNCTION(stream_detach);
  FUNCTION(trim);
#undef FUNCTION

  void require(vralloc_status status) const {
    if (status == VRALLOC_OK) return;
    if (status == VRALLOC_OUT_OF_MEMORY) throw OutOfMemory();
    throw std::runtime_error(std::string("vralloc: ") + last_error());
  }
};

class Pool final : public Allocator {
 public:
  Pool(const Library& library, vralloc_device device) : library_(library), device_(device) {
    request_.struct_size = sizeof request_;
    library_.require(library_.pool_create(device_, nullptr, 0, &request_.pool));
  }
  ~Pool() override { library_.pool_release(request_.pool); }

  void* allocate(size_t bytes, cudaStream_t stream) override {
    vralloc_block block;
    library_.require(library_.allocate_with(device_, bytes, stream, &request_, &block));
    return block.ptr;
  }

  void free(void* ptr, size_t, cudaStream_t) override { library_.require(library_.free(ptr)); }

 private:
  const Library& library_;
  vralloc_device device_;
  vralloc_request request_{};
};

class Vralloc final : public Allocator {
 public:
  Vralloc(const std::string& path, vralloc_device device, std::optional<uint32_t> attach_flags)
      : library_(path), device_(device), attach_flags_(attach_flags) {}

  ~Vralloc() override {
    for (cudaStream_t stream : attached_) library_.stream_detach(device_, stream);
    library_.trim(device_, 0);
  }

  void* allocate(size_t bytes, cudaStream_t stream) override {
    vralloc_block block;
    library_.require(library_.allocate(device_, bytes, stream, &block));
    return block.ptr;
  }

  void free(void* ptr, size_t, cudaStream_t) override { library_.require(library_.free(ptr)); }

  void add_stream(cudaStream_t stream) override {
    add_lasting_stream(stream);
    if (attach_flags_) attached_.push_back(stream);
  }

  void add_lasting_stream(cudaStream_t stream) override {
    if (attach_flags_) library_.require(library_.stream_attach(device_, stream, *attach_flags_));
  }

  std::unique_ptr<Allocator> make_pool() override { return std::make_unique<Pool>(library_, device_); }

  PageCounts page_counts() override {
    vralloc_stats stats{};
    stats.struct_size = sizeof stats;
    library_.require(library_.stats_get(device_, &stats));
    return {stats.page_moves, stats.page_maps, stats.page_unmaps};
  }

 private:
  const Library library_;
  vralloc_device device_;
  std::optional<uint32_t> attach_flags_;
  std::vector<cudaStream_t> attached_;
};

}  // namespace

std::unique_ptr<Allocator> make_allocator(const std::string& name_and_build) {
  const size_t end = name_and_build.find(kBuildSeparator);
  const std::string name = name_and_build.substr(0, end);
  const std::string path = end == std::string::npos ? "" : name_and_build.substr(end + 1);
  if (name == "vralloc") return std::make_unique<Vralloc>(path, kGpu, 0);
  if (name == "vralloc-announcing") return std::make_unique<Vralloc>(path, kGpu, VRALLOC_STREAM_ANNOUNCES_CAPTURES);
  if (name == "vralloc-plain") return std::make_unique<Vralloc>(path, kGpu, std::nullopt);
  if (name == "vralloc-pinned") return std::make_unique<Vralloc>(path, kPinned, std::nullopt);
  return nullptr;
}
