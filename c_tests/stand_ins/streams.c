/* Streams and their queued work. A stream outlives its handle, which the next stream reuses. */
#include "core.h"

#define MAX_HANDLES 65536
#define MAX_GATES 65536
#define MAX_CONTEXTS_A_THREAD 32

struct stream *all_streams;
static struct stream *handles[MAX_HANDLES];
static bool is_released[MAX_GATES];

static struct stream *stream_new(bool blocking) {
  static uint64_t next_id = 1;
  struct stream *stream = malloc(sizeof *stream);
  *stream = (struct stream){.id = next_id++,
                            .context = context_current(),
                            .context_id = context_current()->id,
                            .blocking = blocking,
                            .next = all_streams};
  return all_streams = stream;
}

int stream_create(void **handle, bool blocking) {
  TRY(context_check(context_current()));
  for (size_t i = 0; i < MAX_HANDLES; i++) {
    if (handles[i]) continue;
    handles[i] = stream_new(blocking);
    *handle = &handles[i];
    return SUCCESS;
  }
  return OUT_OF_MEMORY;
}

static struct stream *per_thread_stream(void) {
  static __thread struct stream *streams[MAX_CONTEXTS_A_THREAD];
  for (int i = 0; i < MAX_CONTEXTS_A_THREAD; i++) {
    if (!streams[i]) streams[i] = stream_new(true);
    if (streams[i]->context_id == context_current()->id) return streams[i];
  }
  violation("one thread has used too many contexts");
}

int stream_find(struct stream **out, void *handle) {
  if ((uintptr_t)handle <= 2) {
    struct context *context = context_current();
    TRY(context_check(context));
    if (!context->legacy) context->legacy = stream_new(false);
    *out = (uintptr_t)handle == 2 ? per_thread_stream() : context->legacy;
    return SUCCESS;
  }
  if ((uintptr_t)handle - (uintptr_t)handles >= sizeof handles) violation("%p is no stream", handle);
  *out = *(struct stream **)handle;
  if (!*out) violation("stream %p was destroyed", handle);
  if (!(*out)->context->alive || (*out)->context_id != (*out)->context->id)
    violation("stream %p died with its context", handle);
  return SUCCESS;
}

int stream_destroy(void *handle) {
  struct stream *stream;
  if ((uintptr_t)handle <= 2) return INVALID_HANDLE;
  TRY(stream_find(&stream, handle));
  struct graph *graph;
  if (stream->capture && capture_end(handle, &graph) == SUCCESS) graph_destroy(graph);
  *(struct stream **)handle = NULL;
  return SUCCESS;
}

int stream_id(void *handle, uint64_t *id) {
  struct stream *stream;
  TRY(stream_find(&stream, handle));
  TRY(capture_ruin(stream->capture, STREAM_CAPTURE_UNSUPPORTED));
  TRY(capture_check_legacy(stream));
  *id = stream->id;
  return SUCCESS;
}

static bool advance(struct mark mark);

static bool run(const struct stream *stream, const struct operation *operation) {
  switch (operation->kind) {
  case KERNEL:
    memory_check_access(operation->data, operation->bytes, stream->context);
    operation->kernel(operation->data, operation->bytes, operation->value);
    return true;
  case COPY:
    memmove(operation->data, operation->source, operation->bytes);
    return true;
  case CALLBACK:
    operation->callback(operation->data);
    return true;
  case WAIT:
    return advance(operation->awaited);
  default:
    return is_released[operation->value];
  }
}

/* Runs work up to the mark, and says whether it got there. */
static bool advance(struct mark mark) {
  struct stream *stream = mark.stream;
  while (stream->done < mark.count) {
    struct operation *operation = stream->first;
    if (!run(stream, operation)) return false;
    stream->first = operation->next;
    stream->done++;
    free(operation);
  }
  return true;
}

static void catch_up(struct stream *stream) {
  if (stream->queued > (uint64_t)settings.lag)
    advance((struct mark){stream, stream->queued - settings.lag});
}

/* A poll makes one step of progress, so that polling ends even when streams lag. */
bool mark_reach(struct mark mark, bool block) {
  if (!block) {
    bool was_reached = mark.stream->done >= mark.count;
    if (!was_reached) advance((struct mark){mark.stream, mark.stream->done + 1});
    return was_reached;
  }
  while (!advance(mark)) await_progress();
  return true;
}

void stream_push(struct stream *stream, struct operation operation) {
  struct operation *queued = malloc(sizeof *queued);
  *queued = operation;
  queued->next = NULL;
  *(stream->first ? &stream->last->next : &stream->first) = queued;
  stream->last = queued;
  stream->queued++;
  catch_up(stream);
}

static void order_after(struct stream *stream, struct stream *other) {
  if (other && other->first)
    stream_push(stream, (struct operation){.kind = WAIT, .awaited = {other, other->queued}});
}

/* The legacy stream and the blocking streams of a context wait for each other. */
void stream_order_after_legacy(struct stream *stream) {
  if (stream->blocking) order_after(stream, stream->context->legacy);
  if (stream != stream->context->legacy) return;
  for (struct stream *other = all_streams; other; other = other->next)
    if (other->blocking && other->context_id == stream->context_id) order_after(stream, other);
}

