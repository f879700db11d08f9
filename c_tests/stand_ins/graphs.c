/* Stream capture, with the rules measured on a real driver. A graph is its operations in the
 * order they were captured; an executable graph and each launch hold a reference to it. */
#include "core.h"

struct user_object {
  void *payload;
  void (*destroy)(void *);
  struct user_object *next;
};
struct graph {
  int references, object_references;
  struct operation *operations;
  size_t count;
  struct user_object *objects;
};

/* Ended captures stay listed, since events still name them. */
static struct capture *captures;
static __thread int thread_mode = CAPTURE_GLOBAL;

int capture_mode_exchange(int *mode) {
  if (*mode < CAPTURE_GLOBAL || *mode > CAPTURE_RELAXED) return INVALID_VALUE;
  int previous = thread_mode;
  thread_mode = *mode;
  *mode = previous;
  return SUCCESS;
}

int capture_ruin(struct capture *capture, int code) {
  if (!capture) return SUCCESS;
  if (capture->status == CAPTURE_ACTIVE) capture->status = CAPTURE_INVALIDATED;
  return code;
}

int capture_check_unsafe_call(void) {
  int code = SUCCESS;
  if (thread_mode == CAPTURE_RELAXED) return code;
  for (struct capture *capture = captures; capture; capture = capture->next) {
    bool is_own = capture->mode != CAPTURE_RELAXED && pthread_equal(capture->thread, pthread_self());
    bool is_global = capture->mode == CAPTURE_GLOBAL && thread_mode == CAPTURE_GLOBAL;
    if (capture->status != CAPTURE_NONE && (is_own || is_global))
      code = capture_ruin(capture, STREAM_CAPTURE_UNSUPPORTED);
  }
  return code;
}

int capture_check_context(const struct context *context) {
  int code = SUCCESS;
  for (struct capture *capture = captures; capture; capture = capture->next)
    if (capture->status != CAPTURE_NONE && capture->origin->context == context)
      code = capture_ruin(capture, STREAM_CAPTURE_UNSUPPORTED);
  return code;
}

static struct capture *capture_blocking(const struct stream *legacy) {
  if (legacy != legacy->context->legacy) return NULL;
  for (struct capture *capture = captures; capture; capture = capture->next)
    if (capture->status != CAPTURE_NONE && capture->origin->blocking &&
        capture->origin->context == legacy->context)
      return capture;
  return NULL;
}

int capture_check_legacy(const struct stream *stream) {
  return capture_ruin(capture_blocking(stream), STREAM_CAPTURE_IMPLICIT);
}

int capture_begin(void *handle, int mode) {
  static uint64_t next_id = 1;
  struct stream *stream;
  TRY(stream_find(&stream, handle));
  if (stream == stream->context->legacy) return STREAM_CAPTURE_UNSUPPORTED;
  if (stream->capture) return ILLEGAL_STATE;
  struct capture *capture = malloc(sizeof *capture);
  *capture = (struct capture){.id = next_id++,
                              .mode = mode,
                              .status = CAPTURE_ACTIVE,
                              .thread = pthread_self(),
                              .origin = stream,
                              .graph = calloc(1, sizeof(struct graph)),
                              .next = captures};
  capture->graph->references = capture->graph->object_references = 1;
  stream->capture = captures = capture;
  return SUCCESS;
}

int capture_end(void *handle, struct graph **out) {
  struct stream *origin;
  TRY(stream_find(&origin, handle));
  struct capture *capture = origin->capture;
  if (!capture || capture->origin != origin) return ILLEGAL_STATE;
  for (struct stream *stream = all_streams; stream; stream = stream->next)
    if (stream->capture == capture) stream->capture = NULL;
  bool is_intact = capture->status == CAPTURE_ACTIVE;
  *out = is_intact ? capture->graph : NULL;
  if (!is_intact) graph_destroy(capture->graph);
  capture->graph = NULL;
  capture->status = CAPTURE_NONE;
  return is_intact ? SUCCESS : STREAM_CAPTURE_INVALIDATED;
}

int capture_info(void *handle, int *status, uint64_t *id, struct graph **graph) {
  struct stream *stream;
  TRY(stream_find(&stream, handle));
  if (capture_blocking(stream)) return STREAM_CAPTURE_IMPLICIT;
  *status = stream->capture ? stream->capture->status : CAPTURE_NONE;
  if (*status != CAPTURE_ACTIVE) return SUCCESS;
  if (id) *id = stream->capture->id;
  if (graph) *graph = stream->capture->graph;
  return SUCCESS;
}

int capture_add(struct capture *capture, struct operation operation) {
  if (capture->status != CAPTURE_ACTIVE) return STREAM_CAPTURE_INVALIDATED;
  struct graph *graph = capture->graph;
  graph->operations = realloc(graph->operations, (graph->count + 1) * sizeof operation);
  graph->operations[graph->count++] = operation;
  return SUCCESS;
}

static void retain(struct graph *graph, bool keeps_objects) {
  graph->references++;
  graph->object_references += keeps_objects;
}

static int release(struct graph *graph, bool kept_objects) {
  if (!graph) return INVALID_VALUE;
  graph->object_references -= kept_objects;
  while (graph->objects && !graph->object_references) {
    struct user_object *object = graph->objects;
    graph->objects = object->next;
    object->destroy(object->payload);
    free(object);
  }
  if (--graph->references) return SUCCESS;
  free(graph->operations);
  free(graph);
  return SUCCESS;
}

int graph_destroy(struct graph *graph) { return release(graph, true); }

int executable_create(struct graph **out, struct graph *graph) {
  if (!graph) return INVALID_VALUE;
  retain(*out = graph, !quirks.executables_drop_objects);
  return SUCCESS;
}

int executable_destroy(struct graph *graph) { return release(graph, !quirks.executables_drop_objects); }

static void end_launch(void *graph) { release(graph, !quirks.launches_drop_objects); }

int graph_launch(struct graph *graph, void *stream) {
  for (size_t i = 0; i < graph->count; i++) TRY(stream_submit(stream, graph->operations[i]));
  retain(graph, !quirks.launches_drop_objects);
  return stream_submit(
      stream, (struct operation){.kind = CALLBACK, .callback = end_launch, .data = (char *)graph});
}

int user_object_create(struct user_object **out, void *payload, void (*destroy)(void *)) {
  *out = malloc(sizeof **out);
  **out = (struct user_object){.payload = payload, .destroy = destroy};
  return SUCCESS;
}

int user_object_move(struct graph *graph, struct user_object *object) {
  if (!graph || !object) return INVALID_VALUE;
  object->next = graph->objects;
  graph->objects = object;
  return SUCCESS;
}
