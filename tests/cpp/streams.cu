// Buffers and pinned containers beside real streams that are still busy.
#include <algorithm>
#include <thread>
#include <vector>

#include "expect.hpp"

using vralloc::buffer;
constexpr std::size_t bytes = 16 * MiB;

__global__ void keep_busy() {
  for (const long long start = clock64(); clock64() - start < 100'000'000;) {
  }
}

cudaStream_t new_stream() {
  cudaStream_t stream = nullptr;
  EXPECT(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking) == cudaSuccess);
  return stream;
}

void write_late(buffer& target, cudaStream_t stream) {
  keep_busy<<<1, 1, 0, stream>>>();
  EXPECT(cudaMemsetAsync(target.data(), 1, bytes, stream) == cudaSuccess);
}

bool holds_only(const void* device_memory, char value) {
  std::vector<char> copy(bytes);
  EXPECT(cudaDeviceSynchronize() == cudaSuccess);
  EXPECT(cudaMemcpy(copy.data(), device_memory, bytes, cudaMemcpyDeviceToHost) == cudaSuccess);
  return std::count(copy.begin(), copy.end(), value) == bytes;
}

/// `scenario` frees a buffer under a late write. The limit forces the next one onto its memory.
template <class Scenario>
bool next_owner_is_safe(Scenario scenario) {
  vralloc::scoped_pool route(vralloc::pool(vralloc::gpu(), "limit:16MiB"));
  const cudaStream_t next_stream = new_stream();
  scenario(new_stream());
  buffer next(bytes, next_stream);
  EXPECT(cudaMemsetAsync(next.data(), 2, bytes, next_stream) == cudaSuccess);
  cudaStreamDestroy(next_stream);
  return holds_only(next.data(), 2);
}

void stream_dies_first(cudaStream_t stream) {
  buffer memory(bytes, stream);
  write_late(memory, stream);
  cudaStreamDestroy(stream);
}

void buffer_dies_first(cudaStream_t stream) {
  {
    vralloc::attached_stream guard(stream);
    buffer memory(bytes, guard);
    write_late(memory, stream);
  }
  cudaStreamDestroy(stream);
}

void guard_ends_before_the_last_use(cudaStream_t stream) {
  buffer memory(bytes, vralloc::attached_stream(stream));
  write_late(memory, stream);
  cudaStreamDestroy(stream);
}

void second_stream_dies_first(cudaStream_t stream) {
  buffer memory(bytes, nullptr);
  memory.use_on(stream);
  write_late(memory, stream);
  cudaStreamDestroy(stream);
}

void freed_on_a_named_stream(cudaStream_t stream) {
  buffer memory(bytes, stream);
  write_late(memory, stream);
  memory.reset_on(stream);
  cudaStreamDestroy(stream);
}

/// The null stream is another one when this file is built for per-thread default streams.
void default_stream(cudaStream_t unused) {
  buffer memory(bytes, nullptr);
  write_late(memory, nullptr);
  cudaStreamDestroy(unused);
}

/// A per-thread handle names another stream in the thread that frees.
void freed_by_another_thread(cudaStream_t unused) {
  buffer memory(bytes, cudaStreamPerThread);
  write_late(memory, cudaStreamPerThread);
  std::thread([&] { memory.reset(); }).join();
  cudaStreamDestroy(unused);
}

void a_pinned_vector_may_die_under_a_copy() {
  using pinned_bytes = std::vector<char, vralloc::pinned_allocator<char>>;
  const cudaStream_t stream = new_stream();
  buffer target(bytes);
  {
    pinned_bytes source(bytes, 3);
    cudaPointerAttributes attributes{};
    cudaPointerGetAttributes(&attributes, source.data());
    EXPECT(attributes.type == cudaMemoryTypeHost);
    keep_busy<<<1, 1, 0, stream>>>();
    cudaMemcpyAsync(target.data(), source.data(), bytes, cudaMemcpyHostToDevice, stream);
  }
  pinned_bytes next(bytes, 4);
  EXPECT(holds_only(target.data(), 3));
  cudaStreamDestroy(stream);
}

void a_buffer_may_die_in_a_capture() {
  const cudaStream_t stream = new_stream();
  buffer result(bytes);
  EXPECT(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal) == cudaSuccess);
  {
    buffer scratch(bytes, stream);
    cudaMemsetAsync(scratch.data(), 5, bytes, stream);
    cudaMemcpyAsync(result.data(), scratch.data(), bytes, cudaMemcpyDeviceToDevice, stream);
  }
  cudaGraph_t graph = nullptr;
  cudaGraphExec_t executable = nullptr;
  EXPECT(cudaStreamEndCapture(stream, &graph) == cudaSuccess);
  EXPECT(cudaGraphInstantiate(&executable, graph, 0) == cudaSuccess);

  buffer bystander(bytes, stream);
  cudaMemsetAsync(bystander.data(), 6, bytes, stream);
  EXPECT(cudaGraphLaunch(executable, stream) == cudaSuccess);
  EXPECT(holds_only(result.data(), 5) && holds_only(bystander.data(), 6));
  cudaGraphExecDestroy(executable);
  cudaGraphDestroy(graph);
  cudaStreamDestroy(stream);
}

int main() {
  skip_without_gpu();
  const vralloc_device device = buffer(0).device();
  EXPECT(device.kind == VRALLOC_CUDA && device.index == 0);

  EXPECT(next_owner_is_safe(stream_dies_first));
  EXPECT(next_owner_is_safe(buffer_dies_first));
  EXPECT(next_owner_is_safe(guard_ends_before_the_last_use));
  EXPECT(next_owner_is_safe(second_stream_dies_first));
  EXPECT(next_owner_is_safe(freed_on_a_named_stream));
  EXPECT(next_owner_is_safe(default_stream));
  EXPECT(next_owner_is_safe(freed_by_another_thread));
  a_pinned_vector_may_die_under_a_copy();
  a_buffer_may_die_in_a_capture();

  EXPECT(live_blocks(device) == 0 && live_blocks(vralloc::pinned()) == 0);
  EXPECT(cudaGetLastError() == cudaSuccess);
  return failures != 0;
}