int stream_submit(void *handle, struct operation operation) {
  struct stream *stream;
  TRY(stream_find(&stream, handle));
  TRY(capture_check_legacy(stream));
  if (stream->capture) return capture_add(stream->capture, operation);
  while (stream->context->waiting_frees) await_progress();
  stream_order_after_legacy(stream);
  stream_push(stream, operation);
  return SUCCESS;
}

int stream_finish(void *handle, bool block) {
  struct stream *stream;
  TRY(stream_find(&stream, handle));
  TRY(capture_ruin(stream->capture, STREAM_CAPTURE_UNSUPPORTED));
  TRY(capture_check_legacy(stream));
  TRY(capture_check_unsafe_call());
  stream_order_after_legacy(stream);
  return mark_reach((struct mark){stream, stream->queued}, block) ? SUCCESS : NOT_READY;
}

void context_finish(struct context *context) {
  for (struct stream *stream = all_streams; stream; stream = stream->next)
    if (stream->context_id == context->id) mark_reach((struct mark){stream, stream->queued}, true);
}

int context_synchronize(void) {
  TRY(context_check(context_current()));
  TRY(capture_check_context(context_current()));
  context_finish(context_current());
  return SUCCESS;
}

static bool overlaps(const char *a, size_t a_bytes, const char *b, size_t b_bytes) {
  return a && a < b + b_bytes && b < a + a_bytes;
}

bool queued_work_touches(const char *start, size_t bytes) {
  for (struct stream *stream = all_streams; stream; stream = stream->next)
    for (struct operation *work = stream->first; work; work = work->next)
      if (overlaps(work->data, work->bytes, start, bytes) ||
          overlaps(work->source, work->bytes, start, bytes))
        return true;
  return false;
}

static void fill_kernel(void *data, size_t bytes, uint32_t byte) { memset(data, byte, bytes); }

static struct operation kernel_on(stand_in_kernel *kernel, void *data, size_t bytes, uint32_t value) {
  return (struct operation){
      .kind = KERNEL, .kernel = kernel, .data = data, .bytes = bytes, .value = value};
}

int memory_fill(void *data, int byte, size_t bytes, void *stream) {
  if (bytes && !region_at(data)) return INVALID_VALUE;
  return stream_submit(stream, kernel_on(fill_kernel, data, bytes, byte));
}

/* Memory that is copied must at least be open to its own device. */
static int check_copied(const char *start, size_t bytes, bool *is_pageable) {
  struct region *region = region_at(start);
  if (!region) {
    *is_pageable = true;
    return addresses_are_reserved(start, 1) ? INVALID_VALUE : SUCCESS;
  }
  struct context owner = {.device = region->device};
  if (page_is_on_host(region->page)) owner.device = context_current()->device;
  memory_check_access(start, bytes, region->kind == MAPPING ? &owner : region->context);
  return SUCCESS;
}

static bool is_on_a_device(const struct region *region) {
  return region && region->kind != PINNED && !page_is_on_host(region->page);
}

static bool has_pages_closed_to(int device, const char *start, size_t bytes) {
  struct region *region;
  for (const char *at = start; at < start + bytes && (region = region_at(at)); at = region->start + region->bytes)
    if (region->kind == MAPPING && region->device != device && !(region->access >> device & 1)) return true;
  return false;
}

/* Between devices, plain allocations need no peer access. Pages must be open to the device that
 * copies, unless the copy names both devices. */
int memory_copy(void *to, const void *from, size_t bytes, void *handle, bool wait) {
  struct stream *stream;
  TRY(stream_find(&stream, handle));
  int device = stream->context->device;
  if (is_on_a_device(region_at(to)) && is_on_a_device(region_at(from)) &&
      (has_pages_closed_to(device, to, bytes) || has_pages_closed_to(device, from, bytes)))
    return INVALID_VALUE;
  return memory_copy_peer(to, from, bytes, handle, wait);
}

int memory_copy_peer(void *to, const void *from, size_t bytes, void *handle, bool wait) {
  struct stream *stream;
  TRY(stream_find(&stream, handle));
  TRY(check_copied(to, bytes, &wait));
  TRY(check_copied(from, bytes, &wait));
  TRY(stream_submit(handle,
                    (struct operation){.kind = COPY, .data = to, .source = from, .bytes = bytes}));
  if (wait && !stream->capture) mark_reach((struct mark){stream, stream->queued}, true);
  return SUCCESS;
}

int stand_in_launch(void *stream, stand_in_kernel *kernel, void *data, size_t bytes, uint32_t value) {
  lock();
  int code = vendor_prepare_thread();
  if (!code) code = stream_submit(stream, kernel_on(kernel, data, bytes, value));
  unlock();
  return code;
}

int stand_in_hold(void *stream) {
  static int gates;
  lock();
  int gate = gates++;
  if (gate == MAX_GATES) violation("too many gates");
  if (vendor_prepare_thread() || stream_submit(stream, (struct operation){.kind = GATE, .value = gate}))
    violation("stream %p cannot be held", stream);
  unlock();
  return gate;
}

void stand_in_release(int gate) {
  lock();
  is_released[gate] = true;
  for (struct stream *stream = all_streams; stream; stream = stream->next) catch_up(stream);
  announce_progress();
  unlock();
}
