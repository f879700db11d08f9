// The record behind `_record_memory_history`: stacks of live blocks, and a ring of events.
//
// Gathering a stack takes the GIL, so it is always done before the lock is taken.
#pragma once

#include <deque>
#include <unordered_map>

#include "segments.hpp"

namespace vralloc_torch {

class History {
 public:
  using Stack = std::shared_ptr<c10::GatheredContext>;
  using Survey = std::function<std::vector<SegmentInfo>(DeviceIndex)>;
  using Locate = std::function<Mapping(const BlockFacts &)>;
  struct Live {
    Stack stack;
    MempoolId_t pool;
    size_t bytes;
    DeviceIndex device;
  };

  static inline thread_local std::vector<std::string> compile_contexts;
  static inline thread_local std::string user_metadata;

  History(Survey survey, Locate locate) : survey_(std::move(survey)), locate_(std::move(locate)) {}

  bool enabled() const { return enabled_.load(std::memory_order_relaxed); }

  void configure(DeviceIndex device_count, bool enabled, CreateContextFn gather, size_t max_entries,
                 RecordContext when, bool clear, const std::vector<std::string> &skipped) {
    TORCH_CHECK(when == RecordContext::NEVER || gather, "stacks were asked for with no recorder");
    uint32_t skipped_actions = 0;
    for (const auto &name : skipped) skipped_actions |= bit_of_action(name);
    Lock lock(mutex_);
    if (!enabled || clear) {
      for (Trace &trace : traces_) trace.events.clear();
      annotations_.clear();
    }
    if (!enabled) live_.clear();
    if (enabled && !enabled_) {
      traces_.resize(device_count);
      for (DeviceIndex device = 0; device < device_count; ++device) {
        traces_[device].mapped = mappings_of(survey(device));
      }
    }
    skipped_actions_ = skipped_actions;
    max_entries_ = std::max<size_t>(max_entries, 1);
    // A thread that saw the old level may still call it, so it is never set to null.
    if (gather) gather_ = gather;
    when_ = enabled ? when : RecordContext::NEVER;
    enabled_ = enabled;
  }

  void allocated(const BlockFacts &block) {
    const Stack stack = gather(RecordContext::STATE);
    Lock lock(mutex_);
    if (!enabled_) return;
    const auto start = reinterpret_cast<size_t>(block.ptr);
    Trace &trace = traces_[block.device];
    trace.survey_debt -= std::min(trace.survey_debt, kRangesSurveyedPerBlock);
    const auto around = first_ending_after(trace.mapped, start);
    if (around == trace.mapped.end() || start < around->start || around->end < start + block.size) {
      if (trace.survey_debt == 0) {
        record_mappings(block.device, survey(block.device), stack);
      } else {
        record_mapping(block.device, locate_(block), stack);
      }
    }
    live_[block.ptr] = {stack, block.pool, block.size, block.device};
    record(TraceEntry::ALLOC, block, stack);
  }

  // Called before the free, so that it precedes the next allocation at that address.
  void freeing(BlockFacts block) {
    Stack stack = gather(RecordContext::ALL);
    Lock lock(mutex_);
    if (!enabled_) return;
    if (auto live = live_.extract(block.ptr)) {
      block.pool = live.mapped().pool;
      if (!stack) stack = live.mapped().stack;
    }
    record(TraceEntry::FREE_REQUESTED, block, stack);
    record(TraceEntry::FREE_COMPLETED, block, stack);
  }

  // An event that changes no block.
  void note(TraceEntry::Action action, const BlockFacts &facts) {
    const Stack stack = gather(RecordContext::STATE);
    Lock lock(mutex_);
    if (enabled_) record(action, facts, stack);
  }

  void trimmed(DeviceIndex device) {
    const Stack stack = gather(RecordContext::ALL);
    Lock lock(mutex_);
    if (enabled_) record_mappings(device, survey(device), stack);
  }

  void annotate(DeviceIndex device, const std::vector<std::pair<std::string, std::string>> &fields) {
    AnnotationEntry entry(device, c10::getApproximateTime());
    for (const auto &[name, value] : fields) entry.recordUserMetadata(name, value);
    Lock lock(mutex_);
    if (enabled_) push(annotations_, std::move(entry));
  }

  Stack stack_of(const void *ptr) {
    Lock lock(mutex_);
    return stack_locked(ptr);
  }

  std::vector<Live> live_on(DeviceIndex device) {
    std::vector<Live> blocks;
    Lock lock(mutex_);
    for (const auto &[ptr, block] : live_) {
      if (block.device == device) blocks.push_back(block);
    }
    return blocks;
  }

  // Every segment with its blocks' stacks, and the events if `with_events`.
  SnapshotInfo snapshot(DeviceIndex device_count, bool with_events) {
    SnapshotInfo info{};
    const Stack stack = gather(RecordContext::ALL);
    Lock lock(mutex_);
    for (DeviceIndex device = 0; device < device_count; ++device) {
      std::vector<SegmentInfo> segments = survey_(device);
      if (enabled_) record_mappings(device, segments, nullptr);
      size_t active_bytes = 0;
      for (SegmentInfo &segment : segments) {
        attach_stacks(segment);
        active_bytes += segment.active_size;
        info.segments.push_back(std::move(segment));
      }
      if (enabled_) {
        record(TraceEntry::SNAPSHOT, {nullptr, 0, active_bytes, device, nullptr, kNoPool}, stack);
      }
    }
    if (with_events) copy_events(device_count, info);
    return info;
  }

