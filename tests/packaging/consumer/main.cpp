// Uses a buffer of host memory, and prints the library's version.
#include <cstring>
#include <iostream>
#include <vralloc.hpp>

int main() {
  vralloc::buffer memory(vralloc::host(), 1 << 20);
  std::memset(memory.data(), 1, memory.size());
  std::cout << vralloc_version() << '\n';
  return vralloc::stats(memory.device()).allocation.current == 1 ? 0 : 1;
}
