// PyTorch's own allocator, kept for what only it can do: pools that get their memory from a
// user's allocator or from a hooked `cudaMalloc`, pools that must not split their memory, and
// tensors sent by a process that does not use vralloc.
//
// vralloc is told what it holds after every change, so the two share one limit and one set of peaks.
#pragma once

#include <c10/cuda/CUDAFunctions.h>
#include <c10/util/ScopeExit.h>

#include <cstring>
#include <map>
#include <set>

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

  // Null until something has needed it.
  CUDAAllocator *if_started() const { return started_ ? allocator_ : nullptr; }

  CUDAAllocator &start() {
    Lock lock(mutex_);
    if (!started_) {
      allocator_->init(c10::cuda::device_count());
      for (auto &tracker : trackers_) allocator_->attachAllocatorTraceTracker(std::move(tracker));
      for (const DeviceIndex device : captures_) mark_capture(*allocator_, device, true);
      started_ = true;
    }
    return *allocator_;
  }

  // Null if there is no room, even once vralloc has given back its cache.
  void *allocate(size_t bytes, DeviceIndex device, cudaStream_t stream) {
    if (void *const ptr = try_allocate(bytes, device, stream)) return ptr;
    check(vralloc_trim(gpu(device), kKeepHostPages));
    return try_allocate(bytes, device, stream);
  }

  void *try_allocate(size_t bytes, DeviceIndex device, cudaStream_t stream) {
    share_limit(device);
    void *ptr = nullptr;
    try {
      ptr = allocator_->raw_alloc_with_stream(bytes, stream);
    } catch (const c10::OutOfMemoryError &) {
    }
    report(device);
    return ptr;
  }

  void free(void *ptr, DeviceIndex device) {
    allocator_->raw_delete(ptr);
    report(device);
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

  void capture_began(DeviceIndex device) {
    Lock lock(mutex_);
    if (started_) return mark_capture(*allocator_, device, true);
    captures_.insert(device);
  }

  void capture_ended(DeviceIndex device) {
    Lock lock(mutex_);
    if (started_) return mark_capture(*allocator_, device, false);
    if (const auto found = captures_.find(device); found != captures_.end()) captures_.erase(found);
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
    if (exchange_fraction(device, fraction) != fraction) allocator_->setMemoryFraction(fraction, device);
  }

  double exchange_fraction(DeviceIndex device, double fraction) {
    Lock lock(mutex_);
    return std::exchange(fractions_.try_emplace(device, -1).first->second, fraction);
  }

  std::map<DeviceIndex, double> fractions() {
    Lock lock(mutex_);
    return fractions_;
  }

  CUDAAllocator *const allocator_;
  std::mutex mutex_;
  std::atomic<bool> started_{false};
  std::map<DeviceIndex, double> fractions_;  // Of each device that it has allocated on.
  // What it must be told when it starts.
  std::vector<AllocatorTraceTracker> trackers_;
  std::multiset<DeviceIndex> captures_;
};

}  // namespace vralloc_torch
