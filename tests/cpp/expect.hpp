// What the C++ tests share.
#pragma once

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <vralloc.hpp>

constexpr std::size_t MiB = 1 << 20;

inline int failures = 0;

inline void expect(bool holds, const char* claim, const char* file, int line) {
  if (holds) return;
  std::fprintf(stderr, "%s:%d: expected %s\n", file, line, claim);
  ++failures;
}

#define EXPECT(...) expect((__VA_ARGS__), #__VA_ARGS__, __FILE__, __LINE__)

/// Whether `action` throws an `Exception` whose message contains `text`.
template <class Exception, class Action>
bool throws(Action action, const char* text = "") {
  try {
    action();
  } catch (const Exception& exception) {
    return std::strstr(exception.what(), text) != nullptr;
  }
  return false;
}

inline std::uint64_t live_blocks(vralloc_device device) {
  return vralloc::stats(device).allocation.current;
}

inline vralloc_range range_of(const void* ptr) {
  vralloc_range range{};
  range.struct_size = sizeof range;
  vralloc::check(vralloc_pointer_query(ptr, &range));
  return range;
}

inline bool has_gpu() {
  std::int32_t count = 0;
  vralloc::check(vralloc_device_count(VRALLOC_GPU, &count));
  return count > 0;
}

/// Ends the test with the status that CTest reports as skipped, unless it has failed already.
inline void skip_without_gpu() {
  if (has_gpu()) return;
  std::puts("skipped: there is no GPU");
  std::exit(failures ? 1 : 77);
}
