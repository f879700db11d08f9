/* No call waits for work that it has nothing to do with. Where one did, these tests would hang. */
#include "../harness/test.h"

#define LARGE (64 * MIB)

/* So that an ordinary stream no longer records an event at each free. */
static void make_busy(void *stream) {
  for (int i = 0; i < 300; i++) OK(vralloc_free(allocate(KIB, stream).ptr));
}

TEST(a_free_on_the_legacy_stream_is_a_barrier_unless_it_is_a_cached_one, CACHING | ON_GPU | ON_CUDA) {
  void *held = stream_create_blocking(), *other = stream_create_blocking();
  vralloc_block kept = allocate(KIB, other), small = allocate(KIB, NULL), large = allocate(LARGE, NULL);
  int gate = stream_hold(held);
  OK(vralloc_free_cached(large.ptr));
  OK(vralloc_trim_with(device, 0, strategy == PAGES ? 0 : SIZE_MAX, VRALLOC_TRIM_NO_WAIT));
  fill(kept, 1, other);
  stream_finish(other);
  OK(vralloc_free(small.ptr));
  fill(kept, 2, other);
  stream_let_run(other);
  CHECK(!stream_is_done(other));
  gate_open(gate);
}

TEST(a_trim_after_frees_on_an_ordinary_stream_holds_up_no_launch, PAGES | ON_GPU | UNMAPS_UNDER_WORK) {
  void *stream = stream_create();
  make_busy(stream);
  vralloc_block kept = allocate(LARGE, stream);
  int gate = stream_hold(stream_create());
  for (int i = 0; i < 10; i++) OK(vralloc_free(allocate(2 * MIB, stream).ptr));
  OK(vralloc_trim(device, 0));
  fill(kept, 1, stream);
  stream_finish(stream);
  OK(vralloc_free(kept.ptr));
  CHECK(reserved_after_trim() == 0 && stats().num_sync_all_streams == 0);
  gate_open(gate);
}

TEST(an_idle_release_holds_up_no_launch, PAGES | ON_GPU | UNMAPS_UNDER_WORK | ALONE) {
  void *stream = stream_create_attached(0);
  int gate = stream_hold(stream_create());
  OK(vralloc_free(allocate(LARGE, stream).ptr));
  OK(vralloc_configure("idle_release_ms:20"));
  for (int i = 0; i < 1000 && reserved() > 0; i++) usleep(10000);
  CHECK(reserved() == 0 && stats().num_sync_all_streams == 0);
  gate_open(gate);
}

TEST(what_a_released_pool_has_left_holds_up_no_allocation, ON_GPU) {
  void *stream = stream_create();
  vralloc_pool pool = pool_create("strategy:segments", 0);
  vralloc_block last = allocate_in(pool, LARGE, stream);
  OK(vralloc_pool_release(pool));
  int gate = stream_hold(stream_create());
  OK(vralloc_free(last.ptr));
  stream_finish(stream);
  for (int i = 0; i < 4; i++) allocate(LARGE, stream);
  gate_open(gate);
  OK(vralloc_pool_release(pool_create("strategy:segments", 0)));
  EQUAL(reserved(), 4 * LARGE);
}

TEST(a_finished_stream_gives_up_its_memory_beside_a_kernel_that_does_not_end, PAGES | ON_GPU | UNMAPS_UNDER_WORK) {
  void *stream = stream_create();
  OK(vralloc_configure("limit:256MiB,oom_wait_ms:2000"));
  make_busy(stream);
  OK(vralloc_free(allocate(250 * MIB, stream).ptr));
  make_busy(stream);
  int gate = stream_hold(stream_create());
  allocate(256 * MIB, stream_create());
  gate_open(gate);
}

TEST(cached_frees_of_streams_that_are_gone_wait_for_nothing_and_level_off, PAGES | ON_GPU | UNMAPS_UNDER_WORK) {
  int gate = stream_hold(stream_create());
  for (int round = 0; round < 40; round++) {
    void *stream = stream_create();
    vralloc_block block = allocate(LARGE, stream);
    fill(block, round, stream);
    stream_finish(stream);
    stream_destroy(stream);
    OK(vralloc_free_cached(block.ptr));
  }
  CHECK(reserved() <= 8 * LARGE && stats().num_sync_all_streams == 0);
  gate_open(gate);
  OK(vralloc_trim_with(device, 0, 0, VRALLOC_TRIM_WAIT));
  EQUAL(reserved(), 0);
}

TEST(a_trim_can_wait_for_as_long_as_it_takes, CACHING | ON_GPU) {
  void *stream = stream_create_attached(0);
  vralloc_block block = allocate(LARGE, stream);
  int gate = stream_hold(stream);
  fill(block, 1, stream);
  OK(vralloc_free(block.ptr));
  REFUSED(VRALLOC_INVALID_ARGUMENT, vralloc_trim_with(device, 0, 0, VRALLOC_TRIM_WAIT | VRALLOC_TRIM_NO_WAIT));
  pthread_t opener = gate_open_soon(gate);
  OK(vralloc_trim_with(device, 0, 0, VRALLOC_TRIM_WAIT));
  EQUAL(reserved(), 0);
  thread_join(opener);
}

TEST(graphs_do_not_register_pages_with_nccl, PAGES | ON_GPU | ON_CUDA | ALONE) {
  unsetenv("NCCL_GRAPH_REGISTER");
  allocate(KIB, NULL);
  CONTAINS(getenv("NCCL_GRAPH_REGISTER") ?: "", "0");
}
