/* Where ROCm differs from CUDA, release by release. stand_ins/hip.c says what each release does. */
#include "../harness/test.h"

#define ON_EACH_RELEASE (ON_STAND_IN | ON_HIP | UNSTARTED)
#define LARGE (64 * MIB)

static int release;

/* Runs `body` in a new process for each release that this stand-in has the functions of. */
static void on_each_release(void (*body)(void)) {
  const int releases[] = {60032830, 60140091, 60241133, 60342134, 60443482,
                          70051831, 70125424, 70226015, 71460850};
  for (size_t i = 0; i < COUNT(releases); i++) {
    release = releases[i];
    if ((release >= ROCM(7, 1)) != (target_symbol("hipStreamGetId") != NULL)) continue;
    pid_t child = child_start();
    if (child) {
      child_join(child);
      continue;
    }
    fprintf(stderr, "release %d\n", release);
    stand_in.set("VERSION", release);
    target_start();
    body();
    EXPECT_INTACT();
    exit(EXIT_SUCCESS);
  }
}

static void use_and_free(vralloc_block block, uint32_t seed, void *stream) {
  fill(block, seed, stream);
  verify(block, seed, stream);
  OK(vralloc_free(block.ptr));
}

static void warm_up_and_capture(void) {
  void *streams[] = {stream_create(), stream_create_attached(0)};
  for (size_t i = 0; i < COUNT(streams); i++) {
    vralloc_block shared = allocate(LARGE, NULL);
    OK(vralloc_block_use(shared.ptr, streams[i]));
    use_and_free(shared, 1, streams[i]);
    use_and_free(allocate(LARGE, streams[i]), 2, streams[i]);
    capture_begin(streams[i]);
    use_and_free(allocate(2 * LARGE, streams[i]), 3, streams[i]);
    OK(vralloc_trim(device, 0));
    graph_launch(capture_end(streams[i]), streams[i]);
  }
}

TEST(the_events_of_a_warm_up_leave_its_capture_intact, ON_EACH_RELEASE) {
  on_each_release(warm_up_and_capture);
}

/* Another stream needs the only memory there is, which is freed behind a gate. */
static void take_over_after(void (*change)(void *stream)) {
  void *first = stream_create(), *second = stream_create();
  OK(vralloc_limit_set(device, LARGE));
  vralloc_block block = allocate(LARGE, first);
  int gate = stream_hold(first);
  use_and_free(block, 1, first);
  change(first);
  pthread_t opener = gate_open_soon(gate);
  fill(block = allocate(LARGE, second), 2, second);
  thread_join(opener);
  if (change == capture_begin) graph_destroy(capture_end(first));
  target_finish();
  verify(block, 2, second);
}

static void take_from_a_capturing_stream(void) { take_over_after(capture_begin); }
static void take_from_a_destroyed_stream(void) { take_over_after(stream_destroy); }

TEST(busy_memory_passes_on_from_a_stream_that_has_begun_a_capture, ON_EACH_RELEASE) {
  on_each_release(take_from_a_capturing_stream);
}

TEST(busy_memory_passes_on_from_a_destroyed_stream, ON_EACH_RELEASE) {
  on_each_release(take_from_a_destroyed_stream);
}

static void *free_block(void *ptr) {
  OK(vralloc_free(ptr));
  return NULL;
}

/* The freeing thread finds no capture, and is slow to record its event. */
TEST(an_event_that_lands_in_a_capture_proves_nothing, ON_STAND_IN | ON_HIP) {
  void *held = stream_create(), *other = stream_create();
  /* It leaves a completed event behind, to be used again. */
  OK(vralloc_free(allocate(LARGE, held).ptr));
  EQUAL(reserved_after_trim(), 0);
  vralloc_block block = allocate(LARGE, held);
  int gate = stream_hold(held);
  fill(block, 1, held);
  stand_in.delay("hipEventRecord", 100000);
  pthread_t freeing = thread_start(free_block, block.ptr);
  usleep(30000);
  capture_begin(held);
  thread_join(freeing);
  graph_destroy(capture_end(held));
  stand_in.delay("hipEventRecord", 0);
  pthread_t opener = gate_open_soon(gate);
  fill(block = allocate(LARGE, other), 2, other);
  thread_join(opener);
  target_finish();
  verify(block, 2, other);
}

/* The harness destroys a graph as soon as it has an executable copy. */
static void replay_and_destroy(void) {
  void *stream = stream_create(), *other = stream_create();
  capture_begin(stream);
  vralloc_block scratch = allocate(LARGE, stream);
  use_and_free(scratch, 1, stream);
  void *graph = capture_end(stream);
  EQUAL(reserved_after_trim(), LARGE);
  int gate = stream_hold(stream);
  graph_launch(graph, stream);
  graph_destroy(graph);
  vralloc_block block = allocate(LARGE, other);
  CHECK(!overlap(block, scratch));
  gate_open(gate);
  OK(vralloc_free(block.ptr));
  target_finish();
  EQUAL(reserved_after_trim(), release < ROCM(6, 3) ? LARGE : 0);
}

TEST(a_graphs_memory_outlasts_its_copies_and_launches, ON_EACH_RELEASE) {
  on_each_release(replay_and_destroy);
}

static void grow_and_trim(void) {
  vralloc_pool pool = 0;
  if (release >= ROCM(7, 14)) pool = pool_create("strategy:pages", 0);
  else
    REFUSED_SAYING(VRALLOC_UNSUPPORTED, "ROCm 7.14 or later",
                   vralloc_pool_create(device, "strategy:pages", 0, &pool));
  int gate = stream_hold(LEGACY_STREAM);
  void *blocks[] = {allocate(LARGE, stream_create()).ptr, allocate_in(pool, LARGE, stream_create()).ptr};
  gate_open(gate);
  for (size_t i = 0; i < COUNT(blocks); i++) OK(vralloc_free(blocks[i]));
  OK(vralloc_trim(device, 0));
  EQUAL(stand_in.usage(0).device_bytes, 0);
}

TEST(growing_waits_for_no_stream_and_a_trim_returns_memory, ON_EACH_RELEASE) { on_each_release(grow_and_trim); }
