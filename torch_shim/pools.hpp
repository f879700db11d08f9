// One device's graph pools and `MemPool`s, and the routes that send allocations to them.
#pragma once

#include <map>
#include <set>
#include <thread>

#include "backing.hpp"
#include "native.hpp"
#include "trackers.hpp"

namespace vralloc_torch {

struct PoolChoice {
  MempoolId_t id = kNoPool;
  vralloc_pool handle = 0;
  bool native = false;
  bool is_mem_pool = false;
};

class Pools {
 public:
  using Filter = std::function<bool(cudaStream_t)>;

  Pools(DeviceIndex device, Native &native) : device_(device), native_(native) {}

  TrackedSegments &tracked() { return tracked_; }

  // The latest route that accepts the stream. Takes no lock while there are no routes.
  PoolChoice choose(cudaStream_t stream) {
    if (C10_LIKELY(route_count_.load(std::memory_order_relaxed) == 0)) return {};
    Lock lock(mutex_);
    for (auto route = routes_.rbegin(); route != routes_.rend(); ++route) {
      if (route->accepts(stream)) return route->pool;
    }
    return {};
  }

  bool may_be_capturing() const { return route_count_ != 0; }

  bool may_have_spares() const { return has_had_spares_.load(std::memory_order_relaxed); }

  void retain(MempoolId_t id, PoolSource source) {
    const Backing backing = source ? Backing::kNative : backing_if_new(id, true);
    Lock lock(mutex_);
    if (retain_locked(id, backing, true).native) native_.start().createOrIncrefPool(device_, id, source);
  }

  void release(MempoolId_t id) {
    Lock lock(mutex_);
    Pool &pool = existing(id);
    const PoolChoice choice = pool.choice;
    if (--pool.users == 0) pools_.erase(id);
    if (choice.native) return native_.start().releasePool(device_, id);
    if (pools_.count(id)) return;
    tracked_.releasing(id);
    check(vralloc_pool_release(choice.handle));
  }

  // PyTorch does not say whether a route is for a capture, so each is announced as one.
  void begin_route(MempoolId_t id, Filter filter) {
    const Backing backing = backing_if_new(id, false);
    Lock lock(mutex_);
    wake_if_asleep(id);
    const PoolChoice choice = retain_locked(id, backing, false);
    if (choice.native) native_.start().beginAllocateToPool(device_, id, filter);
    check(vralloc_capture_begin(gpu(device_)));
    if (!kMarksCaptures) native_.capture_began(device_);
    routes_.push_back({choice, std::move(filter), std::this_thread::get_id()});
    route_count_ = routes_.size();
  }

  void end_route(MempoolId_t id) {
    Lock lock(mutex_);
    const auto route = route_to_end(id);
    const bool native = route->pool.native;
    routes_.erase(route);
    route_count_ = routes_.size();
    check(vralloc_capture_end(gpu(device_)));
    if (!kMarksCaptures) native_.capture_ended(device_);
    if (native) native_.start().endAllocateToPool(device_, id);
  }

  int users(MempoolId_t id) {
    Lock lock(mutex_);
    const auto found = pools_.find(id);
    return found == pools_.end() ? 0 : found->second.users;
  }

  void set_spare(MempoolId_t id, bool spare) {
    Lock lock(mutex_);
    Pool &pool = existing(id);
    if (pool.choice.native) set_use_on_oom(native_.start(), device_, id, spare);
    pool.spare = spare;
    if (spare) has_had_spares_ = true;
  }

  // The pools that other allocations may use as a last resort.
  std::vector<PoolChoice> spares() {
    Lock lock(mutex_);
    std::vector<PoolChoice> found;
    for (const auto &[id, pool] : pools_) {
      if (pool.spare && !is_asleep(pool.choice)) found.push_back(pool.choice);
    }
    return found;
  }

  // Called while the pool is being constructed, so it is empty and has one user.
  void forbid_splitting(MempoolId_t id) {
    Lock lock(mutex_);
    Pool &pool = existing(id);
    // The other backend has no pools. Bins are not split either.
    if (!pool.choice.native && native_.name() != "native") {
      check(vralloc_pool_release(pool.choice.handle));
      pool.choice.handle = create(id, "strategy:bins,overflow:none");
      return;
    }
    if (!pool.choice.native) {
      native_.start().createOrIncrefPool(device_, id, nullptr);
      if (pool.spare) set_use_on_oom(native_.start(), device_, id, true);
      check(vralloc_pool_release(pool.choice.handle));
      pool.choice = {id, 0, true};
    }
    vralloc_torch::forbid_splitting(native_.start(), device_, id);
  }

