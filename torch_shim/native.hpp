// PyTorch's own allocator, kept for what only it can do: pools that get their memory from a
// user's allocator or from a hooked `cudaMalloc`, pools that must not split their memory, and
// tensors sent by a process that does not use vralloc.
//
// vralloc is told what it holds after every change, so the two share one limit and one set of peaks.
#pragma once

#include <c10/cuda/CUDAFunctions.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/util/ScopeExit.h>

#include <cstring>
#include <map>

#include "common.hpp"

namespace vralloc_torch {

// Calls `act` with PyTorch's and vralloc's member for each figure that vralloc counts for both.
inline void for_shared_figures(auto act) {
#define FIGURE(name) act(&DeviceStats::name, &vralloc_stats::name, &vralloc_class_stats::name)
  FIGURE(allocation);
  FIGURE(segment);
  FIGURE(active);
  FIGURE(allocated_bytes);
  FIGURE(reserved_bytes);
  FIGURE(active_bytes);
  FIGURE(requested_bytes);
#undef FIGURE
}

class Native {
 public:
  explicit Native(CUDAAllocator *replaced) : allocator_(replaced) {}

  std::string name() const { return allocator_->name(); }

  // Null until something has needed it.
  CUDAAllocator *if_started() const { return started_ ? allocator_ : nullptr; }

  CUDAAllocator &start() {
    Lock lock(mutex_);
    if (!started_) {
      allocator_->init(c10::cuda::device_count());
      for (auto &tracker : trackers_) allocator_->attachAllocatorTraceTracker(std::move(tracker));
      for (const auto &[device, count] : captures_) mark_capture(*allocator_, device, true);
      started_ = true;
    }
    return *allocator_;
  }

  // Null if there is no room, even once vralloc has given back its cache.
  void *allocate(size_t bytes, DeviceIndex device, cudaStream_t stream) {
    if (void *const ptr = try_allocate(bytes, device, stream)) return ptr;
    empty_cache_of(device);
    return try_allocate(bytes, device, stream);
  }

  void *try_allocate(size_t bytes, DeviceIndex device, cudaStream_t stream) {
    share_limit(device);
    void *ptr = nullptr;
    try {
      std::vector<void *> collected;
      auto *const outer = std::exchange(put_off_, &collected);
      const auto free_them = c10::make_scope_exit([&] {
        put_off_ = outer;
        for (void *const each : collected) allocator.load()->raw_deleter()(each);
      });
      ptr = allocator_->raw_alloc_with_stream(bytes, stream);
    } catch (const c10::OutOfMemoryError &) {
    }
    report(device);
    return ptr;
  }

  // It collects sent tensors under its lock, and a free there would take the shim's locks in the
  // wrong order. True if this thread is inside it, and will free `ptr` once it is out.
  static bool puts_off_free(void *ptr) {
    if (put_off_) put_off_->push_back(ptr);
    return put_off_ != nullptr;
  }

  void free(void *ptr, DeviceIndex device) {
    allocator_->raw_delete(ptr);
    report(device);
  }

  // Where it takes routes for captures, only an allocation outside them takes back the blocks that
  // other streams have finished with. Those allocations go to vralloc, so `poll` makes one.
  bool needs_polling(DeviceIndex device) const {
    if (kMarksCaptures || !started_) return false;
    const DeviceStats stats = allocator_->getDeviceStats(device);
    return stats.active[0].current > stats.allocation[0].current;
  }

  void poll(DeviceIndex device) {
    const c10::cuda::CUDAGuard guard(device);
    if (void *const ptr = try_allocate(1, device, nullptr)) free(ptr, device);
  }

  void empty_cache(MempoolId_t pool) {
    if (!started_) return;
    allocator_->emptyCache(pool);
    for (const auto &[device, fraction] : fractions()) report(device);
  }

  // It reads again after it writes, since another thread's report may have been the newer one.
  void report(DeviceIndex device) {
    for (vralloc_stats told{}, now = held(device); !is_same(told, now); now = held(device)) {
      check(vralloc_stats_set_foreign(gpu(device), &(told = now)));
    }
  }

  void add_tracker(AllocatorTraceTracker tracker) {
    Lock lock(mutex_);
    if (started_) return allocator_->attachAllocatorTraceTracker(std::move(tracker));
    trackers_.push_back(std::move(tracker));
  }

  // It must record no event inside a capture, so it hears when the first begins and the last ends.
  void capture_began(DeviceIndex device) {
    Lock lock(mutex_);
    if (++captures_[device] == 1 && started_) mark_capture(*allocator_, device, true);
  }

  void capture_ended(DeviceIndex device) {
    Lock lock(mutex_);
    const auto found = captures_.find(device);
    if (found == captures_.end() || --found->second > 0) return;
    captures_.erase(found);
    if (started_) mark_capture(*allocator_, device, false);
  }

  void record_stream(const c10::DataPtr &data, c10::cuda::CUDAStream stream) {
    // It ignores pointers that do not carry its deleter.
    c10::DataPtr borrowed(data.get(), data.get(), allocator_->raw_deleter(), data.device());
    const auto give_back = c10::make_scope_exit([&] { borrowed.release_context(); });
    allocator_->recordStream(borrowed, stream);
  }

 private:
  vralloc_stats held(DeviceIndex device) const {
    const DeviceStats theirs = allocator_->getDeviceStats(device);
    auto ours = sized<vralloc_stats>();
    for_shared_figures([&](auto from, auto, auto to) {
      (ours.small_pool.*to).current = (theirs.*from)[1].current;
      (ours.large_pool.*to).current = (theirs.*from)[2].current;
    });
    return ours;
  }

  static bool is_same(const vralloc_stats &a, const vralloc_stats &b) {
    return a.struct_size == b.struct_size &&
           std::memcmp(&a.small_pool, &b.small_pool, sizeof a.small_pool) == 0 &&
           std::memcmp(&a.large_pool, &b.large_pool, sizeof a.large_pool) == 0;
  }

  // Lets it have as much of the limit as vralloc does not hold.
  void share_limit(DeviceIndex device) {
    if (!stats_of(device).initialized) report(device);
    const vralloc_stats both = stats_of(device);
    double fraction = 1;
    if (both.limit_bytes != SIZE_MAX) {
      const double room = static_cast<double>(both.limit_bytes) - both.reserved_bytes.current;
      const double allowed = room + allocator_->getDeviceStats(device).reserved_bytes[0].current;
      // Half a byte more, since it rounds down.
      fraction = std::clamp((allowed + 0.5) / total_bytes(device), 0.0, 1.0);
    }
    if (exchange_fraction(device, fraction) == fraction) return;
    // Before 2.10 even a fraction of 1 is a cap, which the addresses of sleeping pools count against.
    if (fraction < 1 || allocator_->getMemoryFraction(device) < 1) allocator_->setMemoryFraction(fraction, device);
  }

  double exchange_fraction(DeviceIndex device, double fraction) {
    Lock lock(mutex_);
    return std::exchange(fractions_.try_emplace(device, -1).first->second, fraction);
  }

  std::map<DeviceIndex, double> fractions() {
    Lock lock(mutex_);
    return fractions_;
  }

  static inline thread_local std::vector<void *> *put_off_ = nullptr;

  CUDAAllocator *const allocator_;
  std::mutex mutex_;
  std::atomic<bool> started_{false};
  std::map<DeviceIndex, double> fractions_;  // Of each device that it has allocated on.
  // What it must be told when it starts.
  std::vector<AllocatorTraceTracker> trackers_;
  std::map<DeviceIndex, int> captures_;
};

}  // namespace vralloc_torch
