/* Another preload, which wraps malloc and the driver's allocation. It counts the latter. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>

static int allocations;

/* A dlsym that lost its caller's place would return this very function. */
void *malloc(size_t bytes) {
  static void *(*next)(size_t);
  if (!next) next = dlsym(RTLD_NEXT, "malloc");
  if (next == malloc) abort();
  return next(bytes);
}

/* Both ways of finding the real function are in use. */
int cuMemAlloc_v2(void **out, size_t bytes) {
  void *scope = getenv("NEIGHBOUR_OPENS_DRIVER") ? dlopen("libcuda.so.1", RTLD_NOW) : RTLD_NEXT;
  int (*next)(void **, size_t) = dlsym(scope, "cuMemAlloc_v2");
  allocations++;
  return next(out, bytes);
}

__attribute__((destructor)) static void report(void) { printf("%d\n", allocations); }
