/* Replays a trace with one stream from standard input, for instructions.sh to count the last pass. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <vralloc.h>

int cuInit(unsigned flags);
int cuDevicePrimaryCtxRetain(void **context, int device);
int cuCtxSetCurrent(void *context);
int cuStreamCreate(void **stream, unsigned flags);

enum { MOST_CALLS = 1 << 22, WARM_UP_PASSES = 3, NON_BLOCKING = 1 };
static const vralloc_device gpu = {VRALLOC_CUDA, 0}; /* As the PyTorch shim and the preload name it. */
/* A free has no bytes. */
static struct { size_t id, bytes; } calls[MOST_CALLS];
static void *blocks[MOST_CALLS], *stream;
static size_t count;

static void must(int status) {
  if (status) fprintf(stderr, "failed with %d: %s\n", status, vralloc_last_error()), exit(1);
}

static void pass(void) {
  for (size_t i = 0; i < count; i++) {
    vralloc_block block = {0};
    must(calls[i].bytes ? vralloc_allocate(gpu, calls[i].bytes, stream, &block) : vralloc_free(blocks[calls[i].id]));
    blocks[calls[i].id] = block.ptr;
  }
  for (size_t i = 0; i < count; i++)
    if (blocks[i]) must(vralloc_free(blocks[i])), blocks[i] = NULL;
}

__attribute__((noinline)) void counted_pass(void) { pass(); }

int main(int argument_count, char **arguments) {
  const char *kind = argument_count > 1 ? arguments[1] : "announcing";
  size_t pairs = 0;
  for (char line[256]; count < MOST_CALLS && fgets(line, sizeof line, stdin);) {
    if (sscanf(line, "alloc,%zu,%zu", &calls[count].id, &calls[count].bytes) == 2) count++, pairs++;
    else if (sscanf(line, "free,%zu", &calls[count].id) == 1) count++;
  }
  void *context;
  must(cuInit(0) || cuDevicePrimaryCtxRetain(&context, 0) || cuCtxSetCurrent(context));
  must(cuStreamCreate(&stream, NON_BLOCKING));
  if (strcmp(kind, "ordinary")) must(vralloc_stream_attach(gpu, stream, VRALLOC_STREAM_ANNOUNCES_CAPTURES));
  if (!strcmp(kind, "pool")) {
    vralloc_pool pool;
    must(vralloc_pool_create(gpu, "", VRALLOC_POOL_GRAPHS, &pool));
    must(vralloc_pool_route_thread(pool, NULL));
  }
  for (int i = 0; i < WARM_UP_PASSES; i++) pass();
  counted_pass();
  printf("%zu\n", pairs);
}
