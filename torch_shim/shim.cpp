// The shim's one translation unit, and its exported functions.

#include <pthread.h>

#include "allocator.hpp"
#include "pinned.hpp"

namespace vralloc_torch {
namespace {

void make_room(vralloc_device device, size_t, void *) noexcept {
  if (device.kind != VRALLOC_CUDA) return;
  try {
    Allocator::instance->make_room(static_cast<DeviceIndex>(device.index));
  } catch (const std::exception &error) {
    TORCH_WARN("vralloc could not have PyTorch make room: ", error.what());
  }
}

void install() {
  CUDAAllocator *const replaced = allocator.load();
  TORCH_CHECK(!replaced->initialized(), "PyTorch's ", replaced->name(), " allocator is already in use");
  Allocator::instance = new Allocator(replaced);
  uint64_t token = 0;
  check(vralloc_pressure_add(make_room, nullptr, &token));
  Allocator::instance->enable(!c10::utils::check_env("PYTORCH_NO_CUDA_MEMORY_CACHING").value_or(false));
  allocator.store(Allocator::instance);
  // `torch.accelerator` finds the allocator here. Its own has a priority that varies by release.
  c10::SetAllocator(c10::kCUDA, Allocator::instance, UINT8_MAX);
  pthread_atfork(nullptr, nullptr, [] { Allocator::instance->mark_forked(); });
  listen_to_settings([](const std::string &settings) {
    if (settings.find("per_process_memory_fraction") != std::string::npos) {
      Allocator::instance->apply_configured_fraction();
    }
  });
}

}  // namespace
}  // namespace vralloc_torch

extern "C" C10_EXPORT void vralloc_torch_count_pool_scopes(int change) {
  vralloc_torch::Workspaces::open_scopes += change;
}

extern "C" C10_EXPORT void vralloc_torch_name_holders_with(decltype(vralloc_torch::holder_namer) namer) {
  vralloc_torch::holder_namer = namer;
}

extern "C" C10_EXPORT const char *vralloc_torch_malloc_hook() { return vralloc_torch::malloc_hook(); }

extern "C" C10_EXPORT void vralloc_torch_serve_plain_memory() {
  vralloc_torch::Allocator::instance->serve_plain_memory();
}

extern "C" C10_EXPORT void vralloc_torch_pass_for_native() { vralloc_torch::Allocator::instance->pass_for_native(); }

// Never destroyed, like the device's allocator. Pinned tensors that exist keep their own deleter.
extern "C" C10_EXPORT void vralloc_torch_serve_pinned_memory() {
  static auto *const pinned = new vralloc_torch::PinnedAllocator(*at::getHostAllocator(at::kCUDA));
  at::setHostAllocator(at::kCUDA, pinned, UINT8_MAX);
}

// Returns null, or why it failed.
extern "C" C10_EXPORT const char *vralloc_torch_install(decltype(vralloc_torch::backing_chooser) chooser) {
  static std::string failure;
  try {
    vralloc_torch::backing_chooser = chooser;
    vralloc_torch::install();
    return nullptr;
  } catch (const c10::Error &error) {
    failure = error.what_without_backtrace();
  } catch (const std::exception &error) {
    failure = error.what();
  }
  return failure.c_str();
}
