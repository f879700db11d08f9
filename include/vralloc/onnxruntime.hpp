// ONNX Runtime's CUDA provider, with vralloc in place of its arena.
#pragma once

#include <vralloc/core.hpp>

#include <onnxruntime_cxx_api.h>

#include <charconv>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

static_assert(ORT_API_VERSION >= 23, "vralloc needs ONNX Runtime 1.23 or later");

namespace vralloc::onnxruntime {

using provider_options = std::map<std::string, std::string>;

namespace detail {

/// It is registered with the environment, since the C interface drops the provider's own options
/// for an external allocator.
class allocator : public OrtAllocator {
 public:
  /// Never destroyed: a session's outputs may be freed while the process exits.
  static allocator& of_gpu(std::int32_t index) {
    static std::mutex mutex;
    static auto& made = *new std::map<std::int32_t, allocator>;
    const std::lock_guard<std::mutex> lock(mutex);
    return made.try_emplace(index, index).first->second;
  }

  explicit allocator(std::int32_t index)
      : OrtAllocator{}, device_(gpu(index)), info_("Cuda", OrtDeviceAllocator, index, OrtMemTypeDefault) {
    vralloc_free_hook unused = nullptr;
    check(vralloc_hooks_get(device_, &hook_, &unused));
    version = 23;
    Info = [](const OrtAllocator* self) -> const OrtMemoryInfo* { return static_cast<const allocator*>(self)->info_; };
    Alloc = Reserve = [](OrtAllocator* self, std::size_t bytes) {
      return static_cast<allocator*>(self)->allocate(bytes, nullptr);
    };
    AllocOnStream = [](OrtAllocator* self, std::size_t bytes, OrtSyncStream* stream) {
      return static_cast<allocator*>(self)->allocate(bytes, stream);
    };
    Free = [](OrtAllocator*, void* ptr) { vralloc::detail::warn(vralloc_free(ptr)); };
  }

 private:
  /// It throws, as the arena does: not every caller checks for null.
  void* allocate(std::size_t bytes, OrtSyncStream* stream) {
    // ONNX Runtime's worker threads count on the allocator to give them a context.
    [[maybe_unused]] thread_local const void* const once = hook_(0);
    // A block may outlive any stream but the legacy one, and the free does not say whether it has.
    void* const legacy = reinterpret_cast<void*>(1);
    void* const handle = stream ? Ort::GetApi().SyncStream_GetHandle(stream) : VRALLOC_NO_STREAM;
    const bool is_on_legacy = handle == nullptr || handle == legacy;
    return vralloc::detail::allocate(device_, bytes, is_on_legacy ? legacy : VRALLOC_NO_STREAM, 0).ptr;
  }

  vralloc_device device_;
  Ort::MemoryInfo info_;
  vralloc_malloc_hook hook_ = nullptr;
};

inline bool is_set(const provider_options& options, const std::string& name) {
  const auto found = options.find(name);
  return found != options.end() && found->second != "0" && found->second != "false" && found->second != "False";
}

inline void refuse(const provider_options& options, const std::string& name, const char* reason) {
  if (!is_set(options, name)) return;
  throw error(VRALLOC_UNSUPPORTED, ("ONNX Runtime's " + name + " cannot be used with vralloc: " + reason).c_str());
}

inline std::int32_t gpu_in(const provider_options& options) {
  const auto found = options.find("device_id");
  if (found == options.end()) return 0;
  const std::string& text = found->second;
  std::int32_t index = -1;
  if (std::from_chars(text.data(), text.data() + text.size(), index).ptr != text.data() + text.size() || index < 0) {
    throw error(VRALLOC_INVALID_ARGUMENT, ("device_id must be a GPU's index, not '" + text + "'").c_str());
  }
  return index;
}

inline void append_provider(Ort::SessionOptions& session, const provider_options& options) {
  std::vector<const char*> names, values;
  for (const auto& [name, value] : options) {
    names.push_back(name.c_str());
    values.push_back(value.c_str());
  }
  const OrtApi& api = Ort::GetApi();
  OrtCUDAProviderOptionsV2* cuda = nullptr;
  Ort::ThrowOnError(api.CreateCUDAProviderOptions(&cuda));
  const auto release = [&](OrtCUDAProviderOptionsV2* made) { api.ReleaseCUDAProviderOptions(made); };
  const std::unique_ptr<OrtCUDAProviderOptionsV2, decltype(release)> owner(cuda, release);
  Ort::ThrowOnError(api.UpdateCUDAProviderOptions(cuda, names.data(), values.data(), names.size()));
  // On the legacy stream a freed tensor serves the next one at once, in any session.
  if (!is_set(options, "user_compute_stream")) {
    Ort::ThrowOnError(api.UpdateCUDAProviderOptionsWithValue(cuda, "user_compute_stream", nullptr));
  }
  session.AppendExecutionProvider_CUDA_V2(*cuda);
}

}  // namespace detail

/// Takes the place of `session.AppendExecutionProvider_CUDA`. It throws `error` for the provider's
/// options that cannot work with vralloc.
///
/// vralloc becomes the allocator that `env` shares for that GPU, so it also serves any other session
/// that sets session.use_env_allocators.
inline void append_cuda_provider(Ort::Env& env, Ort::SessionOptions& session, const provider_options& options = {}) {
  detail::refuse(options, "enable_cuda_graph", "its graphs go on using memory that it has freed");
  detail::refuse(options, "gpu_mem_limit", "it limits the arena; call vralloc_limit_set instead");
  detail::refuse(options, "gpu_device_mem_limit", "it limits the arena; call vralloc_limit_set instead");
  detail::allocator& shared = detail::allocator::of_gpu(detail::gpu_in(options));
  detail::append_provider(session, options);
  Ort::ThrowOnError(Ort::GetApi().RegisterAllocator(env, &shared));
  session.AddConfigEntry("session.use_env_allocators", "1");
}

}  // namespace vralloc::onnxruntime
