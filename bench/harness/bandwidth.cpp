// How fast the GPU reads and writes an allocator's memory.
#include "harness.hpp"

namespace {

constexpr size_t kBlockBytes = 2048 * kMiB;

// Each thread copies 16 bytes. It is PTX so that the benchmark builds without nvcc.
constexpr char kCopyKernel[] = R"(
.version 7.0
.target sm_75
.address_size 64
.visible .entry copy(.param .u64 to, .param .u64 from) {
  .reg .u32 block, width, thread, index;
  .reg .u64 offset, target, source, low, high;
  mov.u32 block, %ctaid.x;
  mov.u32 width, %ntid.x;
  mov.u32 thread, %tid.x;
  mad.lo.u32 index, block, width, thread;
  mul.wide.u32 offset, index, 16;
  ld.param.u64 target, [to];
  ld.param.u64 source, [from];
  add.u64 target, target, offset;
  add.u64 source, source, offset;
  ld.global.v2.u64 {low, high}, [source];
  st.global.v2.u64 [target], {low, high};
  ret;
})";

template <class Enqueue>
double median_seconds(cudaStream_t stream, Enqueue enqueue) {
  std::vector<cudaEvent_t> marks(12);
  for (cudaEvent_t& mark : marks) check(cudaEventCreate(&mark));
  for (cudaEvent_t mark : marks) {
    check(enqueue());
    check(cudaEventRecord(mark, stream));
  }
  check(cudaStreamSynchronize(stream));
  std::vector<double> seconds;
  for (size_t i = 1; i < marks.size(); ++i) {
    float milliseconds;
    check(cudaEventElapsedTime(&milliseconds, marks[i - 1], marks[i]));
    seconds.push_back(milliseconds / 1e3);
  }
  for (cudaEvent_t mark : marks) check(cudaEventDestroy(mark));
  return quantile(seconds, 0.5);
}

// Leaves holes with room for both blocks, none of which is large enough for one. Returns what stays live.
std::vector<void*> leave_holes(Allocator& allocator, cudaStream_t stream, size_t block_bytes) {
  constexpr size_t kHoleBytes = 128 * kMiB;
  std::vector<void*> freed, kept;
  for (size_t hole = 0; hole <= 2 * kBlockBytes / kHoleBytes; ++hole) {
    for (size_t i = 0; i < kHoleBytes / block_bytes; ++i) freed.push_back(allocator.allocate(block_bytes, stream));
    kept.push_back(allocator.allocate(block_bytes, stream));
  }
  for (void* ptr : freed) allocator.free(ptr, block_bytes, stream);
  return kept;
}

}  // namespace

Figures measure_bandwidth(const std::string& name, size_t earlier_block_bytes) {
  static const cudaKernel_t kernel = load_kernel(kCopyKernel, "copy");
  const Streams streams(1);
  const cudaStream_t stream = streams[0];
  const Trial trial(name, streams);
  std::vector<void*> kept;
  if (earlier_block_bytes) kept = leave_holes(*trial, stream, earlier_block_bytes);
  void* from = trial->allocate(kBlockBytes, stream);
  void* to = trial->allocate(kBlockBytes, stream);
  void* arguments[] = {&to, &from};
  constexpr unsigned kThreads = 256, kGrid = kBlockBytes / 16 / kThreads;

  const auto fill = [&] { return cudaMemsetAsync(from, 0x5a, kBlockBytes, stream); };
  const auto launch = [&] { return cudaLaunchKernel(kernel, kGrid, kThreads, arguments, 0, stream); };
  const auto copy = [&] { return cudaMemcpyAsync(to, from, kBlockBytes, cudaMemcpyDeviceToDevice, stream); };
  Figures figures;
  figures.add("memset", kBlockBytes / median_seconds(stream, fill));
  figures.add("kernel", 2 * kBlockBytes / median_seconds(stream, launch));
  figures.add("copy", 2 * kBlockBytes / median_seconds(stream, copy));

  trial->free(from, kBlockBytes, stream);
  trial->free(to, kBlockBytes, stream);
  for (void* ptr : kept) trial->free(ptr, earlier_block_bytes, stream);
  return figures;
}
