/* Adds the size of a range to the stand-in HIP runtime. The real one writes only 32 bits of it. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stddef.h>
#include <stdint.h>

int hipPointerGetAttribute(uint32_t *data, int attribute, void *address) {
  int (*range)(void **, size_t *, void *) = dlsym(RTLD_NEXT, "hipMemGetAddressRange");
  size_t bytes = 0;
  int status = range(NULL, &bytes, address);
  *data = bytes;
  return status;
}
