/* Stream order. A held stream has work queued that writes and then checks a block, so a block that
 * is reused too early shows as a mismatch on one side or the other. */
#include "../harness/test.h"

#define LARGE (64 * MIB)

static void use(vralloc_block block, uint32_t seed, void *stream) {
  fill(block, seed, stream);
  verify(block, seed, stream);
}

/* Takes `bytes` on `stream` and writes them while `gate` is shut, unless the library waits for it. */
static void race_for(size_t bytes, void *stream, int gate) {
  vralloc_block block = allocate(bytes, stream);
  fill(block, 1000, stream);
  stream_let_run(stream);
  gate_open(gate);
  target_finish();
  verify(block, 1000, stream);
  OK(vralloc_free(block.ptr));
  EXPECT_INTACT();
}

TEST(the_harness_notices_a_block_that_is_reused_early, PAGES | ON_GPU) {
  void *held = stream_create(), *other = stream_create();
  vralloc_block block = allocate(LARGE, other);
  int gate = stream_hold(held);
  use(block, 1, held);
  OK(vralloc_free_idle(block.ptr));
  vralloc_block next = allocate(LARGE, other);
  fill(next, 2, other);
  stream_finish(other);
  gate_open(gate);
  target_finish();
  verify(next, 2, other);
  target_finish();
  CHECK(take_mismatch());
}

TEST(a_held_stream_reuses_its_own_blocks_without_blocking, CACHING | ON_GPU) {
  void *streams[] = {stream_create(), stream_create_attached(0), LEGACY_STREAM, PER_THREAD_STREAM};
  for (size_t i = 0; i < COUNT(streams); i++) {
    OK(vralloc_free(allocate(LARGE, streams[i]).ptr));
    size_t before = reserved();
    int gate = stream_hold(streams[i]);
    for (int round = 0; round < 20; round++) {
      vralloc_block block = allocate(LARGE, streams[i]);
      use(block, round, streams[i]);
      OK(vralloc_free(block.ptr));
    }
    CHECK(!stream_is_done(streams[i]));
    EQUAL(reserved(), before);
    gate_open(gate);
    EXPECT_INTACT();
  }
  EQUAL(stats().host_waits, 0);
}

TEST(an_attached_stream_records_no_event_on_the_cached_path, SPLITTING | ON_STAND_IN) {
  void *stream = stream_create_attached(VRALLOC_STREAM_ANNOUNCES_CAPTURES);
  OK(vralloc_free(allocate(4 * KIB, stream).ptr));
  uint64_t calls = stand_in.calls(NULL);
  for (int i = 0; i < 100; i++) OK(vralloc_free(allocate(4 * KIB, stream).ptr));
  EQUAL(stand_in.calls(NULL), calls);
}

TEST(a_block_freed_on_a_held_stream_is_safe_from_other_streams, CACHING | ON_GPU) {
  void *streams[] = {stream_create(), stream_create_attached(0), LEGACY_STREAM, PER_THREAD_STREAM};
  void *other = stream_create();
  for (size_t i = 0; i < 2 * COUNT(streams); i++) {
    size_t bytes = i % 2 ? LARGE : 4 * KIB;
    vralloc_block block = allocate(bytes, streams[i / 2]);
    int gate = stream_hold(streams[i / 2]);
    use(block, 1, streams[i / 2]);
    OK(vralloc_free(block.ptr));
    race_for(bytes, other, gate);
    EQUAL(reserved_after_trim(), 0);
  }
}

TEST(pages_move_to_another_stream_behind_a_device_side_wait, PAGES | ON_CUDA) {
  void *held = stream_create(), *other = stream_create();
  vralloc_block blocks[8];
  OK(vralloc_limit_set(device, 8 * LARGE));
  for (int i = 0; i < 8; i++) blocks[i] = allocate(LARGE, held);
  int gate = stream_hold(held);
  for (int i = 0; i < 8; i++) use(blocks[i], i, held);
  for (int i = 0; i < 8; i += 2) OK(vralloc_free(blocks[i].ptr));
  race_for(4 * LARGE, other, gate);
  for (int i = 1; i < 8; i += 2) verify(blocks[i], i, held);
  CHECK(stats().page_moves > 0 && stats().stream_waits > 0 && stats().host_waits == 0);
}

TEST(waits_between_streams_can_be_forbidden, PAGES | ON_GPU) {
  void *held = stream_create(), *other = stream_create();
  OK(vralloc_configure("stream_waits:false"));
  vralloc_block block = allocate(LARGE, held);
  int gate = stream_hold(held);
  use(block, 1, held);
  OK(vralloc_free(block.ptr));
  use(allocate(LARGE, other), 2, other);
  stream_finish(other);
  gate_open(gate);
}

