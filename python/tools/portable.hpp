// Included first in the prebuilt shims, so that they need no more than manylinux_2_28 provides.
// Each part stands in for a symbol that newer versions of glibc or libstdc++ export.

#include <bits/c++config.h>

// Instantiate strings and streams here, since later versions added members to them.
#undef _GLIBCXX_EXTERN_TEMPLATE
#define _GLIBCXX_EXTERN_TEMPLATE 0

#include <new>

// These moved into the C library in glibc 2.34, with a new version.
#ifdef __x86_64__
#define USE_FIRST_VERSION(name) __asm__(".symver " #name ", " #name "@GLIBC_2.2.5")
#else
#define USE_FIRST_VERSION(name) __asm__(".symver " #name ", " #name "@GLIBC_2.17")
#endif
USE_FIRST_VERSION(dladdr);
USE_FIRST_VERSION(dlopen);
USE_FIRST_VERSION(dlsym);
USE_FIRST_VERSION(pthread_mutex_trylock);

// "There may be other threads" is always a safe answer.
#define __libc_single_threaded vralloc_single_threaded
extern "C" {
char vralloc_single_threaded = 0;
}

namespace std {
[[noreturn, gnu::visibility("hidden")]] void __throw_bad_array_new_length() {
  throw bad_array_new_length();
}
}  // namespace std
