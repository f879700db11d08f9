// ONNX Runtime's CUDA provider, with vralloc in place of its arena.
#pragma once

#include <vralloc/core.hpp>

#include <onnxruntime_cxx_api.h>

#include <charconv>
#include <map>
#include <memory>
#include <string>
#include <vector>

namespace vralloc::onnxruntime {

using provider_options = std::map<std::string, std::string>;

namespace detail {

inline void refuse(const provider_options& options, const std::string& name, const char* reason) {
  const auto found = options.find(name);
  if (found == options.end()) return;
  const std::string& value = found->second;
  if (value == "0" || value == "false" || value == "False") return;
  throw error(VRALLOC_UNSUPPORTED, ("ONNX Runtime's " + name + " cannot be used with vralloc: " + reason).c_str());
}

inline vralloc_device device_in(const provider_options& options) {
  const auto found = options.find("device_id");
  if (found == options.end()) return gpu(0);
  const std::string& text = found->second;
  std::int32_t index = -1;
  if (std::from_chars(text.data(), text.data() + text.size(), index).ptr != text.data() + text.size() || index < 0) {
    throw error(VRALLOC_INVALID_ARGUMENT, ("device_id must be a GPU's index, not '" + text + "'").c_str());
  }
  return gpu(index);
}

}  // namespace detail

/// `options` for the CUDA provider, with those added that make it allocate from vralloc.
/// It throws `error` for the ones that cannot work then.
inline provider_options cuda_options(provider_options options = {}) {
  const char* const on_default_stream = "it runs on the default stream when it has an external allocator";
  detail::refuse(options, "enable_cuda_graph", on_default_stream);
  detail::refuse(options, "user_compute_stream", on_default_stream);
  detail::refuse(options, "has_user_compute_stream", on_default_stream);
  detail::refuse(options, "gpu_mem_limit", "it limits the arena; call vralloc_limit_set instead");
  detail::refuse(options, "gpu_device_mem_limit", "it limits the arena; call vralloc_limit_set instead");
  vralloc_malloc_hook allocate = nullptr;
  vralloc_free_hook deallocate = nullptr;
  check(vralloc_hooks_get(detail::device_in(options), &allocate, &deallocate));
  options["gpu_external_alloc"] = std::to_string(reinterpret_cast<std::uintptr_t>(allocate));
  options["gpu_external_free"] = std::to_string(reinterpret_cast<std::uintptr_t>(deallocate));
  return options;
}

/// Takes the place of `session.AppendExecutionProvider_CUDA`.
inline void append_cuda_provider(Ort::SessionOptions& session, const provider_options& options = {}) {
  const provider_options all = cuda_options(options);
  std::vector<const char*> names, values;
  for (const auto& [name, value] : all) {
    names.push_back(name.c_str());
    values.push_back(value.c_str());
  }
  const OrtApi& api = Ort::GetApi();
  OrtCUDAProviderOptionsV2* cuda = nullptr;
  Ort::ThrowOnError(api.CreateCUDAProviderOptions(&cuda));
  const auto release = [&](OrtCUDAProviderOptionsV2* made) { api.ReleaseCUDAProviderOptions(made); };
  const std::unique_ptr<OrtCUDAProviderOptionsV2, decltype(release)> owner(cuda, release);
  Ort::ThrowOnError(api.UpdateCUDAProviderOptions(cuda, names.data(), values.data(), names.size()));
  session.AppendExecutionProvider_CUDA_V2(*cuda);
}

}  // namespace vralloc::onnxruntime
