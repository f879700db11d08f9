#include "workload.h"

#define MAX_THREADS 64
#define SLOTS 48
#define MAIL_SLOTS 8
/* This often the host waits for a stream, so that queues stay bounded. */
#define STEPS_BETWEEN_FINISHES 256

/* A worker's streams. Only the first two capture, and the last is the legacy or per-thread one. */
enum { PLAIN, ANNOUNCING, ATTACHED, BUILT_IN, LANES };

struct owned {
  vralloc_block block;
  uint32_t seed;
  int lane;
  bool has_no_stream;
};

struct worker {
  uint64_t random;
  void *streams[LANES], *graphs[LANES];
  vralloc_pool own_pool, graph_pools[LANES];
  struct owned slots[SLOTS];
  struct workload_totals totals;
};

static struct workload plan;
static double deadline;
static vralloc_pool shared_pool;
/* Blocks on their way from one thread to another, each with an event after its last use. */
static struct letter {
  struct owned owned;
  void *event;
} mail[MAIL_SLOTS];
static pthread_mutex_t mail_lock = PTHREAD_MUTEX_INITIALIZER;
/* HIP cannot wait for an event whose stream has gone or is capturing, so there this one records them. */
static void *courier;

static uint64_t below(struct worker *worker, uint64_t bound) { return random_below(&worker->random, bound); }

static size_t any_size(struct worker *worker) {
  return 1 + below(worker, plan.largest_block >> (below(worker, 3) ? below(worker, 16) : 0));
}

/* Running out of memory is expected, since the limit keeps changing. */
static bool obtain(struct worker *worker, vralloc_pool pool, void *stream, vralloc_block *out) {
  size_t bytes = any_size(worker);
  vralloc_status status = try_allocate(pool, bytes, stream, out);
  if (status == VRALLOC_OUT_OF_MEMORY) {
    worker->totals.refusals++;
    return false;
  }
  OK(status);
  COMPARE(out->size, >=, bytes);
  worker->totals.blocks++;
  worker->totals.bytes += out->size;
  return true;
}

static void create(struct worker *worker, struct owned *slot) {
  struct owned made = {.seed = below(worker, UINT32_MAX), .lane = below(worker, LANES)};
  made.has_no_stream = below(worker, 32) == 0;
  uint64_t draw = below(worker, 16);
  vralloc_pool pool = draw == 0 ? worker->own_pool : draw == 1 ? shared_pool : 0;
  void *stream = worker->streams[made.lane];
  if (!obtain(worker, pool, made.has_no_stream ? VRALLOC_NO_STREAM : stream, &made.block)) return;
  fill(made.block, made.seed, stream);
  *slot = made;
}

static void free_in_place(struct worker *worker, struct owned *slot) {
  verify(slot->block, slot->seed, worker->streams[slot->lane]);
  OK(vralloc_free(slot->block.ptr));
  slot->block.ptr = NULL;
}

static void free_elsewhere(struct worker *worker, struct owned *slot) {
  void *other = worker->streams[below(worker, LANES)];
  stream_follow(other, worker->streams[slot->lane]);
  verify(slot->block, slot->seed, other);
  OK(vralloc_free_on(slot->block.ptr, other));
  slot->block.ptr = NULL;
}

static void free_after_use_elsewhere(struct worker *worker, struct owned *slot) {
  void *other = worker->streams[below(worker, LANES)];
  stream_follow(other, worker->streams[slot->lane]);
  OK(vralloc_block_use(slot->block.ptr, other));
  verify(slot->block, slot->seed, other);
  free_in_place(worker, slot);
}

static void free_received(struct letter letter, void *stream) {
  if (!letter.owned.block.ptr) return;
  event_await_and_destroy(stream, letter.event);
  verify(letter.owned.block, letter.owned.seed, stream);
  OK(vralloc_free_on(letter.owned.block.ptr, stream));
}