/* Like a receive that is queued after the free, and waits for the stream that wants the memory. */
TEST(a_stream_never_waits_for_work_queued_after_the_free, PAGES | ON_GPU) {
  void *receiver = stream_create_attached(0), *sender = stream_create_attached(0);
  vralloc_block block = allocate(LARGE, receiver);
  int earlier = stream_hold(receiver);
  use(block, 1, receiver);
  OK(vralloc_free(block.ptr));
  int receive = stream_hold(receiver);
  use(allocate(LARGE, sender), 2, sender);
  gate_open(earlier);
  stream_finish(sender);
  gate_open(receive);
}

TEST(a_free_on_another_stream_waits_for_that_stream, CACHING | ON_GPU) {
  void *own = stream_create(), *held = stream_create();
  vralloc_block block = allocate(LARGE, own);
  int gate = stream_hold(held);
  use(block, 1, held);
  OK(vralloc_free_on(block.ptr, held));
  race_for(LARGE, own, gate);
}

TEST(a_block_used_on_a_second_stream_waits_for_it, CACHING | ON_GPU | UNMAPS_UNDER_WORK) {
  void *own = stream_create_attached(0), *held = stream_create();
  for (size_t bytes = 4 * KIB; bytes <= LARGE; bytes *= 128) {
    vralloc_block block = allocate(bytes, own);
    int gate = stream_hold(held);
    OK(vralloc_block_use(block.ptr, held));
    use(block, 1, held);
    OK(vralloc_free(block.ptr));
    race_for(bytes, own, gate);
  }
}

TEST(memory_does_not_pile_up_while_the_host_runs_ahead, SPLITTING | ON_CUDA) {
  OK(vralloc_configure("prefer:memory"));
  void *own = stream_create_attached(0), *held = stream_create_attached(0);
  int gate = stream_hold(held);
  for (int i = 0; i < 100; i++) {
    vralloc_block block = allocate(256 * MIB, own);
    fill(block, i, own);
    stream_follow(held, own);
    verify(block, i, held);
    OK(vralloc_block_use(block.ptr, held));
    OK(vralloc_free(block.ptr));
    COMPARE(reserved(), <=, 3 * 256 * MIB);
  }
  EQUAL(stats().host_waits, 0);
  gate_open(gate);
}

TEST(memory_is_not_stranded_on_a_finished_stream, CACHING) {
  void *streams[] = {stream_create(), stream_create_attached(0), LEGACY_STREAM, stream_create()};
  for (size_t i = 0; i < COUNT(streams); i++) {
    vralloc_block block = allocate(256 * MIB, streams[i]);
    use(block, i, streams[i]);
    OK(vralloc_free(block.ptr));
    stream_finish(streams[i]);
    COMPARE(reserved(), <, 2 * 256 * MIB);
  }
}

static void *free_block(void *ptr) {
  target_use(0);
  OK(vralloc_free(ptr));
  return NULL;
}

TEST(a_block_is_not_offered_before_its_event_is_recorded, CACHING | ON_STAND_IN) {
  void *held = stream_create(), *other = stream_create();
  /* It leaves a completed event behind, to be used again. */
  OK(vralloc_free(allocate(LARGE, held).ptr));
  vralloc_block block = allocate(LARGE, held);
  int gate = stream_hold(held);
  use(block, 1, held);
  stand_in.delay(BY_VENDOR("cuEventRecord", "hipEventRecord"), 50000);
  pthread_t freeing = thread_start(free_block, block.ptr);
  usleep(20000);
  race_for(LARGE, other, gate);
  thread_join(freeing);
}

TEST(a_trim_takes_nothing_from_under_queued_work, EACH_STRATEGY | ON_GPU) {
  void *streams[] = {stream_create(), stream_create_attached(0)};
  for (size_t i = 0; i < COUNT(streams); i++) {
    vralloc_block block = allocate(LARGE, streams[i]);
    int gate = stream_hold(streams[i]);
    use(block, 1, streams[i]);
    pthread_t opener = gate_open_soon(gate);
    OK(vralloc_free(block.ptr));
    OK(vralloc_trim(device, 0));
    thread_join(opener);
    EXPECT_INTACT();
    EQUAL(reserved_after_trim(), 0);
  }
}

TEST(a_trim_returns_though_a_stream_waits_for_the_trimming_thread, PAGES | ON_GPU) {
  void *held = stream_create();
  vralloc_block block = allocate(LARGE, held);
  int gate = stream_hold(held);
  use(block, 1, held);
  OK(vralloc_free(block.ptr));
  EQUAL(reserved_after_trim(), LARGE);
  gate_open(gate);
}

