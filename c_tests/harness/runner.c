/* The suite's main program. It never touches a driver itself, so each child starts afresh. */
#include "test.h"

#include <fcntl.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <sys/wait.h>

#define MAX_TESTS 256

static const char usage[] =
    "usage: suite [-j JOBS] [-t SECONDS] [-b TESTS] host|cuda|hip [PART_OF_A_NAME...]\n"
    "  -b  run up to that many tests in one process, since a real GPU's context is slow to create\n"
    "Exits with 0 if no test failed, and with 77 if all were skipped.\n";
static const char *const strategy_names[] = {[DEFAULT_STRATEGY] = "auto",
                                             [PAGES] = "pages",
                                             [SEGMENTS] = "segments",
                                             [BINS] = "bins",
                                             [DIRECT] = "direct"};

struct run {
  const struct test *test;
  char name[128];
  int strategy, output;
  atomic_bool is_claimed;
  pid_t child;
  double start;
};

int strategy;
static int jobs = 2, timeout = 120, batch = 1;
static struct test tests[MAX_TESTS];
static int test_count, report_fd;
/* Shared with the children. */
static struct {
  struct run runs[4 * MAX_TESTS];
  int run_count, gpus;
  bool has_pages;
  atomic_int passed, skipped, failed;
} *board;

void test_register(struct test test) {
  CHECK(test_count < MAX_TESTS);
  tests[test_count++] = test;
}

static bool is_alone(const struct run *run) {
  return batch == 1 || run->test->flags & (ALONE | UNSTARTED | ON_STAND_IN | ON_TWO_GPUS);
}

static struct run *claim(bool may_be_alone) {
  for (struct run *run = board->runs; run < board->runs + board->run_count; run++) {
    if ((!may_be_alone && is_alone(run)) || atomic_exchange(&run->is_claimed, true)) continue;
    run->start = seconds_now();
    return run;
  }
  return NULL;
}

static void report_pass(struct run *run) {
  run->child = 0;
  board->passed++;
  dprintf(report_fd, "ok       %s (%.2f s)\n", run->name, seconds_now() - run->start);
}

static void report_skip(const char *name, const char *reason) {
  board->skipped++;
  dprintf(report_fd, "skipped  %s: %.*s\n", name, (int)strcspn(reason, "\n"), reason);
}

static void run_test(struct run *run) {
  char options[32];
  strategy = run->strategy;
  snprintf(options, sizeof options, "strategy:%s", strategy_names[strategy]);
  setenv("VRALLOC_CONF", strategy ? options : "", true);
  run->test->run();
  if (!(run->test->flags & UNSTARTED)) target_finish();
  if (take_mismatch()) FAIL("a block was overwritten");
}

static void run_in_child(struct run *run, int output) {
  dup2(output, STDOUT_FILENO);
  dup2(output, STDERR_FILENO);
  /* Streams that share a hardware queue would be held together. */
  if (!(run->test->flags & UNSTARTED)) setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", false);
  for (int done = 0;;) {
    run->child = getpid();
    run->output = output;
    alarm(timeout);
    if (!done && !(run->test->flags & UNSTARTED)) target_start();
    run_test(run);
    if (is_alone(run) || ++done == batch) exit(EXIT_SUCCESS);
    library_replace();
    target_tidy();
    struct run *next = claim(false);
    if (!next) exit(EXIT_SUCCESS);
    report_pass(run);
    EQUAL(ftruncate(output, 0), 0);
    run = next;
  }
}

static void await_child(void) {
  int status;
  pid_t child = wait(&status);
  struct run *run = board->runs;
  while (run->child != child) run++;
  run->child = 0;
  char output[8192] = "";
  CHECK(pread(run->output, output, sizeof output - 1, 0) >= 0);
  close(run->output);
  if (status == 0) return report_pass(run);
  if (WIFEXITED(status) && WEXITSTATUS(status) == EXIT_SKIPPED) return report_skip(run->name, output);
  board->failed++;
  int signal = WIFSIGNALED(status) ? WTERMSIG(status) : 0;
  const char *cause = signal == SIGALRM ? "(timed out)" : signal ? strsignal(signal) : "";
  dprintf(report_fd, "FAILED   %s %s\n%s", run->name, cause, output);
}

