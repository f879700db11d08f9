/* Virtual memory: reservations, pages and mappings. On CUDA none of these calls waits for queued work. */
#include "core.h"

#include <fcntl.h>
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

struct page {
  size_t bytes;
  uint64_t offset;
  int device, mappings;
  int imported_fd; /* or -1 */
  bool on_host, exportable, rdma_capable, exported, released;
  struct page *next;
};
static struct page *all_pages; /* released ones too, so that their use is caught */

static struct reservation {
  char *start;
  size_t bytes;
  size_t withheld[MAX_DEVICES]; /* memory that a quirk keeps until these addresses are freed */
  struct reservation *next;
} *reservations;

static struct reservation *reservation_around(const char *start, size_t bytes) {
  struct reservation *at = reservations;
  while (at && !(at->start <= start && start + bytes <= at->start + at->bytes)) at = at->next;
  return at;
}

bool addresses_are_reserved(const void *start, size_t bytes) {
  return reservation_around(start, bytes) != NULL;
}

int addresses_reserve(void **out, size_t bytes, size_t alignment) {
  if (!settings.virtual_memory) return NOT_SUPPORTED;
  if (!bytes || bytes % GRANULE || alignment & (alignment - 1)) return INVALID_VALUE;
  if (bytes > settings.reserve_mib * MIB) return OUT_OF_MEMORY;
  if (!(*out = addresses_take(bytes, alignment > GRANULE ? alignment : GRANULE))) return OUT_OF_MEMORY;
  struct reservation *added = malloc(sizeof *added);
  *added = (struct reservation){.start = *out, .bytes = bytes, .next = reservations};
  reservations = added;
  process_usage.address_bytes += bytes;
  return SUCCESS;
}

int addresses_free(void *start, size_t bytes) {
  struct reservation **link = &reservations;
  while (*link && ((*link)->start != start || (*link)->bytes != bytes)) link = &(*link)->next;
  struct reservation *found = *link;
  if (!found) violation("%zu bytes at %p are not exactly one reservation", bytes, start);
  if (region_overlaps(start, bytes)) violation("the reservation at %p is freed while mapped", start);
  for (int device = 0; device < MAX_DEVICES; device++) usage[device].device_bytes -= found->withheld[device];
  *link = found->next;
  free(found);
  munmap(start, bytes);
  process_usage.address_bytes -= bytes;
  return SUCCESS;
}

static struct page *page_new(struct page page) {
  page.next = all_pages;
  all_pages = malloc(sizeof page);
  *all_pages = page;
  process_usage.pages++;
  return all_pages;
}

int page_create(struct page **out, size_t bytes, int device, bool exportable) {
  if (!settings.virtual_memory || (exportable && settings.refuse_export)) return NOT_SUPPORTED;
  TRY(device_check(device));
  if (!bytes || bytes % GRANULE) return INVALID_VALUE;
  TRY(device_charge(device, bytes));
  *out = page_new((struct page){.bytes = bytes,
                                .offset = store_take(bytes),
                                .device = device,
                                .imported_fd = -1,
                                .exportable = exportable});
  return SUCCESS;
}

int host_page_create(struct page **out, size_t bytes) {
  if (!bytes || bytes % GRANULE) return INVALID_VALUE;
  process_usage.host_page_bytes += bytes;
  *out = page_new(
      (struct page){.bytes = bytes, .offset = store_take(bytes), .imported_fd = -1, .on_host = true});
  return SUCCESS;
}

bool page_is_on_host(const struct page *page) { return page && page->on_host; }

static void check_held(const struct page *page) {
  if (!page || page->released) violation("page %p was released", (void *)page);
}

static void free_if_unused(struct page *page) {
  if (!page->released || page->mappings) return;
  process_usage.pages--;
  if (page->imported_fd >= 0) {
    close(page->imported_fd);
    return;
  }
  /* Another process may still be using an exported page. */
  if (!page->exported) store_discard(page->offset, page->bytes);
  struct reservation *keeper = quirks.freed_with_addresses ? reservations : NULL;
  if (page->on_host) process_usage.host_page_bytes -= page->bytes;
  else if (keeper) keeper->withheld[page->device] += page->bytes;
  else if (!quirks.release_leaks) usage[page->device].device_bytes -= page->bytes;
}