  PoolChoice find(MempoolId_t id) {
    Lock lock(mutex_);
    return existing(id).choice;
  }

  // PyTorch's id for each pool that may still hold memory.
  std::map<vralloc_pool, MempoolId_t> ids() {
    Lock lock(mutex_);
    return ids_;
  }

  // A released pool keeps its id for as long as it holds memory, since snapshots show it.
  void forget_emptied() {
    Lock lock(mutex_);
    const auto is_released = [&](const auto &entry) { return !pools_.count(entry.second); };
    if (std::none_of(ids_.begin(), ids_.end(), is_released)) return;
    std::set<vralloc_pool> holding;
    for (const vralloc_range &range : ranges_of(device_)) holding.insert(range.pool);
    std::erase_if(ids_, [&](const auto &entry) { return is_released(entry) && !holding.count(entry.first); });
  }

 private:
  struct Pool {
    PoolChoice choice;
    int users = 0;
    bool spare = false;
  };
  struct Route {
    PoolChoice pool;
    Filter accepts;
    std::thread::id begun_by;
  };

  static bool is_asleep(const PoolChoice &pool) {
    auto stats = sized<vralloc_stats>();
    return !pool.native && vralloc_pool_stats_get(pool.handle, &stats) == VRALLOC_OK && stats.asleep;
  }

  // It has followed another pool to sleep, of which the code that uses it now may know nothing.
  void wake_if_asleep(MempoolId_t id) {
    const auto found = pools_.find(id);
    if (found == pools_.end() || !is_asleep(found->second.choice)) return;
    check(vralloc_pool_wake(found->second.choice.handle));
  }

  // A pool made inside `vralloc.Pool.use()` sleeps with that pool, and other graphs with the default one.
  void choose_leader(vralloc_pool handle, bool is_for_a_graph) {
    vralloc_pool leader = pool_of_thread();
    if ((leader != 0 && vralloc_pool_sleep_with(handle, leader) == VRALLOC_OK) || !is_for_a_graph) return;
    check(vralloc_pool_default(gpu(device_), &leader));
    check(vralloc_pool_sleep_with(handle, leader));
  }

  Backing backing_if_new(MempoolId_t id, bool is_mem_pool) {
    return users(id) == 0 ? choose_backing(is_mem_pool) : Backing::kPlain;
  }

  vralloc_pool create(MempoolId_t id, const char *options) {
    vralloc_pool handle = 0;
    check(vralloc_pool_create(gpu(device_), options, VRALLOC_POOL_GRAPHS, &handle));
    ids_[handle] = id;
    return handle;
  }

  // A `MemPool` is retained when it is made, so a pool that a route makes is a graph's.
  PoolChoice retain_locked(MempoolId_t id, Backing backing, bool is_mem_pool) {
    if (!pools_.count(id) && backing == Backing::kNative) pools_[id].choice = {id, 0, true};
    if (!pools_.count(id)) {
      std::string options = backing == Backing::kPlain ? "strategy:segments,overflow:none" : "";
      // A plain free waits for the whole GPU, which PyTorch does not when a graph is deleted.
      if (backing == Backing::kPlain && !is_mem_pool) options += ",free_on_release:false";
      const vralloc_pool handle = create(id, options.c_str());
      pools_[id].choice = {id, handle, false, is_mem_pool};
      if (backing != Backing::kPlain) choose_leader(handle, !is_mem_pool);
    }
    Pool &pool = pools_[id];
    ++pool.users;
    return pool.choice;
  }

  Pool &existing(MempoolId_t id) {
    const auto found = pools_.find(id);
    TORCH_CHECK(found != pools_.end(), "vralloc: device ", int{device_}, " has no pool (", id.first,
                ", ", id.second, ")");
    return found->second;
  }

  // Several threads may route to one pool, so the caller's own route comes first.
  std::vector<Route>::iterator route_to_end(MempoolId_t id) {
    auto best = routes_.end();
    for (auto route = routes_.begin(); route != routes_.end(); ++route) {
      if (route->pool.id != id) continue;
      if (best == routes_.end() || route->begun_by == std::this_thread::get_id()) best = route;
    }
    TORCH_CHECK(best != routes_.end(), "vralloc: allocations are not being routed to this pool");
    return best;
  }

  const DeviceIndex device_;
  Native &native_;
  TrackedSegments tracked_;
  std::mutex mutex_;
  std::map<MempoolId_t, Pool> pools_;
  std::map<vralloc_pool, MempoolId_t> ids_;
  std::vector<Route> routes_;
  std::atomic<size_t> route_count_{0};
  std::atomic<bool> has_had_spares_{false};
};

}  // namespace vralloc_torch
