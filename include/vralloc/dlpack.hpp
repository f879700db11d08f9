// Handing a buffer to another framework, with no copy.
#pragma once

#include <vralloc/buffer.hpp>

// PyTorch has its own copy, <ATen/dlpack.h>, which serves as well if it is included first.
#ifndef DLPACK_DLPACK_H_
#include <dlpack/dlpack.h>
#endif

#include <memory>
#include <string>

struct DLManagedTensorVersioned;  // Absent before DLPack 1.0.

namespace vralloc {
namespace detail {

inline DLDevice dlpack_device(vralloc_device device) {
  // Few consumers know DLPack's types for pinned memory, and all of them can use it as the CPU's.
  if (!vralloc_kind_is_gpu(device.kind)) return {kDLCPU, 0};
  return {vralloc_gpu_kind() == VRALLOC_HIP ? kDLROCM : kDLCUDA, std::max(device.index, 0)};
}

/// The strides of a row-major tensor, which must fit in `bytes`.
inline std::vector<std::int64_t> dense_strides(const std::vector<std::int64_t>& shape, DLDataType type,
                                               std::size_t bytes) {
  std::vector<std::int64_t> strides(shape.size());
  std::int64_t count = 1, bits = 0;
  bool is_valid = type.bits != 0 && type.lanes != 0;
  for (std::size_t axis = shape.size(); is_valid && axis-- > 0;) {
    strides[axis] = count;
    is_valid = shape[axis] >= 0 && !__builtin_mul_overflow(count, shape[axis], &count);
  }
  is_valid = is_valid && !__builtin_mul_overflow(count, type.bits * type.lanes, &bits);
  if (is_valid && (static_cast<std::uint64_t>(bits) + 7) / 8 <= bytes) return strides;
  const std::string message = "that shape and type do not fit a buffer of " + std::to_string(bytes) + " bytes";
  throw error(VRALLOC_INVALID_ARGUMENT, message.c_str());
}

}  // namespace detail

/// Makes a row-major tensor that owns the memory. If it throws, `source` keeps it.
///
/// `Managed` is `DLManagedTensorVersioned`, or the older `DLManagedTensor`. DLPack carries no stream,
/// so order the consumer's work after the buffer's stream yourself. The deleter may run on any thread,
/// and the memory is reused only after all work queued on the device.
template <class Managed = DLManagedTensorVersioned>
[[nodiscard]] Managed* to_dlpack(buffer&& source, DLDataType type, std::vector<std::int64_t> shape) {
  struct owner {
    Managed managed{};
    std::vector<std::int64_t> shape, strides;
    void* memory = nullptr;
  };
  auto made = std::make_unique<owner>();
  made->strides = detail::dense_strides(shape, type, source.size());
  made->shape = std::move(shape);
  made->memory = source.release();

  Managed& managed = made->managed;
  if constexpr (!std::is_same_v<Managed, DLManagedTensor>) managed.version = {1, 0};
  managed.dl_tensor = {made->memory, detail::dlpack_device(source.device()),
                       static_cast<std::int32_t>(made->shape.size()), type, made->shape.data(),
                       made->strides.data(), 0};
  managed.deleter = [](Managed* self) {
    const std::unique_ptr<owner> last(static_cast<owner*>(self->manager_ctx));
    detail::warn(vralloc_free_on(last->memory, VRALLOC_NO_STREAM));
  };
  managed.manager_ctx = made.release();
  return &managed;
}

}  // namespace vralloc
