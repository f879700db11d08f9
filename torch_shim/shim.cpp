// The shim's one translation unit: its installation, and the functions that the Python package calls.

#include <pthread.h>
#include <unistd.h>

#include "allocator.hpp"
#include "pinned.hpp"
#include "saved_tensors.hpp"

namespace vralloc_torch {
namespace {

void make_room(vralloc_device device, size_t, void *) noexcept {
  if (device.kind != VRALLOC_CUDA) return;
  try {
    const auto index = static_cast<DeviceIndex>(device.index);
    Allocator::instance->make_room(index);
    Parking::of(index).make_room(index);
  } catch (const std::exception &error) {
    TORCH_WARN("vralloc could not have PyTorch make room: ", error.what());
  }
}

void replace_allocator() {
  CUDAAllocator *const replaced = allocator.load();
  TORCH_CHECK(!replaced->initialized(), "PyTorch had used a GPU before vralloc was loaded");
  uint64_t token = 0;
  check(vralloc_pressure_add(make_room, nullptr, &token));
  Allocator::instance = new Allocator(replaced);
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

// Never destroyed, like the device's allocator. Pinned tensors that exist keep their own deleter.
void replace_pinned_allocator() {
  static auto *const pinned = new PinnedAllocator(*at::getHostAllocator(at::kCUDA));
  at::setHostAllocator(at::kCUDA, pinned, UINT8_MAX);
}

void start() {
  const bool announces_itself = is_verbose();
  wish = read_wish();
  if (must_step_aside()) {
    std::fprintf(stderr,
                 "vralloc: PyTorch keeps its own allocator, since %s hooks cudaMalloc and would not see vralloc's "
                 "memory. If it needs only graphs and MemPools, set VRALLOC_TORCH_POOLS=plain\n",
                 malloc_hook().c_str());
    return;
  }
  replace_allocator();
  SavedTensors::follow();
  warn_of_ignored_settings();
  disable_nccl_registration();
  if (announces_itself) {
    std::fprintf(stderr, "vralloc %s is PyTorch's allocator in process %d\n", vralloc_version(), getpid());
  }
}

// Later calls can only add pinned memory. Callers take turns.
void install(std::optional<bool> pinned) {
  static bool has_started = false;
  const bool serves_pinned = pinned ? *pinned : is_pinned_memory_wanted();
  if (!has_started) start();
  has_started = true;
  if (Allocator::instance && serves_pinned) replace_pinned_allocator();
}

// Null, or why it failed.
const char *try_to_install(std::optional<bool> pinned) {
  static std::string failure;
  try {
    install(pinned);
    return nullptr;
  } catch (const c10::Error &error) {
    failure = error.what_without_backtrace();
  } catch (const std::exception &error) {
    failure = error.what();
  }
  return failure.c_str();
}

#ifdef VRALLOC_TORCH_INSTALLS_ITSELF
// For `vralloc::torch`. The loader runs this after libtorch's constructors and before the program's.
const struct InstallAtLoad {
  InstallAtLoad() {
    if (means_no(word_in("VRALLOC_TORCH"))) return;
    if (const char *failure = try_to_install(std::nullopt)) {
      std::fprintf(stderr, "vralloc: PyTorch keeps its own allocator: %s\n", failure);
    }
  }
} install_at_load;
#endif

}  // namespace

// `pinned` is null to follow the environment. Returns null, or why it failed.
extern "C" C10_EXPORT const char *vralloc_torch_install(const Client *python, const bool *pinned) {
  client = *python;
  return try_to_install(pinned ? std::optional(*pinned) : std::nullopt);
}

// False also if it has stepped aside. The functions below need it to be true.
extern "C" C10_EXPORT bool vralloc_torch_is_installed() { return Allocator::instance != nullptr; }

extern "C" C10_EXPORT void vralloc_torch_name_holders_with(decltype(holder_namer) namer) { holder_namer = namer; }

// `library` has been imported, and opens tensors by CUDA IPC.
extern "C" C10_EXPORT void vralloc_torch_serve_ipc_library(const char *library) {
  if (!may_give_tensors_plain_memory()) return;
  Allocator::instance->serve_plain_memory();
  std::fprintf(stderr, "vralloc: new tensors get plain memory, not movable pages, so that %s can open them\n", library);
}

extern "C" C10_EXPORT void vralloc_torch_pass_for_native() { Allocator::instance->pass_for_native(); }

}  // namespace vralloc_torch
