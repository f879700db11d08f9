// A standard allocator for page-locked host memory.
#pragma once

#include <vralloc/core.hpp>

namespace vralloc {

/// Freed memory is reused only after the device work queued before the free, so a container may
/// be destroyed while a copy from it is in flight, as long as its elements' destructors write nothing.
/// The device is the one that was current at the allocation: wait for copies on others yourself.
template <class T>
struct pinned_allocator {
  using value_type = T;

  pinned_allocator() = default;
  template <class U>
  constexpr pinned_allocator(const pinned_allocator<U>&) noexcept {}

  [[nodiscard]] T* allocate(std::size_t count) {
    return detail::allocate_array<T>(pinned(), count, VRALLOC_NO_STREAM);
  }
  void deallocate(T* ptr, std::size_t) noexcept { detail::warn(vralloc_free(ptr)); }

  template <class U>
  constexpr bool operator==(const pinned_allocator<U>&) const noexcept {
    return true;
  }
  template <class U>
  constexpr bool operator!=(const pinned_allocator<U>&) const noexcept {
    return false;
  }
};

}  // namespace vralloc