TEST(a_trim_returns_though_a_busy_plain_stream_waits_for_the_trimming_thread,
     PAGES | ON_GPU | UNMAPS_UNDER_WORK) {
  void *held = stream_create();
  vralloc_block block = allocate(4 * MIB, held);
  /* After so many, only some frees record an event. */
  for (int i = 0; i < 256; i++) OK(vralloc_free(allocate(KIB, held).ptr));
  int gate = stream_hold(held);
  use(block, 1, held);
  OK(vralloc_free(block.ptr));
  COMPARE(reserved_after_trim(), >=, 4 * MIB);
  gate_open(gate);
  stream_finish(held);
  EQUAL(reserved_after_trim(), 0);
}

TEST(memory_of_destroyed_streams_is_used_again, EACH_STRATEGY) {
  void *streams[10];
  vralloc_block blocks[COUNT(streams)];
  OK(vralloc_limit_set(device, 400 * MIB));
  for (size_t i = 0; i < COUNT(streams); i++) {
    streams[i] = i % 2 ? stream_create_attached(0) : stream_create();
    use(blocks[i] = allocate(32 * MIB, streams[i]), i, streams[i]);
  }
  for (size_t i = 0; i < COUNT(streams); i++) {
    OK(vralloc_free(blocks[i].ptr));
    if (i % 2) OK(vralloc_stream_detach(device, streams[i]));
    stream_destroy(streams[i]);
  }
  use(allocate(400 * MIB, NULL), 99, NULL);
}

TEST(a_new_stream_with_a_dead_streams_handle_inherits_nothing, CACHING | ON_GPU) {
  for (int i = 0; i < 8; i++) {
    bool is_attached = i & 2, is_heir_attached = i & 4;
    size_t bytes = i & 1 ? LARGE : 4 * KIB;
    void *dead = is_attached ? stream_create_attached(0) : stream_create();
    vralloc_block block = allocate(bytes, dead);
    int gate = stream_hold(dead);
    use(block, 1, dead);
    OK(vralloc_free(block.ptr));
    if (is_attached) OK(vralloc_stream_detach(device, dead));
    stream_destroy(dead);
    void *heir = is_heir_attached ? stream_create_attached(0) : stream_create();
    if (stand_in.usage) CHECK(heir == dead);
    race_for(bytes, heir, gate);
    OK(vralloc_trim(device, 0));
  }
}

TEST(a_fence_on_a_new_stream_does_not_speak_for_the_dead_one_before_it, CACHING | ON_GPU | UNMAPS_UNDER_WORK) {
  void *other = stream_create(), *dead = stream_create();
  vralloc_block busy = allocate(4 * MIB, dead), survivor = allocate(KIB, dead);
  int gate = stream_hold(dead);
  use(busy, 1, dead);
  OK(vralloc_free(busy.ptr));
  stream_destroy(dead);
  OK(vralloc_free_on(survivor.ptr, stream_create()));
  race_for(4 * MIB, other, gate);
}

TEST(a_block_of_a_detached_stream_waits_for_it_though_its_handle_is_reused, CACHING | ON_GPU) {
  void *other = stream_create(), *dead = stream_create_attached(0);
  vralloc_block busy = allocate(LARGE, dead);
  int gate = stream_hold(dead);
  use(busy, 1, dead);
  OK(vralloc_stream_detach(device, dead));
  stream_destroy(dead);
  allocate(KIB, stream_create());
  OK(vralloc_free(busy.ptr));
  race_for(LARGE, other, gate);
}

TEST(a_block_can_outlive_its_stream, EACH_STRATEGY) {
  void *plain = stream_create(), *attached = stream_create_attached(0), *other = stream_create();
  vralloc_block first = allocate(MIB, plain), second = allocate(MIB, attached);
  use(second, 1, attached);
  OK(vralloc_stream_detach(device, attached));
  stream_destroy(plain);
  stream_destroy(attached);
  OK(vralloc_free_on(first.ptr, other));
  OK(vralloc_free(second.ptr));
  EXPECT_INTACT();
  EQUAL(reserved_after_trim(), 0);
}