int page_release(struct page *page) {
  check_held(page);
  if (page->mappings && quirks.release_only_unmapped) violation("a mapped page is released");
  page->released = true;
  free_if_unused(page);
  return SUCCESS;
}

static void finish_legacy_stream(int device) {
  struct stream *legacy = primary_of(device)->legacy;
  if (!legacy) return;
  stream_order_after_legacy(legacy);
  mark_reach((struct mark){legacy, legacy->queued}, true);
}

int page_map(void *start, size_t bytes, size_t offset, struct page *page) {
  if (page && quirks.maps_wait_for_legacy_stream) finish_legacy_stream(page->device);
  check_held(page);
  if (offset || bytes != page->bytes) return NOT_SUPPORTED;
  if ((uintptr_t)start % GRANULE || !addresses_are_reserved(start, bytes) || region_overlaps(start, bytes))
    violation("%zu bytes at %p are not free, aligned and within one reservation", bytes, start);
  int fd = page->imported_fd >= 0 ? page->imported_fd : store_fd();
  if (mmap(start, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, fd, page->offset) != start)
    violation("cannot map a page: %m");
  page->mappings++;
  region_add((struct region){
      .start = start, .bytes = bytes, .kind = MAPPING, .device = page->device, .page = page});
  return SUCCESS;
}

static int count_mappings(char *start, size_t bytes) {
  int count = 0;
  for (char *at = start; at != start + bytes; count++) {
    struct region *region = region_at(at);
    if (!region || region->kind != MAPPING || region->start != at || at + region->bytes > start + bytes)
      violation("%zu bytes at %p are not whole mappings", bytes, (void *)start);
    at += region->bytes;
  }
  return count;
}

int page_unmap(void *start, size_t bytes) {
  int count = count_mappings(start, bytes);
  if (count > 1 && quirks.one_mapping_a_call) violation("one unmap covers several mappings");
  struct region first = *region_at(start);
  if (quirks.maps_wait_for_legacy_stream) finish_legacy_stream(first.device);
  for (int device = 0; device < MAX_DEVICES && quirks.unmap_waits_for_devices; device++)
    if (device == first.device || first.access >> device & 1) context_finish(primary_of(device));
  for (char *at = start; count--;) {
    struct region *region = region_at(at);
    struct page *page = region->page;
    at += region->bytes;
    region_remove(region);
    page->mappings--;
    free_if_unused(page);
  }
  mmap(start, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_FIXED, -1, 0);
  return SUCCESS;
}

void page_make_rdma_capable(struct page *page) { page->rdma_capable = true; }

int page_grant(void *start, size_t bytes, int device, bool granted) {
  int count = count_mappings(start, bytes);
  if (!addresses_are_reserved(start, bytes) || (count > 1 && quirks.one_mapping_a_call))
    return INVALID_VALUE;
  for (struct region *region = region_at(start); count--; region++) {
    int can;
    if (settings.refuse_access + region->page->rdma_capable > 1) return UNKNOWN;
    TRY(device_can_reach(&can, device, region->device));
    if (!can && device != region->device && !region->page->on_host) return INVALID_DEVICE;
    region->access = (region->access & ~(1u << device)) | (unsigned)granted << device;
  }
  return SUCCESS;
}

/* The descriptor is the store, opened anew. Its position says which page is meant: the page's
 * offset, which is whole granules, plus its size in granules and its device. */
int page_export(int *fd, struct page *page) {
  check_held(page);
  if (!page->exportable) return INVALID_VALUE;
  char path[64];
  snprintf(path, sizeof path, "/proc/self/fd/%d", store_fd());
  if ((*fd = open(path, O_RDWR | O_CLOEXEC)) < 0) return OUT_OF_MEMORY;
  lseek(*fd, page->offset + page->bytes / GRANULE * MAX_DEVICES + page->device, SEEK_SET);
  page->exported = true;
  return SUCCESS;
}

int page_import(struct page **out, int fd) {
  off_t position = lseek(fd, 0, SEEK_CUR);
  if (position <= 0) return INVALID_VALUE;
  if ((fd = fcntl(fd, F_DUPFD_CLOEXEC, 0)) < 0) return OUT_OF_MEMORY;
  *out = page_new((struct page){.bytes = position % GRANULE / MAX_DEVICES * GRANULE,
                                .offset = position / GRANULE * GRANULE,
                                .device = position % MAX_DEVICES,
                                .imported_fd = fd});
  return SUCCESS;
}
