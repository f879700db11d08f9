// RMM's containers and adaptors over the resource.
#include <rmm/cuda_stream.hpp>
#include <rmm/device_buffer.hpp>
#include <rmm/mr/failure_callback_resource_adaptor.hpp>
#include <rmm/mr/per_device_resource.hpp>
#include <vector>
#include <vralloc/rmm.hpp>

#include "expect.hpp"

void rmm_can_spill_and_retry(vralloc_device device) {
  const vralloc::pool pool(device, "limit:16MiB");
  vralloc::scoped_pool route(pool);
  vralloc::buffer hoard(device, 12 * MiB);
  const auto spill = [&](std::size_t, void*) {
    const bool had_some = !hoard.empty();
    hoard.reset();
    return had_some;
  };
  rmm::mr::failure_callback_resource_adaptor<> retrying(vralloc::rmm_resource(device), spill, nullptr);

  const cuda::stream_ref stream(cudaStreamLegacy);
  void* memory = retrying.allocate(stream, 12 * MiB, 256);
  EXPECT(hoard.empty() && range_of(memory).pool == pool.get());
  EXPECT(throws<rmm::out_of_memory>([&] { (void)retrying.allocate(stream, 12 * MiB, 256); }, "of memory"));
  retrying.deallocate(stream, memory, 12 * MiB, 256);
}

void containers_use_the_current_resource() {
  rmm::mr::set_current_device_resource(vralloc::rmm_resource());
  rmm::cuda_stream first, second;
  const std::vector<char> sent(MiB, 8);
  rmm::device_buffer column(sent.data(), MiB, first);
  EXPECT(range_of(column.data()).stream == first.value());
  column.resize(4 * MiB, first);
  first.synchronize();
  column.set_stream(second);

  std::vector<char> received(MiB);
  cudaMemcpy(received.data(), column.data(), MiB, cudaMemcpyDeviceToHost);
  EXPECT(received == sent && live_blocks(vralloc::gpu()) == 1);
}

int main() {
  rmm_can_spill_and_retry(vralloc::host());
  skip_without_gpu();
  rmm_can_spill_and_retry(vralloc::gpu());
  containers_use_the_current_resource();
  EXPECT(live_blocks(vralloc::gpu()) == 0);
  return failures != 0;
}
