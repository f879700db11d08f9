/* Uses a block of host memory, and prints the library's version. */
#include <stdio.h>
#include <string.h>
#include <vralloc.h>

int main(void) {
  vralloc_device host = {VRALLOC_HOST, 0};
  vralloc_block block;
  if (vralloc_allocate(host, 1 << 20, NULL, &block) != VRALLOC_OK) {
    fprintf(stderr, "%s\n", vralloc_last_error());
    return 1;
  }
  memset(block.ptr, 1, block.size);
  puts(vralloc_version());
  return vralloc_free(block.ptr);
}
