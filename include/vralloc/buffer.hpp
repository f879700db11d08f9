// An owning block of memory.
#pragma once

#include <vralloc/core.hpp>
#include <vralloc/stream.hpp>

#include <algorithm>
#include <utility>
#include <vector>

namespace vralloc {

/// Uninitialised bytes, freed on destruction. It may outlive its stream.
///
/// The free is ordered on the stream if that is surely alive: a default stream, or one given as an
/// `attached_stream` that still exists. Otherwise the memory is reused only after all work queued
/// on the device, as with `cudaFree`. `reset_on` avoids that wait.
class buffer {
 public:
  /// Holds nothing and has chosen no device: `device()` is `gpu()`.
  buffer() noexcept = default;

  explicit buffer(std::size_t bytes, stream_view stream = {})
      : buffer(gpu(), bytes, std::move(stream)) {}

  /// `alignment` is 0 for the default, or a power of two up to 2 MiB.
  buffer(vralloc_device device, std::size_t bytes, stream_view stream = {},
         std::size_t alignment = 0)
      : block_(detail::allocate(device, bytes, stream.get(), alignment)),
        size_(bytes),
        stream_(std::move(stream)) {}

  buffer(buffer&& other) noexcept { *this = std::move(other); }

  buffer& operator=(buffer&& other) noexcept {
    if (this == &other) return *this;
    reset();
    block_ = other.block_;
    size_ = other.size_;
    stream_ = std::move(other.stream_);
    other_streams_ = std::move(other.other_streams_);
    other.forget();
    return *this;
  }

  ~buffer() { reset(); }

  /// Null when empty.
  template <class T = void>
  T* data() noexcept {
    return static_cast<T*>(block_.ptr);
  }
  template <class T = void>
  const T* data() const noexcept {
    return static_cast<const T*>(block_.ptr);
  }

  /// The bytes asked for.
  std::size_t size() const noexcept { return size_; }
  bool empty() const noexcept { return size_ == 0; }
  /// Concrete, and kept by a buffer of zero bytes and by one that was moved from or reset.
  vralloc_device device() const noexcept { return block_.device; }

  /// Makes reuse of the memory wait for `stream` too, which is alive now but may be destroyed first.
  void use_on(stream_view stream) {
    if (empty()) return;
    check(vralloc_block_use(block_.ptr, stream.get()));
    for (stream_view& known : other_streams_) {
      if (known.get() == stream.get() && known.is_surely_alive() == stream.is_surely_alive()) return;
    }
    other_streams_.push_back(std::move(stream));
  }

  /// Frees the memory now.
  void reset() noexcept {
    if (empty()) return;
    const bool in_order = stream_.is_surely_alive() && other_streams_are_alive();
    detail::warn(in_order ? vralloc_free(block_.ptr)
                          : vralloc_free_on(block_.ptr, VRALLOC_NO_STREAM));
    forget();
  }

  /// Frees the memory in the order of `stream`, which is alive and comes after every use that
  /// `use_on` was not told of.
  void reset_on(const stream_view& stream) {
    if (empty()) return;
    check(vralloc_free_on(block_.ptr, other_streams_are_alive() ? stream.get() : VRALLOC_NO_STREAM));
    forget();
  }

  /// Hands the memory to the caller, who frees it through the C interface, after every use.
  /// The rules of `vralloc_block_use` then apply to the streams given to `use_on`.
  [[nodiscard]] void* release() noexcept {
    void* ptr = block_.ptr;
    forget();
    return ptr;
  }

 private:
  bool other_streams_are_alive() const noexcept {
    return std::all_of(other_streams_.begin(), other_streams_.end(),
                       [](const stream_view& stream) { return stream.is_surely_alive(); });
  }

  void forget() noexcept {
    block_.ptr = nullptr;
    size_ = 0;
    other_streams_.clear();
  }

  vralloc_block block_{nullptr, 0, gpu()};
  std::size_t size_ = 0;
  stream_view stream_;
  std::vector<stream_view> other_streams_;
};

}  // namespace vralloc
