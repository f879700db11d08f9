/* The table of usable addresses, plain allocations and legacy IPC. All device memory lies in one
 * sparse file, the store, so only what a test touches costs anything. */
#include "core.h"

#include <fcntl.h>
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

#define HOST_PAGE ((size_t)4096)
#define STORE_BYTES ((off_t)1 << 46)
#define PINNED_LIMIT (16384 * MIB)

static struct region *regions; /* in address order */
static size_t region_count;

static size_t first_ending_after(const char *address) {
  size_t low = 0, high = region_count;
  while (low < high) {
    size_t middle = (low + high) / 2;
    if (regions[middle].start + regions[middle].bytes <= address) low = middle + 1;
    else high = middle;
  }
  return low;
}

bool region_overlaps(const char *start, size_t bytes) {
  size_t i = first_ending_after(start);
  return i < region_count && regions[i].start < start + bytes;
}

struct region *region_at(const void *address) {
  return address && region_overlaps(address, 1) ? &regions[first_ending_after(address)] : NULL;
}

void region_add(struct region region) {
  size_t i = first_ending_after(region.start);
  regions = realloc(regions, (region_count + 1) * sizeof region);
  memmove(&regions[i + 1], &regions[i], (region_count++ - i) * sizeof region);
  regions[i] = region;
}

void region_remove(struct region *region) {
  if (queued_work_touches(region->start, region->bytes))
    violation("%p is taken away while queued work uses it", (void *)region->start);
  memmove(region, region + 1, (&regions[--region_count] - region) * sizeof *region);
}

void memory_check_access(const char *start, size_t bytes, const struct context *context) {
  for (const char *at = start; at < start + bytes;) {
    struct region *region = region_at(at);
    if (!region) violation("work touches %p, which is not mapped", (void *)at);
    bool may = region->kind == MAPPING
                   ? region->access >> context->device & 1
                   : region->kind == PINNED || region->device == context->device ||
                         context->peers >> region->device & 1;
    if (!may) violation("device %d has no access to %p", context->device, (void *)at);
    at = region->start + region->bytes;
    if (region->kind != MAPPING && at < start + bytes)
      violation("work runs past the allocation at %p", (void *)region->start);
  }
}

int store_fd(void) {
  static int fd = -1;
  if (fd < 0 && ((fd = memfd_create("stand-in", MFD_CLOEXEC)) < 0 || ftruncate(fd, STORE_BYTES)))
    violation("cannot create the store: %m");
  return fd;
}

uint64_t store_take(size_t bytes) {
  static uint64_t used;
  used += ROUND_UP(bytes, GRANULE);
  return used - ROUND_UP(bytes, GRANULE);
}

