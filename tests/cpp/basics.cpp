// The buffer, guards and exceptions, on host memory.
#include <optional>
#include <thread>
#include <type_traits>
#include <vector>

#include "expect.hpp"

using vralloc::buffer;
constexpr vralloc_device host = vralloc::host();

static_assert(std::is_nothrow_move_constructible_v<buffer> && !std::is_copy_constructible_v<buffer>);
static_assert(std::is_nothrow_copy_constructible_v<vralloc::out_of_memory>);
static_assert(!std::is_move_constructible_v<vralloc::scoped_reporter>);

void a_buffer_owns_its_memory() {
  buffer first(host, 1000);
  std::memset(first.data(), 7, first.size());
  buffer second = std::move(first);
  EXPECT(first.empty() && first.data() == nullptr);
  EXPECT(second.size() == 1000 && second.data<char>()[999] == 7);

  second = buffer(host, MiB);
  buffer& same = second;
  second = std::move(same);
  EXPECT(second.size() == MiB && live_blocks(host) == 1);

  void* released = second.release();
  second.reset();
  EXPECT(live_blocks(host) == 1);
  EXPECT(vralloc_free(released) == VRALLOC_OK);
}

void an_empty_buffer_knows_its_device() {
  buffer none({VRALLOC_HOST, VRALLOC_CURRENT}, 0);
  EXPECT(none.data() == nullptr && none.device().kind == VRALLOC_HOST && none.device().index == 0);

  buffer moved_from(host, 1);
  buffer reset = std::move(moved_from);
  reset.reset();
  EXPECT(moved_from.device().kind == VRALLOC_HOST && reset.device().kind == VRALLOC_HOST);
}

void a_buffer_is_aligned() {
  buffer offset(host, 1);
  buffer aligned(host, 1, {}, MiB);
  EXPECT(reinterpret_cast<std::uintptr_t>(aligned.data()) % MiB == 0);
  EXPECT(throws<vralloc::error>([] { buffer(host, 1, {}, 3000); }, "alignment"));
}

void failures_are_exceptions() {
  EXPECT(throws<std::bad_alloc>([] { buffer(host, SIZE_MAX); }));
  EXPECT(throws<vralloc::error>([] { vralloc::pool(host, "limmit:1GiB"); }, "limmit"));
  EXPECT(throws<std::bad_array_new_length>(
      [] { (void)vralloc::pinned_allocator<double>().allocate(SIZE_MAX / 4); }));
  EXPECT(throws<vralloc::error>([] { vralloc::scoped_reporter empty(nullptr); }, "empty"));
  if (has_gpu()) return;
  vralloc_status status = VRALLOC_OK;
  try {
    buffer on_gpu(1);
  } catch (const vralloc::error& error) {
    status = error.status();
  }
  EXPECT(status == VRALLOC_NO_DEVICE);
}

void a_reporter_hears_its_scope() {
  std::vector<std::int64_t> process, thread;
  {
    vralloc::scoped_reporter all([&](const auto& event) { process.push_back(event.alloc_size); });
    vralloc::scoped_reporter mine([&](const auto& event) { thread.push_back(event.alloc_size); },
                                  vralloc::report_scope::thread);
    buffer(host, 1024);
    std::thread([] { buffer(host, 2048); }).join();
  }
  buffer(host, 4096);
  EXPECT(process == std::vector<std::int64_t>{1024, -1024, 2048, -2048});
  EXPECT(thread == std::vector<std::int64_t>{1024, -1024});
}

bool allocates_with_tag(const char* tag) {
  const char* found = range_of(buffer(host, 1).data()).tag;
  return tag && found ? std::strcmp(tag, found) == 0 : tag == found;
}

void tags_nest() {
  {
    vralloc::scoped_tag outer(std::string("a text that is gone after this line").c_str());
    {
      vralloc::scoped_tag inner("inner");
      EXPECT(allocates_with_tag("inner"));
    }
    EXPECT(allocates_with_tag("a text that is gone after this line"));
  }
  EXPECT(allocates_with_tag(nullptr));
}

vralloc_pool pool_in_use() { return range_of(buffer(host, 1).data()).pool; }

void pools_nest_and_blocks_outlive_them() {
  const vralloc_pool before = pool_in_use();
  buffer survivor;
  {
    vralloc::pool outer(host, "limit:8MiB"), inner(host);
    vralloc::scoped_pool route(outer);
    {
      vralloc::scoped_pool nested(inner);
      EXPECT(pool_in_use() == inner.get());
    }
    inner = outer;
    EXPECT(pool_in_use() == inner.get() && pool_in_use() != before);
    EXPECT(throws<vralloc::out_of_memory>([] { buffer(host, 16 * MiB); }, "of memory"));
    survivor = buffer(host, MiB);
  }
  EXPECT(pool_in_use() == before);
  std::memset(survivor.data(), 1, survivor.size());
}

void a_route_ends_though_the_one_before_it_is_gone() {
  const vralloc_pool before = pool_in_use();
  vralloc::pool inner(host);
  std::optional<vralloc::pool> outer(std::in_place, host);
  vralloc::check(vralloc_pool_route_thread(outer->get(), nullptr));
  {
    vralloc::scoped_pool route(inner);
    outer.reset();
  }
  EXPECT(pool_in_use() == before);
}

int main() {
  a_buffer_owns_its_memory();
  an_empty_buffer_knows_its_device();
  a_buffer_is_aligned();
  failures_are_exceptions();
  a_reporter_hears_its_scope();
  tags_nest();
  pools_nest_and_blocks_outlive_them();
  a_route_ends_though_the_one_before_it_is_gone();
  EXPECT(live_blocks(host) == 0);
  return failures != 0;
}