/* The stream of a mailed block may be destroyed before the block is freed. */
static void exchange_by_mail(struct worker *worker, struct owned *slot) {
  if (courier) stream_follow(courier, worker->streams[slot->lane]);
  struct letter sent = {*slot, event_record(courier ?: worker->streams[slot->lane])};
  struct letter *box = &mail[below(worker, MAIL_SLOTS)];
  slot->block.ptr = NULL;
  pthread_mutex_lock(&mail_lock);
  struct letter received = *box;
  *box = sent;
  pthread_mutex_unlock(&mail_lock);
  free_received(received, worker->streams[below(worker, LANES)]);
}

static void drop_graph(struct worker *worker, int lane) {
  if (worker->graphs[lane]) graph_destroy(worker->graphs[lane]);
  worker->graphs[lane] = NULL;
}

static void capture(struct worker *worker, int lane) {
  void *stream = worker->streams[lane];
  vralloc_block blocks[3];
  size_t count = 0;
  uint32_t seed = below(worker, UINT32_MAX);
  vralloc_pool pool = below(worker, 2) ? worker->graph_pools[lane] : 0;
  drop_graph(worker, lane);
  if (lane == ANNOUNCING) OK(vralloc_capture_begin(device));
  capture_begin(stream);
  for (int round = 0; round < 2; round++) {
    for (; count < COUNT(blocks) && obtain(worker, pool, stream, &blocks[count]); count++)
      fill(blocks[count], seed + count, stream);
    while (count) {
      count--;
      verify(blocks[count], seed + count, stream);
      OK(vralloc_free(blocks[count].ptr));
    }
  }
  /* An older block that the graph goes on reading. */
  struct owned *older = &worker->slots[below(worker, SLOTS)];
  if (older->block.ptr && older->lane == lane && !older->has_no_stream) free_in_place(worker, older);
  if (!(worker->graphs[lane] = capture_end(stream))) FAIL("a capture was ruined");
  if (lane == ANNOUNCING) OK(vralloc_capture_end(device));
  worker->totals.captures++;
}

static void replay(struct worker *worker, int lane) {
  if (!worker->graphs[lane]) return;
  graph_launch(worker->graphs[lane], worker->streams[lane]);
  worker->totals.replays++;
}

static void open_lane(struct worker *worker, int lane) {
  uint32_t flags = lane == ANNOUNCING ? VRALLOC_STREAM_ANNOUNCES_CAPTURES : 0;
  if (lane == BUILT_IN) worker->streams[lane] = below(worker, 2) ? LEGACY_STREAM : PER_THREAD_STREAM;
  else worker->streams[lane] = lane == PLAIN ? stream_create() : stream_create_attached(flags);
  worker->graph_pools[lane] = pool_create(NULL, VRALLOC_POOL_GRAPHS);
  worker->totals.streams++;
}

/* The stream is destroyed with its work still queued. */
static void close_lane(struct worker *worker, int lane) {
  for (struct owned *slot = worker->slots; slot < worker->slots + SLOTS; slot++)
    if (slot->block.ptr && slot->lane == lane) free_in_place(worker, slot);
  drop_graph(worker, lane);
  OK(vralloc_pool_release(worker->graph_pools[lane]));
  if (lane == BUILT_IN) return;
  if (lane != PLAIN) OK(vralloc_stream_detach(device, worker->streams[lane]));
  stream_destroy(worker->streams[lane]);
}

/* Two at once, so that handles pass from one kind of stream to another. */
static void replace_lanes(struct worker *worker, int lane) {
  int other = (lane + 1 + below(worker, LANES - 1)) % LANES;
  close_lane(worker, lane);
  close_lane(worker, other);
  open_lane(worker, other);
  open_lane(worker, lane);
}

/* The old pool's blocks stay live. */
static void replace_pool(struct worker *worker) {
  static const char *const options[] = {"strategy:pages", "strategy:segments", "strategy:bins",
                                        "strategy:direct"};
  size_t first = !target_has_pages();
  if (worker->own_pool) OK(vralloc_pool_release(worker->own_pool));
  worker->own_pool = pool_create(options[first + below(worker, COUNT(options) - first)], 0);
  worker->totals.pools++;
}

