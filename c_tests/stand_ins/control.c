/* The lock, the settings, the life of the process, and the counting and failing of calls. */
#include "core.h"

#include <stdarg.h>
#include <stdio.h>
#include <unistd.h>

struct settings settings;
struct quirks quirks;
struct stand_in_usage usage[MAX_DEVICES], process_usage;

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t progress = PTHREAD_COND_INITIALIZER;
static struct call *calls;
static bool is_initialized;
static int closed_code; /* what every call returns after exit or fork */

void violation(const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  fputs("stand-in driver: ", stderr);
  vfprintf(stderr, format, arguments);
  fputc('\n', stderr);
  va_end(arguments);
  abort();
}

static const struct {
  const char *name;
  int64_t *value;
} named_settings[] = {
    {"DEVICES", &settings.devices},
    {"MEMORY_MIB", &settings.memory_mib},
    {"VERSION", &settings.version},
    {"LAG", &settings.lag},
    {"VIRTUAL_MEMORY", &settings.virtual_memory},
    {"RESERVE_MIB", &settings.reserve_mib},
    {"REFUSE_EXPORT", &settings.refuse_export},
    {"REFUSE_ACCESS", &settings.refuse_access},
    {"UNREPORTED_MIB", &settings.unreported_mib},
    {"PEERS", &settings.peers},
    {"HOST_PAGES", &settings.host_pages},
    {"UUID", &settings.uuid},
};
#define SETTING_COUNT (sizeof named_settings / sizeof *named_settings)

static void fail(const char *name, uint64_t nth, int code) {
  struct call *call = call_find(name);
  if (!call) violation("there is no call named %s", name);
  call->fail_at = nth ? call->count + nth : 0;
  call->fail_code = code;
}

static void read_environment(void) {
  settings = (struct settings){.devices = 2,
                               .memory_mib = 4096,
                               .version = default_version,
                               .virtual_memory = 1,
                               .reserve_mib = INT32_MAX,
                               .peers = 1,
                               .host_pages = 1,
                               .uuid = getpid()};
  char name[64];
  for (size_t i = 0; i < SETTING_COUNT; i++) {
    snprintf(name, sizeof name, "STAND_IN_%s", named_settings[i].name);
    if (getenv(name)) *named_settings[i].value = atoll(getenv(name));
  }
  const char *failure = getenv("STAND_IN_FAIL");
  if (!failure) return;
  int nth, code;
  if (sscanf(failure, "%63[^:]:%d:%d", name, &nth, &code) != 3)
    violation("STAND_IN_FAIL is not call:nth:code");
  fail(name, nth, code);
}

void lock(void) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, read_environment);
  pthread_mutex_lock(&mutex);
}

void unlock(void) { pthread_mutex_unlock(&mutex); }
void await_progress(void) { pthread_cond_wait(&progress, &mutex); }
void announce_progress(void) { pthread_cond_broadcast(&progress); }

static void close_at_exit(void) {
  lock();
  if (!closed_code) closed_code = DEINITIALIZED;
  unlock();
}

static void close_in_child(void) {
  mutex = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
  closed_code = NOT_INITIALIZED;
}

int initialize(void) {
  if (settings.devices > MAX_DEVICES) violation("there are at most %d devices", MAX_DEVICES);
  if (settings.devices <= 0) return NO_DEVICE;
  if (is_initialized) return SUCCESS;
  is_initialized = true;
  atexit(close_at_exit);
  pthread_atfork(NULL, NULL, close_in_child);
  return SUCCESS;
}

void call_register(struct call *call) {
  call->next = calls;
  calls = call;
}

/* The plain name of a call finds its newest version. */
struct call *call_find(const char *name) {
  struct call *exact = NULL;
  size_t length = strlen(name);
  for (struct call *call = calls; call; call = call->next) {
    if (strncmp(call->name, name, length) != 0) continue;
    if (strcmp(call->name + length, "_v2") == 0) return call;
    if (!call->name[length]) exact = call;
  }
  return exact;
}

int call_begin(struct call *call) {
  unsigned delay = __atomic_load_n(&call->delay, __ATOMIC_RELAXED);
  if (delay) usleep(delay);
  lock();
  if (++call->count == call->fail_at) return call->fail_code;
  if (closed_code) return closed_code;
  return call->needs_init && !is_initialized ? NOT_INITIALIZED : SUCCESS;
}

void stand_in_set(const char *name, int64_t value) {
  size_t i = 0;
  while (i < SETTING_COUNT && strcmp(named_settings[i].name, name) != 0) i++;
  if (i == SETTING_COUNT) violation("there is no setting named %s", name);
  lock();
  *named_settings[i].value = value;
  unlock();
}

uint64_t stand_in_calls(const char *name) {
  struct call *named = name ? call_find(name) : NULL;
  if (name && !named) violation("there is no call named %s", name);
  uint64_t count = 0;
  lock();
  for (struct call *call = calls; call; call = call->next)
    if (!named || call == named) count += call->count;
  unlock();
  return count;
}

void stand_in_fail(const char *name, uint64_t nth, int code) {
  lock();
  fail(name, nth, code);
  unlock();
}

void stand_in_delay(const char *name, unsigned microseconds) {
  struct call *call = call_find(name);
  if (!call) violation("there is no call named %s", name);
  __atomic_store_n(&call->delay, microseconds, __ATOMIC_RELAXED);
}

struct stand_in_usage stand_in_usage(int device) {
  lock();
  struct stand_in_usage both = process_usage;
  both.device_bytes = usage[device].device_bytes;
  both.contexts = usage[device].contexts;
  unlock();
  return both;
}
