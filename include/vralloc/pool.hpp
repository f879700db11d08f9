// Private pools.
#pragma once

#include <vralloc/core.hpp>

#include <utility>

namespace vralloc {

/// A counted reference to a private pool. Blocks stay valid after the last one is gone.
class pool {
 public:
  /// `options` is as for `vralloc_pool_create`, such as "strategy:segments,limit:2GiB".
  explicit pool(vralloc_device device = gpu(), const char* options = nullptr) {
    check(vralloc_pool_create(device, options, 0, &id_));
  }
  pool(const pool& other) : id_(other.id_) { check(vralloc_pool_retain(id_)); }
  pool& operator=(pool other) noexcept {
    std::swap(id_, other.id_);
    return *this;
  }
  ~pool() { detail::warn(vralloc_pool_release(id_)); }

  /// The id that the C interface takes.
  vralloc_pool get() const noexcept { return id_; }

 private:
  vralloc_pool id_ = 0;
};

/// Sends this thread's allocations on the pool's device to the pool, for a scope. Scopes nest.
/// A thread has one route, so an inner scope suspends an outer one for another device too.
class scoped_pool : detail::immovable {
 public:
  explicit scoped_pool(const pool& target) : target_(target) {
    check(vralloc_pool_route_thread(target_.get(), &previous_));
  }
  ~scoped_pool() {
    vralloc_status status = vralloc_pool_route_thread(previous_, nullptr);
    // The former pool has been released, and its route with it.
    if (status == VRALLOC_INVALID_ARGUMENT) status = vralloc_pool_route_thread(0, nullptr);
    detail::warn(status);
  }

 private:
  pool target_;
  vralloc_pool previous_ = 0;
};

}  // namespace vralloc