static const char *unmet_need(int flags, int chosen) {
  if (device.kind != VRALLOC_HOST && !board->gpus && !(flags & WITHOUT_GPU)) return "there is no GPU";
  if (flags & ON_GPU && device.kind == VRALLOC_HOST) return "it needs a GPU";
  if (flags & ON_HOST && device.kind != VRALLOC_HOST) return "it is about the host";
  if (flags & ON_TWO_GPUS && board->gpus < 2) return "it needs two GPUs";
  if (flags & ON_STAND_IN && !stand_in.usage) return "it needs a stand-in driver";
  if (flags & ON_CUDA && device.kind != VRALLOC_CUDA) return "it needs CUDA";
  if (flags & ON_HIP && device.kind != VRALLOC_HIP) return "it needs HIP";
  if (chosen == PAGES && !board->has_pages) return "this release of ROCm is refused pages";
  if (chosen == PAGES && flags & UNMAPS_UNDER_WORK && device.kind == VRALLOC_HIP) return "HIP's unmap waits";
  return NULL;
}

static void plan(const struct test *test, int chosen, char **parts) {
  struct run *run = &board->runs[board->run_count];
  *run = (struct run){.test = test, .strategy = chosen};
  snprintf(run->name, sizeof run->name, "%s/%s", test->name, strategy_names[chosen]);
  bool is_wanted = !*parts;
  for (; *parts; parts++) is_wanted |= strstr(run->name, *parts) != NULL;
  const char *unmet = unmet_need(test->flags, chosen);
  if (is_wanted && unmet) report_skip(run->name, unmet);
  else board->run_count += is_wanted;
}

static void count_gpus(void) {
  pid_t child = child_start();
  if (!child) {
    board->gpus = target_gpu_count();
    board->has_pages = target_has_pages();
    exit(EXIT_SUCCESS);
  }
  child_join(child);
}

int main(int argc, char **argv) {
  int option;
  while ((option = getopt(argc, argv, "j:t:b:")) > 0 && option != '?')
    *(option == 'j' ? &jobs : option == 't' ? &timeout : &batch) = atoi(optarg);
  if (option != -1 || jobs < 1 || timeout < 1 || batch < 1 || optind == argc ||
      !target_choose(argv[optind])) {
    fputs(usage, stderr);
    return 2;
  }
  char **parts = &argv[optind + 1];
  report_fd = dup(STDOUT_FILENO);
  board = mmap(NULL, sizeof *board, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  count_gpus();
  if (device.kind != VRALLOC_HOST && !board->gpus && !*parts) skip("there is no GPU");
  for (const struct test *test = tests; test < tests + test_count; test++) {
    if (!(test->flags & EACH_STRATEGY)) plan(test, DEFAULT_STRATEGY, parts);
    for (int chosen = PAGES; chosen <= DIRECT; chosen *= 2)
      if (test->flags & chosen) plan(test, chosen, parts);
  }
  if (!board->run_count && !board->skipped) {
    fputs("no test has such a name\n", stderr);
    return 2;
  }
  for (int running = 0;; running--) {
    for (struct run *run; running < jobs && (run = claim(true)); running++) {
      int output = memfd_create("output", MFD_CLOEXEC);
      fcntl(output, F_SETFL, O_APPEND);
      if (!child_start()) run_in_child(run, output);
    }
    if (!running) break;
    await_child();
  }
  printf("%d passed, %d skipped, %d failed\n", board->passed, board->skipped, board->failed);
  return board->failed ? EXIT_FAILURE : board->passed ? EXIT_SUCCESS : EXIT_SKIPPED;
}