static void trim(struct worker *worker) {
  size_t keep = below(worker, 2) * below(worker, reserved() + 1);
  OK(below(worker, 2) ? vralloc_trim(device, keep) : vralloc_pool_trim(shared_pool, keep));
  worker->totals.trims++;
}

/* Between a little under and well over what the threads hold on average. */
static void change_limit(struct worker *worker) {
  size_t usual = plan.threads * SLOTS * plan.largest_block / 8;
  OK(vralloc_limit_set(device, usual + below(worker, 2 * usual)));
}

static void step(struct worker *worker) {
  struct owned *slot = &worker->slots[below(worker, SLOTS)];
  int lane = below(worker, LANES);
  uint64_t draw = below(worker, 1000);
  if (draw < 2) trim(worker);
  else if (draw < 4) change_limit(worker);
  else if (draw < 6) replace_pool(worker);
  else if (draw < 10) replace_lanes(worker, lane);
  else if (draw < 20 && lane <= ANNOUNCING && device.kind != VRALLOC_HOST) capture(worker, lane);
  else if (draw < 25) drop_graph(worker, lane);
  else if (draw < 60) replay(worker, lane);
  else if (draw < 90) dawdle(below(worker, 2000), worker->streams[lane]);
  else if (!slot->block.ptr) create(worker, slot);
  else if (draw < 200) free_elsewhere(worker, slot);
  else if (draw < 300) free_after_use_elsewhere(worker, slot);
  else if (draw < 400) exchange_by_mail(worker, slot);
  else if (draw < 500) verify(slot->block, slot->seed, worker->streams[slot->lane]);
  else free_in_place(worker, slot);
}

static void *work(void *argument) {
  struct worker *worker = argument;
  target_use(0);
  for (int lane = 0; lane < LANES; lane++) open_lane(worker, lane);
  replace_pool(worker);
  while (worker->totals.steps < plan.steps_per_thread && seconds_now() < deadline) {
    step(worker);
    if (++worker->totals.steps % STEPS_BETWEEN_FINISHES) continue;
    stream_finish(worker->streams[below(worker, LANES)]);
    if (take_mismatch()) FAIL("a block was overwritten");
  }
  for (int lane = 0; lane < LANES; lane++) close_lane(worker, lane);
  OK(vralloc_pool_release(worker->own_pool));
  return NULL;
}

static void add(struct workload_totals *sum, struct workload_totals more) {
  sum->steps += more.steps, sum->blocks += more.blocks, sum->bytes += more.bytes;
  sum->refusals += more.refusals, sum->captures += more.captures, sum->replays += more.replays;
  sum->streams += more.streams, sum->pools += more.pools, sum->trims += more.trims;
}

struct workload_totals workload_run(struct workload workload) {
  static struct worker workers[MAX_THREADS];
  pthread_t threads[MAX_THREADS];
  struct workload_totals totals = {0};
  COMPARE(workload.threads, <=, MAX_THREADS);
  plan = workload;
  memset(mail, 0, sizeof mail);
  courier = device.kind == VRALLOC_HIP ? stream_create() : NULL;
  deadline = seconds_now() + plan.seconds;
  shared_pool = pool_create(NULL, 0);
  for (int i = 0; i < plan.threads; i++) {
    workers[i] = (struct worker){.random = plan.seed * MAX_THREADS + i};
    threads[i] = thread_start(work, &workers[i]);
  }
  for (int i = 0; i < plan.threads; i++) {
    thread_join(threads[i]);
    add(&totals, workers[i].totals);
  }
  for (int i = 0; i < MAIL_SLOTS; i++) free_received(mail[i], LEGACY_STREAM);
  OK(vralloc_pool_release(shared_pool));
  EXPECT_INTACT();

  vralloc_stats end = stats();
  EQUAL(end.allocation.allocated, totals.blocks);
  EQUAL(end.allocation.freed, totals.blocks);
  EQUAL(end.allocated_bytes.allocated, totals.bytes);
  EQUAL(end.allocated_bytes.current, 0);
  EQUAL(reserved_once_graphs_are_gone(0), 0);
  if (stand_in.usage) EQUAL(stand_in.usage(0).device_bytes, 0);
  return totals;
}