void store_discard(uint64_t offset, size_t bytes) {
  fallocate(store_fd(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, offset, ROUND_UP(bytes, GRANULE));
}

char *addresses_take(size_t bytes, size_t alignment) {
  bytes = ROUND_UP(bytes, HOST_PAGE);
  size_t spare = alignment - HOST_PAGE;
  char *wide = mmap(NULL, bytes + spare, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (wide == MAP_FAILED) return NULL;
  size_t before = -(uintptr_t)wide & (alignment - 1);
  if (before) munmap(wide, before);
  if (before != spare) munmap(wide + before + bytes, spare - before);
  return wide + before;
}

int device_charge(int device, size_t bytes) {
  if (usage[device].device_bytes + bytes > settings.memory_mib * MIB) return OUT_OF_MEMORY;
  usage[device].device_bytes += bytes;
  return SUCCESS;
}

int memory_info(size_t *free_bytes, size_t *total_bytes) {
  TRY(context_check(context_current()));
  *total_bytes = settings.memory_mib * MIB;
  *free_bytes = *total_bytes - usage[context_current()->device].device_bytes;
  size_t unreported = settings.unreported_mib * MIB;
  *free_bytes -= unreported < *free_bytes ? unreported : *free_bytes;
  return SUCCESS;
}

/* As on a real GPU, small allocations share granules and large ones have their own. */
static size_t cost(size_t bytes) { return ROUND_UP(bytes, bytes > MIB ? GRANULE : 512); }

static char *map_file(int fd, uint64_t offset, size_t bytes, bool pinned) {
  char *start = addresses_take(bytes, bytes > MIB && !pinned ? GRANULE : HOST_PAGE);
  if (!start || mmap(start, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, fd, offset) != start)
    violation("cannot map %zu bytes: %m", bytes);
  return start;
}

int memory_allocate(void **out, size_t bytes, bool pinned) {
  struct context *context = context_current();
  TRY(context_check(context));
  TRY(capture_check_unsafe_call());
  if (!out || !bytes) return INVALID_VALUE;
  if (bytes >= STORE_BYTES || (pinned && process_usage.pinned_bytes + bytes > PINNED_LIMIT))
    return OUT_OF_MEMORY;
  if (pinned) process_usage.pinned_bytes += bytes;
  else TRY(device_charge(context->device, cost(bytes)));
  uint64_t offset = store_take(bytes);
  *out = map_file(store_fd(), offset, bytes, pinned);
  region_add((struct region){.start = *out,
                             .bytes = bytes,
                             .kind = pinned ? PINNED : PLAIN,
                             .device = context->device,
                             .context = context,
                             .offset = offset});
  return SUCCESS;
}

static void drop(struct region *region) {
  if (region->kind == PINNED) process_usage.pinned_bytes -= region->bytes;
  if (region->kind == PLAIN) usage[region->device].device_bytes -= cost(region->bytes);
  if (region->pool && !region->is_freed) pool_count(region->pool, -(int64_t)region->bytes);
  if (region->kind != OPENED) store_discard(region->offset, region->bytes);
  munmap(region->start, region->bytes);
  region_remove(region);
}

/* Waits for the context of the allocation, during which the table may change. */
static int finish_and_drop(void *start, unsigned kind) {
  struct region *region = region_at(start);
  if (!region || region->start != start || region->kind != kind || region->is_freed) return INVALID_VALUE;
  struct context *context = region->context;
  /* The free of a stream-ordered block waits for nothing, but here its work may only be lagging. */
  if (!region->pool || queued_work_touches(region->start, region->bytes)) {
    context->waiting_frees++;
    context_finish(context);
    context->waiting_frees--;
    announce_progress();
  }
  if (!(region = region_at(start))) violation("%p is freed by two threads at once", start);
  drop(region);
  return SUCCESS;
}

int memory_free(void *start, bool pinned) {
  if (!start) return SUCCESS;
  TRY(capture_check_unsafe_call());
  return finish_and_drop(start, pinned ? PINNED : PLAIN);
}

void memory_drop_freed(void *start) { drop(region_at(start)); }

void memory_free_all(const struct context *context) {
  for (size_t i = region_count; i--;)
    if (regions[i].context == context) drop(&regions[i]);
}

int memory_range(void **start, size_t *bytes, const void *address) {
  struct region *region = region_at(address);
  if (!region) return NOT_FOUND;
  if (start) *start = region->start;
  if (bytes) *bytes = region->bytes;
  return SUCCESS;
}

struct ipc_handle {
  int process, fd;
  uint64_t offset, bytes;
};

/* An interior pointer gives the handle of its whole allocation. */
int ipc_export(void *handle, const void *address) {
  struct region *region = region_at(address);
  if (region && region->kind == MAPPING && quirks.legacy_ipc_takes_pages)
    violation("legacy IPC is used on a page");
  if (!region || region->kind != PLAIN || region->pool) return INVALID_VALUE;
  struct ipc_handle named = {getpid(), store_fd(), region->offset, region->bytes};
  memset(handle, 0, 64);
  memcpy(handle, &named, sizeof named);
  return SUCCESS;
}

/* A process cannot open its own handle. Opening one twice counts references. */
int ipc_open(void **out, const void *handle) {
  struct context *context = context_current();
  TRY(context_check(context));
  struct ipc_handle named;
  memcpy(&named, handle, sizeof named);
  if (named.process == getpid()) return INVALID_CONTEXT;
  for (struct region *region = regions; region && region < regions + region_count; region++) {
    if (region->kind != OPENED || region->owner != named.process) continue;
    if (region->offset != named.offset || region->context != context) continue;
    region->opens++;
    *out = region->start;
    return SUCCESS;
  }
  char path[64];
  snprintf(path, sizeof path, "/proc/%d/fd/%d", named.process, named.fd);
  int fd = open(path, O_RDWR | O_CLOEXEC);
  if (fd < 0) return INVALID_HANDLE;
  *out = map_file(fd, named.offset, named.bytes, false);
  close(fd);
  region_add((struct region){.start = *out,
                             .bytes = named.bytes,
                             .kind = OPENED,
                             .device = context->device,
                             .context = context,
                             .owner = named.process,
                             .offset = named.offset,
                             .opens = 1});
  return SUCCESS;
}

int ipc_close(void *start) {
  struct region *region = region_at(start);
  if (!region || region->start != start || region->kind != OPENED) return INVALID_VALUE;
  return --region->opens ? SUCCESS : finish_and_drop(start, OPENED);
}
