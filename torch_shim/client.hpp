// What the program around the shim does for it. These defaults suit C++, and Python passes its own.
#pragma once

#include <cstdio>
#include <cstdlib>

namespace vralloc_torch {

// Python's functions take the GIL, so no lock may be held in a call after the installation.
struct Client {
  void (*warn)(const char *text) = [](const char *text) { std::fprintf(stderr, "vralloc: %s\n", text); };
  void (*set_variable)(const char *name, const char *value) = [](const char *name, const char *value) {
    setenv(name, value, true);
  };
  // The ranks in the default process group: zero before there is one. C++ has no such group.
  int (*group_size)() = [] { return 0; };
};

inline Client client;

}  // namespace vralloc_torch
