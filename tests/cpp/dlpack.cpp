// Buffers as DLPack tensors. The libtorch tests have a real consumer.
#include <thread>
#include <vralloc/dlpack.hpp>

#include "expect.hpp"

int main() {
  const vralloc_device device = has_gpu() ? vralloc::gpu(0) : vralloc::host();
  const DLDataType half{kDLFloat, 16, 1};
  vralloc::buffer memory(device, 48);
  void* const address = memory.data();

  const auto is_refused = [&](std::vector<std::int64_t> shape) {
    return throws<vralloc::error>([&] { (void)vralloc::to_dlpack(std::move(memory), half, shape); }, "48 bytes");
  };
  EXPECT(is_refused({25}) && is_refused({-2, -3}) && is_refused({1LL << 32, 1LL << 32}));
  EXPECT(memory.data() == address);

  DLManagedTensorVersioned* const managed = vralloc::to_dlpack(std::move(memory), half, {2, 3, 4});
  const DLTensor& tensor = managed->dl_tensor;
  EXPECT(memory.empty() && managed->version.major == 1 && managed->flags == 0);
  EXPECT(tensor.data == address && tensor.ndim == 3 && tensor.shape[1] == 3 && tensor.dtype.bits == 16);
  EXPECT(tensor.strides[0] == 12 && tensor.strides[1] == 4 && tensor.strides[2] == 1);
  EXPECT((tensor.device.device_type == kDLCPU) == !has_gpu() && live_blocks(device) == 1);
  std::thread(managed->deleter, managed).join();
  EXPECT(live_blocks(device) == 0);

  DLManagedTensor* const empty = vralloc::to_dlpack<DLManagedTensor>(vralloc::buffer(device, 0), half, {0, 5});
  EXPECT(empty->dl_tensor.data == nullptr && empty->dl_tensor.shape[1] == 5);
  empty->deleter(empty);
  return failures != 0;
}
