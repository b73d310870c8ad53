// Runs under qemu, and calls a library's functions on memory that it shares with remote.py.
// Usage: server LIBRARY DESCRIPTOR BYTES
#include <dlfcn.h>
#include <sys/mman.h>

#include <cstdint>
#include <cstdio>
#include <cstdlib>

// arm64 passes integers and pointers in one sequence and floats in another, and a function ignores
// the spare ones. So one signature serves them all.
struct Call {
  char name[64];  // After a question mark, it only asks whether there is such a function.
  int64_t integers[16];
  double floats[8];  // Only the bits count: a float is the low half.
};

static void answer(int64_t value) {
  fwrite(&value, sizeof value, 1, stdout);
  fflush(stdout);
}

static int fail(const char* reason) {
  fprintf(stderr, "%s\n", reason);
  return 1;
}

int main(int, char** arguments) {
  void* const library = dlopen(arguments[1], RTLD_NOW);
  if (!library) return fail(dlerror());
  void* const shared = mmap(nullptr, atoll(arguments[3]), PROT_READ | PROT_WRITE, MAP_SHARED, atoi(arguments[2]), 0);
  if (shared == MAP_FAILED) return fail("cannot map the shared memory");
  answer(reinterpret_cast<int64_t>(shared));
  for (Call call; fread(&call, sizeof call, 1, stdin);) {
    if (call.name[0] == '?') {
      answer(dlsym(library, call.name + 1) != nullptr);
      continue;
    }
    const auto function = reinterpret_cast<int64_t (*)(...)>(dlsym(library, call.name));
    if (!function) return fail(dlerror());
    const int64_t* i = call.integers;
    const double* f = call.floats;
    answer(function(i[0], i[1], i[2], i[3], i[4], i[5], i[6], i[7], i[8], i[9], i[10], i[11], i[12], i[13], i[14],
                    i[15], f[0], f[1], f[2], f[3], f[4], f[5], f[6], f[7]));
  }
}
