// Everything that differs between releases of PyTorch. The rest of the shim sees the newest one.
//
// Each `TORCH_HAS_` flag is 1 if the rest of its name is in PyTorch's allocator headers, which the build searches.
// A version number would not do: a pre-release may have any part of its release's interface.
#pragma once

#include <ATen/core/CachingHostAllocator.h>
#include <c10/cuda/CUDAAllocatorConfig.h>
#include <c10/cuda/CUDACachingAllocator.h>

namespace vralloc_torch {

using namespace c10::cuda::CUDACachingAllocator;
using c10::DeviceIndex;
using MempoolId_t = decltype(SegmentInfo::owner_private_pool_id);  // Its namespace changed in 2.9.

// Types

#if TORCH_HAS_skip_actions  // 2.11
using c10::CachingDeviceAllocator::AnnotationEntry;
#endif
#if !TORCH_HAS_StreamSegmentSize  // 2.10
struct StreamSegmentSize {};
#endif
#if !TORCH_HAS_OomRejectionObserver  // 2.12
struct OomRejectionObserver {};
#endif

template <class Any>
constexpr bool kSharesPoolSource =  // 2.11
    requires(Any &any, std::shared_ptr<Any> source) { any.createOrIncrefPool(0, {}, source); };

// The user's allocator from which a `MemPool` gets its memory.
using PoolSource = std::conditional_t<kSharesPoolSource<CUDAAllocator>,
                                      std::shared_ptr<CUDAAllocator>, CUDAAllocator *>;

// The device allocator

// Adds the methods that this release lacks, and sends its older forms to them.
class NewestAllocator : public CUDAAllocator {
 public:
  using CUDAAllocator::recordStream;