 private:
  struct Trace {
    std::deque<TraceEntry> events;
    std::vector<Mapping> mapped;  // As the events so far describe it.
    size_t survey_debt = 0;       // The ranges of the last survey that no allocation has paid for.
  };

  // Only a survey of every range finds what was unmapped. Each allocation pays for so many, which
  // keeps the cost constant. In between, the record gains new segments but loses no old ones.
  static constexpr size_t kRangesSurveyedPerBlock = 64;

  std::vector<SegmentInfo> survey(DeviceIndex device) {
    std::vector<SegmentInfo> segments = survey_(device);
    size_t ranges = 0;
    for (const SegmentInfo &segment : segments) ranges += segment.blocks.size();
    traces_[device].survey_debt = ranges;
    return segments;
  }

  Stack gather(RecordContext level) const { return when_ >= level ? gather_.load()() : nullptr; }

  Stack stack_locked(const void *ptr) const {
    const auto live = live_.find(ptr);
    return live == live_.end() ? nullptr : live->second.stack;
  }

  void attach_stacks(SegmentInfo &segment) const {
    auto *ptr = reinterpret_cast<const char *>(segment.address);
    for (BlockInfo &block : segment.blocks) {
      if (block.allocated) block.context_when_allocated = stack_locked(ptr);
      ptr += block.size;
    }
  }

  template <class Entry> void push(std::deque<Entry> &ring, Entry entry) const {
    while (ring.size() >= max_entries_) ring.pop_front();
    ring.push_back(std::move(entry));
  }

  void record(TraceEntry::Action action, const BlockFacts &block, const Stack &stack) {
    if (skipped_actions_ & (1u << action)) return;
    TraceEntry entry(action, block.device, reinterpret_cast<size_t>(block.ptr), block.requested_size,
                     block.stream, block.pool, c10::getApproximateTime(),
                     when_ >= RecordContext::ALLOC ? stack : nullptr,
                     compile_contexts.empty() ? "N/A" : compile_contexts.back());
    set_user_metadata(entry, user_metadata);
    push(traces_[block.device].events, std::move(entry));
  }

  void record_mappings(DeviceIndex device, const std::vector<SegmentInfo> &segments,
                       const Stack &stack) {
    const std::vector<Mapping> before = std::exchange(traces_[device].mapped, mappings_of(segments));
    record_changes(device, before, traces_[device].mapped, stack);
  }

  // Puts one segment in place of whatever the record has at its addresses.
  void record_mapping(DeviceIndex device, const Mapping &segment, const Stack &stack) {
    std::vector<Mapping> &mapped = traces_[device].mapped;
    const auto first = first_ending_after(mapped, segment.start);
    const auto is_beyond = [&](const Mapping &other) { return other.start >= segment.end; };
    const auto last = std::find_if(first, mapped.cend(), is_beyond);
    const std::vector<Mapping> before(first, last);
    std::vector<Mapping> now{segment};
    if (!before.empty() && before.front().start < segment.start) {
      now.insert(now.begin(), before.front())->end = segment.start;
    }
    if (!before.empty() && before.back().end > segment.end) now.emplace_back(before.back()).start = segment.end;
    mapped.insert(mapped.erase(first, last), now.begin(), now.end());
    record_changes(device, before, now, stack);
  }

  // PyTorch's viewer undoes events from the last to the first, so they must account for every
  // address that was mapped or unmapped on the way.
  void record_changes(DeviceIndex device, const std::vector<Mapping> &before,
                      const std::vector<Mapping> &now, const Stack &stack) {
    const auto record_each = [&](TraceEntry::Action action, const std::vector<Mapping> &parts) {
      for (const Mapping &part : parts) {
        const size_t size = part.end - part.start;
        record(action, {reinterpret_cast<void *>(part.start), size, size, device,
                        static_cast<cudaStream_t>(part.stream), part.pool}, stack);
      }
    };
    record_each(TraceEntry::SEGMENT_UNMAP, difference(before, now));
    record_each(TraceEntry::SEGMENT_MAP, difference(now, before));
  }

  void copy_events(DeviceIndex device_count, SnapshotInfo &info) {
    const auto to_nanoseconds = clock_.makeConverter();
    const auto copy = [&](const auto &ring, auto &out) {
      out.assign(ring.begin(), ring.end());
      for (auto &entry : out) entry.time_.t_ = to_nanoseconds(entry.time_.approx_t_) / 1000;
    };
    info.device_traces.resize(device_count);
    for (size_t device = 0; device < traces_.size(); ++device) {
      copy(traces_[device].events, info.device_traces[device]);
    }
    copy(annotations_, info.external_annotations);
  }

  const Survey survey_;
  const Locate locate_;
  std::atomic<bool> enabled_{false};
  std::atomic<RecordContext> when_{RecordContext::NEVER};
  std::atomic<CreateContextFn> gather_{nullptr};
  std::mutex mutex_;
  size_t max_entries_ = 1;
  uint32_t skipped_actions_ = 0;
  std::unordered_map<const void *, Live> live_;
  std::vector<Trace> traces_;
  std::deque<AnnotationEntry> annotations_;
  c10::ApproximateClockToUnixTimeConverter clock_;
};

}  // namespace vralloc_torch
