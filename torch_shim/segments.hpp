// Describes a device's memory in the terms of PyTorch's snapshots.
#pragma once

#include "pools.hpp"

namespace vralloc_torch {

inline void append_block(SegmentInfo &segment, const vralloc_range &range) {
  BlockInfo &block = segment.blocks.emplace_back();
  block.size = range.size;
  block.allocated = range.state == VRALLOC_RANGE_LIVE;
  block.active = range.state != VRALLOC_RANGE_FREE;
  block.requested_size = block.active ? range.requested_size : 0;
  segment.total_size += block.size;
  segment.requested_size += block.requested_size;
  segment.allocated_size += block.allocated ? block.size : 0;
  segment.active_size += block.active ? block.size : 0;
}

// In address order, the native pools' segments included.
inline std::vector<SegmentInfo> segments_of(DeviceIndex device, Pools &pools, const Native &native) {
  std::vector<SegmentInfo> segments;
  const auto ids = pools.ids();
  for (const vralloc_range &range : ranges_of(device)) {
    const auto address = reinterpret_cast<size_t>(range.ptr);
    // PyTorch finds a block's address by adding up the sizes before it, so there may be no gaps.
    if (range.ptr == range.segment || segments.empty() ||
        segments.back().address + segments.back().total_size != address) {
      SegmentInfo &segment = segments.emplace_back();
      segment.device = device;
      segment.address = address;
      segment.stream = static_cast<cudaStream_t>(range.stream);
      segment.is_large = !range.small_pool;
      segment.is_expandable = range.on_pages;
      set_registration_order(segment, pools.tracked().order_of(address));
      if (const auto id = ids.find(range.pool); id != ids.end()) {
        segment.owner_private_pool_id = id->second;
      }
    }
    append_block(segments.back(), range);
  }
  if (CUDAAllocator *allocator = native.if_started()) {
    for (SegmentInfo &segment : segments_without_events(*allocator)) {
      if (segment.device == device) segments.push_back(std::move(segment));
    }
  }
  std::sort(segments.begin(), segments.end(),
            [](const auto &a, const auto &b) { return a.address < b.address; });
  return segments;
}

// A segment without its blocks.
struct Mapping {
  size_t start, end;
  void *stream;
  MempoolId_t pool;
};

inline std::vector<Mapping> mappings_of(const std::vector<SegmentInfo> &segments) {
  std::vector<Mapping> mappings;
  for (const SegmentInfo &segment : segments) {
    mappings.push_back({segment.address, segment.address + segment.total_size, segment.stream,
                        segment.owner_private_pool_id});
  }
  return mappings;
}

// The segment around a live block.
inline Mapping mapping_around(const BlockFacts &block, const Native &native) {
  const auto ours = block_at(block.ptr);
  size_t size = ours ? ours->segment_size : 0;
  void *const start = ours ? ours->segment : native.if_started()->getBaseAllocation(block.ptr, &size);
  const auto address = reinterpret_cast<size_t>(start);
  return {address, address + size, block.stream, block.pool};
}

inline auto first_ending_after(const std::vector<Mapping> &mappings, size_t address) {
  return std::partition_point(mappings.begin(), mappings.end(),
                              [&](const Mapping &mapping) { return mapping.end <= address; });
}

// The parts of `these` that `those` do not map for the same stream.
inline std::vector<Mapping> difference(const std::vector<Mapping> &these,
                                       const std::vector<Mapping> &those) {
  std::vector<Mapping> parts;
  for (Mapping rest : these) {
    for (auto other = first_ending_after(those, rest.start);
         other != those.end() && other->start < rest.end; ++other) {
      if (other->stream != rest.stream) continue;
      if (rest.start < other->start) parts.push_back({rest.start, other->start, rest.stream, rest.pool});
      rest.start = other->end;
    }
    if (rest.start < rest.end) parts.push_back(rest);
  }
  return parts;
}

}  // namespace vralloc_torch
