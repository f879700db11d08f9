// Parks the storages that nothing but autograd can reach, once a GPU has been short of memory.
#pragma once

#include <c10/core/Storage.h>

#include <unordered_map>

#include "allocator.hpp"
#include "settings.hpp"

namespace vralloc_torch {

// The one reference that all of autograd's saved tensors hold to a storage.
class SavedStorage {
 public:
  enum class Outcome { kParked, kNotYet, kNever };

  SavedStorage(c10::Storage storage, c10::cuda::CUDAStream stream) : storage_(std::move(storage)), stream_(stream) {}
  ~SavedStorage() {
    if (vralloc_parked_free(parked_) != VRALLOC_OK) TORCH_WARN("vralloc: ", vralloc_last_error());
  }

  // The block of a storage that is an ordinary tensor's, made on `stream`.
  static std::optional<vralloc_range> block_of(const c10::Storage &storage, cudaStream_t stream) {
    if (storage.data_ptr().get_deleter() != Allocator::instance->raw_deleter()) return std::nullopt;
    const auto block = block_at(storage.data());
    // vralloc gives the default stream its own handle.
    const bool is_ordinary = block && block->ptr == storage.data() && block->pool == 0 &&
                             (block->stream == stream || (!stream && block->stream == cudaStreamLegacy));
    return is_ordinary ? block : std::nullopt;
  }

  // Only one stream's work is put before the copy.
  void saved_on(c10::cuda::CUDAStream stream) { must_stay_ = must_stay_ || stream != stream_; }

  Outcome try_to_park() {
    if (storage_.use_count() > 1) return must_stay_ ? Outcome::kNever : Outcome::kNotYet;
    const std::unique_lock lock(mutex_, std::try_to_lock);
    if (!lock || storage_.use_count() > 1 || has_weak_references()) return Outcome::kNotYet;
    const auto block = must_stay_ ? std::nullopt : block_of(storage_, stream_.stream());
    if (!block) return Outcome::kNever;
    c10::DataPtr &data = storage_.unsafeGetStorageImpl()->_mutable_data_ptr_no_checks();
    // It refuses for good after `record_stream`, and for now while the stream is capturing.
    const vralloc_status status = vralloc_park(data.get(), stream_.stream(), 0, &parked_);
    if (status != VRALLOC_OK) return status == VRALLOC_UNSUPPORTED ? Outcome::kNever : Outcome::kNotYet;
    c10::DataPtr parked = std::exchange(data, c10::DataPtr(nullptr, data.device()));
    Allocator::instance->disown(std::move(parked), facts(block->ptr, block->size));
    return Outcome::kParked;
  }

  // The storage with its contents, and whether it was parked.
  std::pair<c10::Storage, bool> open() {
    const Lock lock(mutex_);
    const c10::cuda::CUDAStream current = c10::cuda::getCurrentCUDAStream(stream_.device_index());
    // A graph would keep the address.
    must_stay_ = must_stay_ || is_capturing(current);
    if (!parked_) return {storage_, false};
    vralloc_block block;
    check(vralloc_unpark(parked_, stream_.stream(), &block));
    parked_ = 0;
    storage_.set_data_ptr_noswap(Allocator::instance->adopt(facts(block.ptr, block.size)));
    if (current != stream_) stream_.synchronize();
    return {storage_, true};
  }

 private:
  BlockFacts facts(void *ptr, size_t size) const {
    return {ptr, size, storage_.nbytes(), stream_.device_index(), stream_.stream(), kNoPool};
  }

  // The strong references together count as one weak one.
  bool has_weak_references() const {
    using Pointer = c10::intrusive_ptr<c10::StorageImpl>;
    return Pointer::unsafe_reclaim_from_nonowning(storage_.unsafeGetStorageImpl()).weak_use_count() > 1;
  }

  static bool is_capturing(c10::cuda::CUDAStream stream) {
    cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
    return stream.stream() && cudaStreamIsCapturing(stream, &status) == cudaSuccess &&
           status != cudaStreamCaptureStatusNone;
  }

  c10::Storage storage_;
  const c10::cuda::CUDAStream stream_;
  std::atomic<bool> must_stay_{false};
  // Held while it is parked or opened. A new reference to the storage can only come from opening it.
  std::mutex mutex_;
  vralloc_parked parked_ = 0;
};

// One GPU's saved storages. Its lock is never held over a call that could need the GIL.
class Parking {
 public:
  // Never destroyed: graphs are still dropped while the process exits.
  static Parking &of(DeviceIndex device) {
    static auto *const all = new std::array<Parking, std::numeric_limits<DeviceIndex>::max()>;
    return (*all)[device];
  }