TEST(a_green_contexts_stream_works_on_cuda_12, EACH_STRATEGY | ON_CUDA | ON_STAND_IN) {
  int (*create_context)(void **, void *, int, unsigned) = target_symbol("cuGreenCtxCreate");
  int (*create_stream)(void **, void *, unsigned, int) = target_symbol("cuGreenCtxStreamCreate");
  void *context, *green, *other = stream_create();
  stand_in.set("VERSION", 12080);
  EQUAL(create_context(&context, NULL, 0, 1) || create_stream(&green, context, 1, 0), 0);
  vralloc_block own = allocate(LARGE, green), borrowed = allocate(LARGE, other);
  int gate = stream_hold(green);
  use(own, 1, green);
  use(borrowed, 2, green);
  OK(vralloc_block_use(borrowed.ptr, green));
  pthread_t opener = gate_open_soon(gate);
  OK(vralloc_free(own.ptr));
  OK(vralloc_free(borrowed.ptr));
  vralloc_block next = allocate(LARGE, other);
  fill(next, 3, other);
  thread_join(opener);
  stream_finish(green);
  verify(next, 3, other);
  OK(vralloc_stream_attach(device, green, 0));
  OK(vralloc_stream_detach(device, green));
}

TEST(attachments_are_counted, ON_GPU) {
  void *stream = stream_create_attached(0);
  OK(vralloc_stream_attach(device, stream, 0));
  OK(vralloc_stream_detach(device, stream));
  OK(vralloc_stream_detach(device, stream));
  REFUSED(VRALLOC_INVALID_ARGUMENT, vralloc_stream_detach(device, stream));
  REFUSED(VRALLOC_INVALID_ARGUMENT, vralloc_stream_attach(device, PER_THREAD_STREAM, 0));
}

TEST(thousands_of_streams_need_bounded_memory_and_addresses, SPLITTING) {
  uint64_t addresses = 0;
  for (int i = 0; i < 2000; i++) {
    void *stream = i % 2 ? stream_create_attached(0) : stream_create();
    OK(vralloc_free(allocate(MIB, stream).ptr));
    if (i % 2) OK(vralloc_stream_detach(device, stream));
    stream_finish(stream);
    stream_destroy(stream);
    if (stand_in.usage && !i) addresses = stand_in.usage(0).address_bytes;
  }
  COMPARE(stats().reserved_bytes.peak, <=, 128 * MIB);
  if (!stand_in.usage) return;
  EQUAL(stand_in.usage(0).address_bytes, addresses);
  COMPARE(stand_in.usage(0).events, <=, 100);
}

static void race_without_a_stream(size_t bytes) {
  void *held = stream_create(), *other = stream_create();
  vralloc_block block = allocate(bytes, VRALLOC_NO_STREAM);
  int gate = stream_hold(held);
  use(block, 1, held);
  pthread_t opener = gate_open_soon(gate);
  OK(vralloc_free(block.ptr));
  block = allocate(bytes, VRALLOC_NO_STREAM);
  fill(block, 2, other);
  thread_join(opener);
  target_finish();
  verify(block, 2, other);
  OK(vralloc_free(block.ptr));
  EXPECT_INTACT();
}

TEST(a_free_with_no_stream_waits_for_all_earlier_work, EACH_STRATEGY | ON_GPU) {
  race_without_a_stream(4 * KIB);
  race_without_a_stream(256 * MIB);
  OK(vralloc_trim(device, 0));
  OK(vralloc_limit_set(device, LARGE));
  race_without_a_stream(LARGE);
}

TEST(a_free_with_no_stream_can_use_an_event, PAGES | ON_GPU) {
  OK(vralloc_configure("no_stream_fence:event"));
  race_without_a_stream(256 * MIB);
  if (device.kind == VRALLOC_CUDA) EQUAL(stats().host_waits, 0);
}

static void *write_on_own_stream(void *block) {
  target_use(0);
  fill(*(vralloc_block *)block = allocate(4 * KIB, PER_THREAD_STREAM), 2, PER_THREAD_STREAM);
  stream_let_run(PER_THREAD_STREAM);
  return NULL;
}

TEST(the_per_thread_stream_is_another_stream_in_each_thread, CACHING | ON_GPU) {
  vralloc_block freed_here = allocate(4 * KIB, PER_THREAD_STREAM), theirs;
  vralloc_block freed_there = allocate(4 * KIB, PER_THREAD_STREAM);
  int gate = stream_hold(PER_THREAD_STREAM);
  use(freed_here, 1, PER_THREAD_STREAM);
  use(freed_there, 1, PER_THREAD_STREAM);
  OK(vralloc_free(freed_here.ptr));
  thread_join(thread_start(free_block, freed_there.ptr));
  thread_join(thread_start(write_on_own_stream, &theirs));
  gate_open(gate);
  target_finish();
  verify(theirs, 2, NULL);
}
