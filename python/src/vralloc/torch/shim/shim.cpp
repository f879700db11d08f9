// The shim's one translation unit, and its exported functions.

#include <pthread.h>

#include "allocator.hpp"

namespace vralloc_torch {
namespace {

using SettingsListener = void (*)(const char *settings);

// Sees the settings that the program changes at run time, after PyTorch has parsed them.
void listen_to_settings(SettingsListener listener) {
  auto &hook = c10::CachingAllocator::AcceleratorAllocatorConfig::getConfigParserHook();
  hook = [parse = hook, listener](const std::string &settings) {
    if (parse) parse(settings);
    if (settings.find("per_process_memory_fraction") != std::string::npos) {
      Allocator::instance->apply_configured_fraction();
    }
    listener(settings.c_str());
  };
}

void install(SettingsListener listener) {
  // Parsing `backend:` compares it with the allocator's name, so that must precede the swap.
  CUDAAllocatorConfig::instance();
  CUDAAllocator *const replaced = allocator.load();
  TORCH_CHECK(!replaced->initialized(), "PyTorch's ", replaced->name(), " allocator is already in use");
  uint64_t token = 0;
  check(vralloc_pressure_add(collect_sent_tensors, nullptr, &token));
  Allocator::instance = new Allocator(replaced);
  Allocator::instance->enable(!c10::utils::check_env("PYTORCH_NO_CUDA_MEMORY_CACHING").value_or(false));
  allocator.store(Allocator::instance);
  // `torch.accelerator` finds the allocator here. Its own has a priority that varies by release.
  c10::SetAllocator(c10::kCUDA, Allocator::instance, UINT8_MAX);
  pthread_atfork(nullptr, nullptr, [] { Allocator::instance->mark_forked(); });
  listen_to_settings(listener);
  listener(c10::CachingAllocator::getAllocatorSettings().c_str());
}

}  // namespace
}  // namespace vralloc_torch

extern "C" C10_EXPORT void vralloc_torch_count_pool_scopes(int change) {
  vralloc_torch::Workspaces::open_scopes += change;
}

// Returns null, or why it failed.
extern "C" C10_EXPORT const char *vralloc_torch_install(vralloc_torch::SettingsListener listener) {
  static std::string failure;
  try {
    vralloc_torch::install(listener);
    return nullptr;
  } catch (const c10::Error &error) {
    failure = error.what_without_backtrace();
  } catch (const std::exception &error) {
    failure = error.what();
  }
  return failure.c_str();
}
