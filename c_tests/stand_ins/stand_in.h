/* Controls of the stand-in libcuda and libamdhip64. Find them with dlsym, or link the library.
 *
 * A stand-in aborts, saying why, on whatever would be undefined on a real GPU: work that touches
 * unmapped or forbidden memory, an unmap under queued work, a dead stream or event. */
#ifndef STAND_IN_H
#define STAND_IN_H
#include <stddef.h>
#include <stdint.h>
#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

/* Each setting starts from the variable STAND_IN_<name>.
 *   DEVICES          how many, 0 to 8 (2)
 *   MEMORY_MIB       the size of each (4096)
 *   VERSION          as the vendor encodes it; it brings that release's faults (13.0, 6.3 or 7.14)
 *   LAG              a stream leaves this many operations undone until they are waited for (0)
 *   VIRTUAL_MEMORY   whether it is supported (1)
 *   RESERVE_MIB      the largest address reservation that succeeds (no limit)
 *   REFUSE_EXPORT    exportable pages are advertised but refused (0)
 *   REFUSE_ACCESS    1 refuses access to RDMA-capable pages, as WSL2 does on some cards; 2 to all pages (0)
 *   UNREPORTED_MIB   free memory that is reported as used, as a DGX Spark's page cache is (0)
 *   PEERS            whether devices 0 and 1, 2 and 3 ... can reach each other; 2 says so, but refuses pages (1)
 *   HOST_PAGES       CUDA's: 0 refuses them, 1 makes them, 2 refuses only those on a named node (1)
 *   UUID             processes with the same one seem to share their devices (the process's id) */
void stand_in_set(const char *name, int64_t value);

/* Calls are named without a version suffix: "cuMemAlloc". */
uint64_t stand_in_calls(const char *call); /* NULL counts every call */
/* Fails the nth call from now, counted from 1, once; 0 cancels. Also STAND_IN_FAIL=call:nth:code. */
void stand_in_fail(const char *call, uint64_t nth, int code);
void stand_in_delay(const char *call, unsigned microseconds);

struct stand_in_usage {
  uint64_t device_bytes, contexts;                     /* of one device */
  uint64_t pinned_bytes, address_bytes, pages, events; /* of the process */
  uint64_t host_page_bytes;
};
struct stand_in_usage stand_in_usage(int device);

/* Work queued on the stream from now on waits until the gate is released. */
int stand_in_hold(void *stream);
void stand_in_release(int gate);

/* Queues, or captures, a kernel that uses `bytes` at `data`. It must not call the driver. */
typedef void stand_in_kernel(void *data, size_t bytes, uint32_t value);
int stand_in_launch(void *stream, stand_in_kernel *kernel, void *data, size_t bytes, uint32_t value);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
#endif