  // Whether to take charge of a storage of `bytes` that autograd is saving.
  bool wants(size_t bytes, DeviceIndex device) {
    if (bytes_until_review_.fetch_sub(bytes, std::memory_order_relaxed) <= static_cast<int64_t>(bytes)) review(device);
    return is_watching_.load(std::memory_order_relaxed);
  }

  // Null if the storage cannot be parked.
  std::shared_ptr<SavedStorage> save(const c10::Storage &storage, c10::cuda::CUDAStream stream) {
    std::shared_ptr<SavedStorage> saved;  // It outlives the lock.
    const Lock lock(mutex_);
    if (by_storage_.size() >= prune_at_ || waiting_.size() >= prune_at_) prune();
    std::weak_ptr<SavedStorage> &known = by_storage_[storage.unsafeGetStorageImpl()];
    if ((saved = known.lock())) {
      saved->saved_on(stream);
    } else if (OwnStreams::is_own(stream, stream.stream()) && SavedStorage::block_of(storage, stream.stream())) {
      known = waiting_.emplace_back(saved = std::make_shared<SavedStorage>(storage, stream));
    }
    return saved;
  }

  // A graph that is retained may need it again.
  void wait_again(const std::shared_ptr<SavedStorage> &saved) {
    const Lock lock(mutex_);
    waiting_.push_back(saved);
  }

  void park_if_short() {
    if (has_been_short_.load(std::memory_order_relaxed)) park_waiting();
  }

  // vralloc's pressure callback.
  void make_room(DeviceIndex device) {
    if (!is_overflow_on()) return;
    has_been_short_ = true;
    review(device);
    park_waiting();
    static std::atomic<bool> has_said{false};
    if (has_said || stats_of(device).parked_bytes == 0 || has_said.exchange(true)) return;
    std::fprintf(stderr,
                 "vralloc: cuda:%d is short of memory, so tensors saved for the backward pass now wait on the host "
                 "when they must. The statistic peak_parked_host_bytes says how much. If that is over a tenth of the "
                 "card in every step, recomputing activations is probably faster. This is said only once.\n",
                 int{device});
  }

 private:
  static constexpr int64_t kLongestBetweenReviews = 256 << 20;

  static bool is_overflow_on() {
    static const size_t index = index_of_option("overflow");
    return std::strtod(option_at(index).value, nullptr) > 0;  // A size or a percentage, or "none".
  }

  // A job that holds less than half of what it may is left alone. What it saves from there on is
  // enough to see it through its first shortage.
  void review(DeviceIndex device) {
    if (!is_overflow_on()) {
      is_watching_ = has_been_short_ = false;
      bytes_until_review_ = kLongestBetweenReviews / 4;
      return;
    }
    if (has_been_short_) {
      is_watching_ = true;
      bytes_until_review_ = kLongestBetweenReviews;
      return;
    }
    const vralloc_stats stats = stats_of(device);
    const uint64_t held = stats.reserved_bytes.current;
    const uint64_t capacity = std::min<uint64_t>(stats.limit_bytes, held + free_bytes(device));
    is_watching_ = held >= capacity / 2;
    bytes_until_review_ = capacity / (is_watching_ ? 1 : 32);
  }

  // In the order of saving, since the first to be parked is the first to leave.
  void park_waiting() {
    std::unique_lock lock(mutex_);
    auto left = std::exchange(waiting_, {});
    lock.unlock();
    std::erase_if(left, [](const std::weak_ptr<SavedStorage> &each) {
      const auto saved = each.lock();
      return !saved || saved->try_to_park() != SavedStorage::Outcome::kNotYet;
    });
    lock.lock();
    waiting_.insert(waiting_.begin(), left.begin(), left.end());
  }

  void prune() {
    std::erase_if(by_storage_, [](const auto &each) { return each.second.expired(); });
    std::erase_if(waiting_, [](const auto &each) { return each.expired(); });
    prune_at_ = 2 * std::max(by_storage_.size(), waiting_.size()) + 64;
  }

  std::atomic<int64_t> bytes_until_review_{0};
  std::atomic<bool> is_watching_{false}, has_been_short_{false};
  std::mutex mutex_;
  std::unordered_map<const c10::StorageImpl *, std::weak_ptr<SavedStorage>> by_storage_;
  std::vector<std::weak_ptr<SavedStorage>> waiting_;  // Those that are not parked, and may yet be.
  size_t prune_at_ = 0;
};

}  // namespace vralloc_torch
