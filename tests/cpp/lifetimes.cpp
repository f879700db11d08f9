// Which stream a buffer's free is ordered on. The linker sends its C calls through this file.
#include <optional>

#include "expect.hpp"

using vralloc::attached_stream;
using vralloc::buffer;
constexpr vralloc_device host = vralloc::host();

// The host device takes any handle.
char a[1], b[1], allocating_stream[1];
void* freed_on = nullptr;
void* used_on = nullptr;

extern "C" {
decltype(vralloc_free) __real_vralloc_free;
decltype(vralloc_free_on) __real_vralloc_free_on;
decltype(vralloc_block_use) __real_vralloc_block_use;

vralloc_status __wrap_vralloc_free(void* ptr) {
  freed_on = allocating_stream;
  return __real_vralloc_free(ptr);
}
vralloc_status __wrap_vralloc_free_on(void* ptr, void* stream) {
  freed_on = stream;
  return __real_vralloc_free_on(ptr, stream);
}
vralloc_status __wrap_vralloc_block_use(void* ptr, void* stream) {
  used_on = stream;
  return __real_vralloc_block_use(ptr, stream);
}
}

void* stream_of_free(buffer doomed) {
  freed_on = nullptr;
  doomed.reset();
  return freed_on;
}

void only_streams_known_to_be_alive_are_used() {
  EXPECT(stream_of_free(buffer(host, 1, nullptr)) == allocating_stream);
  EXPECT(stream_of_free(buffer(host, 1, a)) == VRALLOC_NO_STREAM);

  std::optional<attached_stream> guard(std::in_place, a, host);
  EXPECT(stream_of_free(buffer(host, 1, *guard)) == allocating_stream);
  buffer survivor(host, 1, *guard);
  guard.reset();
  EXPECT(stream_of_free(std::move(survivor)) == VRALLOC_NO_STREAM);

  buffer named(host, 1, a);
  named.reset_on(b);
  EXPECT(freed_on == b && named.empty());
}

void the_same_goes_for_second_streams() {
  buffer with_handle(host, 1, nullptr);
  with_handle.use_on(b);
  with_handle.reset_on(a);
  EXPECT(used_on == b && freed_on == VRALLOC_NO_STREAM);

  std::optional<attached_stream> guard(std::in_place, b, host);
  buffer early(host, 1, nullptr), late(host, 1, nullptr);
  early.use_on(*guard);
  late.use_on(*guard);
  EXPECT(used_on == b);
  EXPECT(stream_of_free(std::move(early)) == allocating_stream);
  guard.reset();
  EXPECT(stream_of_free(std::move(late)) == VRALLOC_NO_STREAM);
}

int main() {
  only_streams_known_to_be_alive_are_used();
  the_same_goes_for_second_streams();
  EXPECT(live_blocks(host) == 0);
  return failures != 0;
}
