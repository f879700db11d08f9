// A block that may wait on the host while memory is short.
#pragma once

#include <vralloc/buffer.hpp>

#include <type_traits>
#include <utility>

namespace vralloc {

/// The memory of a `parked` block, for work queued on one stream while this lives.
/// With a const `T` the block counts as unchanged, so it can leave again with no copy.
template <class T>
class borrowed : detail::immovable {
 public:
  ~borrowed() {
    const std::uint32_t flags = std::is_const_v<T> ? VRALLOC_PARKED_UNCHANGED : 0;
    if (handle_ != 0) detail::warn(vralloc_parked_return(handle_, stream_, flags));
  }

  T* data() const noexcept { return static_cast<T*>(block_.ptr); }
  /// In elements.
  std::size_t size() const noexcept { return block_.size / sizeof(T); }

 private:
  friend class parked;

  borrowed(vralloc_parked handle, void* stream) : handle_(handle), stream_(stream) {
    if (handle_ != 0) check(vralloc_parked_borrow(handle_, stream_, &block_));
  }

  vralloc_parked handle_;
  void* stream_;
  vralloc_block block_{};
};

/// Owns a block that is touched only while it is borrowed. It must outlive its loans.
class parked {
 public:
  /// When it will be needed: after the blocks parked before it, again and again, or before them.
  enum order : std::uint32_t { in_turn = VRALLOC_PARK_IN_TURN, stacked = 0 };

  parked() noexcept = default;

  /// All uses of `block` so far are queued on `stream`. If it throws, `block` is intact.
  parked(buffer&& block, const stream_view& stream, order when = in_turn) {
    if (!block.empty()) check(vralloc_park(block.data(), stream.get(), when, &handle_));
    static_cast<void>(block.release());
  }

  parked(parked&& other) noexcept : handle_(std::exchange(other.handle_, 0)) {}
  parked& operator=(parked other) noexcept {
    std::swap(handle_, other.handle_);
    return *this;
  }
  ~parked() { detail::warn(vralloc_parked_free(handle_)); }

  bool empty() const noexcept { return handle_ == 0; }

  /// `stream` must outlive the loan.
  template <class T>
  [[nodiscard]] borrowed<T> borrow(const stream_view& stream) {
    return {handle_, stream.get()};
  }

  /// For a block that is needed out of its order.
  void prefetch(const stream_view& stream) {
    if (!empty()) check(vralloc_parked_prefetch(handle_, stream.get()));
  }

 private:
  vralloc_parked handle_ = 0;
};

}  // namespace vralloc
