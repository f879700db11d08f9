/* Declares tests. Each runs on an unused library, once for each strategy that it names, and
 * fails if a kernel has found a block overwritten by the end. */
#ifndef TEST_H
#define TEST_H
#include "target.h"

enum {
  DEFAULT_STRATEGY = 0,
  PAGES = 1,
  SEGMENTS = 2,
  BINS = 4,
  DIRECT = 8,
  SPLITTING = PAGES | SEGMENTS,
  CACHING = SPLITTING | BINS,
  EACH_STRATEGY = CACHING | DIRECT,
  /* Where a test can run. Elsewhere it is skipped. */
  ON_GPU = 16,
  ON_STAND_IN = 32,
  ON_CUDA = 64,
  ON_HIP = 128,
  ON_TWO_GPUS = 256,
  WITHOUT_GPU = 512,
  ON_HOST = 1024,
  /* It changes the process, so it never shares one. */
  ALONE = 2048,
  /* It is alone, and starts with the vendor's library loaded but not initialised. */
  UNSTARTED = 4096,
  /* On pages it needs an unmap to return while a stream is held, which HIP's does not. */
  UNMAPS_UNDER_WORK = 8192,
};

struct test {
  const char *name;
  int flags;
  void (*run)(void);
};
void test_register(struct test test);

#define TEST(name, flags) \
  static void name(void); \
  __attribute__((constructor)) static void register_##name(void) { \
    test_register((struct test){#name, flags, name}); \
  } \
  static void name(void)

/* One of PAGES to DIRECT, or 0. */
extern int strategy;

#endif
