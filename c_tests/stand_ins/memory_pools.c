/* The driver's own stream-ordered allocator, as far as a program can tell. A block is a plain
 * allocation, so a pool caches nothing, and no capture can allocate. */
#include "core.h"

enum { RELEASE_THRESHOLD = 4, RESERVED_CURRENT, RESERVED_HIGH, USED_CURRENT, USED_HIGH, ATTRIBUTES };

struct memory_pool {
  int device;
  size_t most;
  uint64_t values[ATTRIBUTES];
};
static struct memory_pool defaults[MAX_DEVICES], *current[MAX_DEVICES];

int pool_default(struct memory_pool **out, int device) {
  TRY(device_check(device));
  defaults[device].device = device;
  *out = &defaults[device];
  return SUCCESS;
}

int pool_current(struct memory_pool **out, int device) {
  TRY(pool_default(out, device));
  if (current[device]) *out = current[device];
  return SUCCESS;
}

int pool_choose(int device, struct memory_pool *pool) {
  if (!pool || pool->device != device) return INVALID_VALUE;
  current[device] = pool;
  return SUCCESS;
}

int pool_create(struct memory_pool **out, int device, size_t most) {
  TRY(device_check(device));
  *out = calloc(1, sizeof **out);
  **out = (struct memory_pool){.device = device, .most = most};
  return SUCCESS;
}

/* Its blocks may outlive it, so it is never freed. */
int pool_destroy(struct memory_pool *pool) {
  if (!pool || pool == &defaults[pool->device]) return INVALID_VALUE;
  if (current[pool->device] == pool) current[pool->device] = NULL;
  return SUCCESS;
}

int pool_get(struct memory_pool *pool, int which, void *out) {
  if (!pool || which < 1 || which >= ATTRIBUTES) return INVALID_VALUE;
  memcpy(out, &pool->values[which], which < RELEASE_THRESHOLD ? sizeof(int) : sizeof(uint64_t));
  return SUCCESS;
}

int pool_set(struct memory_pool *pool, int which, const void *value) {
  if (!pool || which < 1 || which >= ATTRIBUTES || which == RESERVED_CURRENT || which == USED_CURRENT)
    return INVALID_VALUE;
  if (which <= RELEASE_THRESHOLD) {
    memcpy(&pool->values[which], value, which < RELEASE_THRESHOLD ? sizeof(int) : sizeof(uint64_t));
    return SUCCESS;
  }
  if (*(const uint64_t *)value) return INVALID_VALUE;
  pool->values[which] = pool->values[which - 1];
  return SUCCESS;
}

void pool_count(struct memory_pool *pool, int64_t change) {
  for (int now = RESERVED_CURRENT; now <= USED_CURRENT; now += 2) {
    pool->values[now] += change;
    if (pool->values[now] > pool->values[now + 1]) pool->values[now + 1] = pool->values[now];
  }
}

static int check_eager(void *handle, struct stream **stream) {
  TRY(stream_find(stream, handle));
  return (*stream)->capture ? NOT_SUPPORTED : SUCCESS;
}

int pool_allocate(void **out, size_t bytes, struct memory_pool *pool, void *handle) {
  struct stream *stream;
  TRY(check_eager(handle, &stream));
  if (!pool) TRY(pool_current(&pool, stream->context->device));
  if (pool->most && pool->values[USED_CURRENT] + bytes > pool->most) return OUT_OF_MEMORY;
  TRY(context_push(stream->context));
  int code = memory_allocate(out, bytes, false);
  if (code == OUT_OF_MEMORY && bytes <= settings.memory_mib * MIB) {
    context_finish(stream->context); /* for the pending frees */
    code = memory_allocate(out, bytes, false);
  }
  TRY(context_pop(NULL) ?: code);
  region_at(*out)->pool = pool;
  pool_count(pool, bytes);
  return SUCCESS;
}

int pool_free(void *start, void *handle) {
  struct stream *stream;
  if (check_eager(handle, &stream)) return INVALID_VALUE;
  if (!start) return SUCCESS;
  TRY(capture_check_unsafe_call());
  struct region *region = region_at(start);
  if (!region || region->start != start || region->kind != PLAIN || region->is_freed) return INVALID_VALUE;
  if (region->pool) pool_count(region->pool, -(int64_t)region->bytes);
  region->is_freed = true;
  return stream_submit(handle, (struct operation){.kind = CALLBACK, .callback = memory_drop_freed, .data = start});
}
