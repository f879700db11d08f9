/* Events. A destroyed one is kept, so that its use is caught. */
#include "core.h"

struct event {
  struct context *context;
  uint64_t context_id;
  bool destroyed, is_timed, is_recorded;
  void *stream; /* the handle that it was last recorded on */
  struct capture *capture; /* where it was last recorded, if that was in a capture */
  struct mark *marks;
  size_t mark_count;
  struct event *next;
};
static struct event *all_events;

static void check(const struct event *event) {
  if (!event || event->destroyed) violation("event %p was destroyed", (void *)event);
  if (!event->context->alive || event->context->id != event->context_id)
    violation("event %p died with its context", (void *)event);
}

static void forget_marks(struct event *event) {
  free(event->marks);
  event->marks = NULL;
  event->mark_count = 0;
  event->capture = NULL;
}

static void add_mark(struct event *event, struct stream *stream) {
  if (!stream->first) return;
  event->marks = realloc(event->marks, (event->mark_count + 1) * sizeof *event->marks);
  event->marks[event->mark_count++] = (struct mark){stream, stream->queued};
}

int event_create(struct event **out, bool is_timed) {
  struct context *context = context_current();
  TRY(context_check(context));
  *out = malloc(sizeof **out);
  **out = (struct event){.context = context, .context_id = context->id, .is_timed = is_timed, .next = all_events};
  all_events = *out;
  process_usage.events++;
  return SUCCESS;
}

int event_destroy(struct event *event) {
  check(event);
  forget_marks(event);
  event->destroyed = true;
  process_usage.events--;
  return SUCCESS;
}

int event_record(struct event *event, void *handle) {
  struct stream *stream;
  check(event);
  TRY(stream_find(&stream, handle));
  if (stream->context != event->context) return INVALID_HANDLE;
  TRY(capture_check_legacy(stream));
  forget_marks(event);
  event->capture = stream->capture;
  event->stream = handle;
  if (stream->capture) return SUCCESS;
  event->is_recorded = true;
  stream_order_after_legacy(stream);
  add_mark(event, stream);
  return SUCCESS;
}

int event_record_context(struct event *event, struct context *context) {
  check(event);
  TRY(context_check(context));
  if (context != event->context) return INVALID_HANDLE;
  TRY(capture_check_context(context));
  forget_marks(event);
  for (struct stream *stream = all_streams; stream; stream = stream->next)
    if (stream->context_id == context->id) add_mark(event, stream);
  return SUCCESS;
}

/* The active capture of whichever stream has the event's handle now. */
static struct capture *capture_behind(const struct event *event, bool follows_dead_stream) {
  if ((uintptr_t)event->stream <= 2) return NULL;
  struct stream *stream = *(struct stream **)event->stream;
  if (!stream && follows_dead_stream) violation("event %p is used after its stream's end", (void *)event);
  return stream && stream->capture && stream->capture->status == CAPTURE_ACTIVE ? stream->capture : NULL;
}

static int reach_marks(const struct event *event, bool block) {
  /* Another thread may record the event again while this one waits. */
  for (size_t i = 0; i < event->mark_count; i++)
    if (!mark_reach(event->marks[i], block)) return NOT_READY;
  return SUCCESS;
}

int event_finish(struct event *event, bool block) {
  check(event);
  TRY(capture_ruin(event->capture, CAPTURED_EVENT));
  struct capture *later = quirks.query_follows_stream ? capture_behind(event, true) : NULL;
  if (quirks.query_ruins_later_capture) TRY(capture_ruin(later, CAPTURED_EVENT));
  TRY(capture_check_unsafe_call());
  return reach_marks(event, block);
}

/* As on ROCm, it looks at no stream and no capture. Work here takes no time. */
int event_time_between(float *milliseconds, struct event *start, struct event *end) {
  check(start);
  check(end);
  if (!start->is_timed || !end->is_timed || !start->is_recorded || !end->is_recorded) return INVALID_HANDLE;
  *milliseconds = 0;
  return reach_marks(start, false) ?: reach_marks(end, false);
}

int event_wait(struct event *event, void *handle) {
  struct stream *stream;
  check(event);
  TRY(stream_find(&stream, handle));
  TRY(capture_check_legacy(stream));
  if (quirks.wait_follows_stream && capture_behind(event, quirks.wait_follows_dead_stream) && !event->capture)
    return STREAM_CAPTURE_ISOLATION;
  if (stream->capture && stream->capture != event->capture)
    return capture_ruin(stream->capture, STREAM_CAPTURE_ISOLATION);
  if (event->capture) {
    if (event->capture->status != CAPTURE_ACTIVE) return INVALID_VALUE;
    stream->capture = event->capture;
  }
  if (!stream->capture) stream_order_after_legacy(stream);
  for (size_t i = 0; i < event->mark_count; i++)
    stream_push(stream, (struct operation){.kind = WAIT, .awaited = event->marks[i]});
  return SUCCESS;
}