  virtual std::vector<StreamSegmentSize> getExpandableSegmentSizes(DeviceIndex) = 0;
  virtual void setNoSplit(DeviceIndex, MempoolId_t) = 0;
  virtual void setUserMetadata(const std::string &) = 0;
  virtual std::string getUserMetadata() = 0;
  virtual SnapshotInfo snapshot(MempoolId_t, bool with_events) = 0;
  virtual void setUseOnOOM(DeviceIndex, MempoolId_t, bool) = 0;
  virtual void recordHistory(bool, CreateContextFn, size_t, RecordContext, bool,
                             const std::vector<std::string> &skipped) = 0;
  virtual std::shared_ptr<c10::GatheredContext> getContextForPointer(const void *) = 0;
  virtual void attachOomRejectionObserver(OomRejectionObserver) = 0;
  virtual void markCaptureBegin(DeviceIndex) = 0;
  virtual void markCaptureEnd(DeviceIndex) = 0;
  virtual bool supportsUserMetadata() = 0;
  virtual void annotateMemory(const void *, const std::string &) = 0;

#if !TORCH_HAS_include_traces  // 2.11
  SnapshotInfo snapshot(MempoolId_t pool) final { return snapshot(pool, true); }
#endif
  // The only form before 2.11.
  virtual void setUseOnOOM(DeviceIndex device, MempoolId_t pool) { setUseOnOOM(device, pool, true); }
#if !TORCH_HAS_skip_actions
  void recordHistory(bool enabled, CreateContextFn gather, size_t max_entries, RecordContext when,
                     bool clear) final {
    recordHistory(enabled, gather, max_entries, when, clear, {});
  }
#endif
};

// Calls to PyTorch's own allocators. Each is a template, so that it need not compile everywhere.

inline void set_use_on_oom(auto &native, DeviceIndex device, MempoolId_t pool, bool use) {
  if constexpr (requires { native.setUseOnOOM(device, pool, use); }) {
    native.setUseOnOOM(device, pool, use);
  } else if (use) {
    native.setUseOnOOM(device, pool);
  }
}

inline std::vector<SegmentInfo> segments_without_events(auto &native) {
  if constexpr (requires { native.snapshot({}, false); }) {
    return native.snapshot({}, false).segments;
  } else {
    return native.snapshot({}).segments;
  }
}

// Does nothing in a release that lacks the member. Such a release never asks for it either.
#define WHERE_PRESENT(object, ...)                                        \
  [&]([[maybe_unused]] auto &present) {                                   \
    if constexpr (requires { present.__VA_ARGS__; }) present.__VA_ARGS__; \
  }(object)

inline void forbid_splitting(CUDAAllocator &native, DeviceIndex device, MempoolId_t pool) {
  WHERE_PRESENT(native, setNoSplit(device, pool));  // 2.10
}

// Without that call, PyTorch's allocator takes any route to a pool for a capture.
constexpr bool kMarksCaptures = TORCH_HAS_markCaptureBegin;  // 2.13

inline void mark_capture(CUDAAllocator &native, DeviceIndex device, bool begins) {
#if TORCH_HAS_markCaptureBegin
  begins ? native.markCaptureBegin(device) : native.markCaptureEnd(device);
#else
  constexpr MempoolId_t kUnused{0, ~0ull};
  if (begins) return native.beginAllocateToPool(device, kUnused, [](cudaStream_t) { return false; });
  native.endAllocateToPool(device, kUnused);
#endif
}

// Snapshots and statistics

inline void set_user_metadata(TraceEntry &entry, const std::string &metadata) {
  WHERE_PRESENT(entry, user_metadata_ = metadata);  // 2.10
}

inline void set_registration_order(SegmentInfo &segment, int32_t order) {
  WHERE_PRESENT(segment, registration_counter = order);  // 2.11
}

inline uint32_t bit_of_action([[maybe_unused]] const std::string &name) {
#if TORCH_HAS_skip_actions
  return 1u << c10::CachingDeviceAllocator::parseTraceEntryAction(name);
#else
  return 0;
#endif
}

#if TORCH_HAS_annotateMemory  // 2.14
constexpr std::optional<TraceEntry::Action> kAnnotateAction = TraceEntry::ANNOTATE;
#else
constexpr std::optional<TraceEntry::Action> kAnnotateAction;
#endif

constexpr bool kCountsPrivatePools = TORCH_HAS_reserved_bytes_by_private_pools;  // 2.13

inline c10::CachingAllocator::StatArray *reserved_by_pool([[maybe_unused]] DeviceStats &stats,
                                                          [[maybe_unused]] MempoolId_t pool) {
#if TORCH_HAS_reserved_bytes_by_private_pools
  return &stats.reserved_bytes_by_private_pools[pool];
#else
  return nullptr;
#endif
}

// Settings

inline double configured_fraction() {
#if TORCH_HAS_per_process_memory_fraction  // 2.10
  return CUDAAllocatorConfig::per_process_memory_fraction();
#else
  return 1;
#endif
}

inline std::string allocator_settings() {
#if TORCH_HAS_pinned_reserve_segment_size_mb  // 2.10
  return c10::CachingAllocator::getAllocatorSettings();
#else
  return CUDAAllocatorConfig::last_allocator_settings();
#endif
}

// `hear` gets the settings that the program changes at run time, after PyTorch has parsed them.
inline void listen_to_settings([[maybe_unused]] std::function<void(const std::string &)> hear) {
#if TORCH_HAS_getConfigParserHook  // 2.11
  auto &hook = c10::CachingAllocator::AcceleratorAllocatorConfig::getConfigParserHook();
  hook = [parse = hook, hear](const std::string &settings) {
    if (parse) parse(settings);
    hear(settings);
  };
#endif
}

// The pinned allocator

// The counts of blocks and of segments, each followed by their bytes.
inline std::array<c10::CachingAllocator::Stat *, 4> host_figures(at::HostStats &stats) {
#if TORCH_HAS_active_requests  // 2.10
  return {&stats.active_requests, &stats.active_bytes, &stats.allocations, &stats.allocated_bytes};
#else
  return {&stats.allocation, &stats.allocated_bytes, &stats.segment, &stats.reserved_bytes};
#endif
}

// Leaves pools of pinned memory, and its history, to PyTorch's own allocator.
class HostAllocatorWithPools : public at::HostAllocator {
 public:
  explicit HostAllocatorWithPools(at::HostAllocator &native) : native_(native) {}

#if TORCH_HAS_begin_allocate_to_pool  // 2.11
  void begin_allocate_to_pool(MempoolId_t pool, std::function<bool(c10::Stream)> filter) final {
    native_.begin_allocate_to_pool(pool, std::move(filter));
    ++captures_;
  }
  void end_allocate_to_pool(MempoolId_t pool) final {
    native_.end_allocate_to_pool(pool);
    --captures_;
  }
  void release_pool(MempoolId_t pool) final { native_.release_pool(pool); }
#endif
#if TORCH_HAS_create_pool  // 2.16
  void create_pool(MempoolId_t pool) final { native_.create_pool(pool); }
  void begin_allocate_current_thread_to_pool(MempoolId_t pool) final {
    native_.begin_allocate_current_thread_to_pool(pool);
    ++routes_of_thread_;
  }
  void end_allocate_current_thread_to_pool(MempoolId_t pool) final {
    native_.end_allocate_current_thread_to_pool(pool);
    --routes_of_thread_;
  }
  int get_pool_use_count(MempoolId_t pool) final { return native_.get_pool_use_count(pool); }
  bool retain_pool(MempoolId_t pool) final { return native_.retain_pool(pool); }
  bool is_host_mem_pool(MempoolId_t pool) final { return native_.is_host_mem_pool(pool); }
#endif
#if TORCH_HAS_record_history
  void record_history(bool enabled, CreateContextFn gather, size_t max_entries, RecordContext when,
                      bool clear) final {
    native_.record_history(enabled, gather, max_entries, when, clear);
  }
  bool is_history_enabled() const final { return native_.is_history_enabled(); }
  std::vector<at::HostSegmentInfo> get_segments() final { return native_.get_segments(); }
#endif
#if TORCH_HAS_get_traces
  std::vector<TraceEntry> get_traces() final { return native_.get_traces(); }
#endif
#if TORCH_HAS_record_external_register
  void record_external_register(void *ptr, size_t bytes) final {
    native_.record_external_register(ptr, bytes);
  }
  void record_external_unregister(void *ptr) final { native_.record_external_unregister(ptr); }
#endif

 protected:
  at::HostAllocator &native() const { return native_; }

  bool is_for_native() const {
#if TORCH_HAS_record_history
    if (native_.is_history_enabled()) return true;
#endif
    return captures_ != 0 || routes_of_thread_ != 0;
  }

 private:
  at::HostAllocator &native_;
  std::atomic<int> captures_{0};
  static inline thread_local int routes_of_thread_ = 0;
};

#undef WHERE_PRESENT

}  // namespace vralloc_torch
