// Runs a grid on the CPU: one block after another, with a fiber for each thread that must wait.
#include <dlfcn.h>
#include <sanitizer/asan_interface.h>
#include <sanitizer/common_interface_defs.h>
#include <stdio.h>
#include <stdlib.h>
#include <ucontext.h>

#include "threads.h"

Dim3 threadIdx, blockIdx, gridDim;
uint4 shared_memory[emulator::kSharedBytes / sizeof(uint4)];

namespace emulator {
namespace {

constexpr unsigned kWarp = 32;
constexpr size_t kStackBytes = 128 << 10;  // room for a sanitizer's report

enum class State { idle, at_barrier, at_shuffle };

struct Fiber {
  ucontext_t context;
  char* stack;
  State state;
  unsigned long long offered, received;
  unsigned delta;
};

Fiber fibers[kMaxThreads];
ucontext_t scheduler;
const void* scheduler_stack;
size_t scheduler_stack_bytes;
Thunk kernel;
void** kernel_arguments;

// libc's own: ASan's wrapper warns and wipes the stack's red zones. We announce switches instead.
const auto swap = reinterpret_cast<decltype(&swapcontext)>(
    dlsym(dlopen("libc.so.6", RTLD_NOW), "swapcontext"));

[[noreturn]] void fail(const char* message) {
  fprintf(stderr, "emulator: %s in block %u\n", message, blockIdx.x);
  abort();
}

void pause(State state) {
  Fiber& fiber = fibers[threadIdx.x];
  fiber.state = state;
  void* saved;
  __sanitizer_start_switch_fiber(&saved, scheduler_stack, scheduler_stack_bytes);
  swap(&fiber.context, &scheduler);
  __sanitizer_finish_switch_fiber(saved, &scheduler_stack, &scheduler_stack_bytes);
}

void serve() {
  __sanitizer_finish_switch_fiber(nullptr, &scheduler_stack, &scheduler_stack_bytes);
  for (;;) {
    kernel(kernel_arguments);
    pause(State::idle);
  }
}

void resume(unsigned thread) {
  Fiber& fiber = fibers[thread];
  if (!fiber.stack) {
    fiber.stack = static_cast<char*>(malloc(kStackBytes));
    getcontext(&fiber.context);
    fiber.context.uc_stack = {fiber.stack, 0, kStackBytes};
    makecontext(&fiber.context, serve, 0);
  }
  threadIdx = {thread, 0, 0};
  void* saved;
  __sanitizer_start_switch_fiber(&saved, fiber.stack, kStackBytes);
  swap(&scheduler, &fiber.context);
  __sanitizer_finish_switch_fiber(saved, nullptr, nullptr);
}

unsigned count(State state, unsigned first, unsigned threads) {
  unsigned found = 0;
  for (unsigned thread = first; thread < first + threads; ++thread)
    found += fibers[thread].state == state;
  return found;
}

// A warp runs as far ahead as it can, so a missing barrier shows as a wrong result.
void run_warp(unsigned first) {
  for (;;) {
    for (unsigned lane = 0; lane < kWarp; ++lane) resume(first + lane);
    const unsigned shuffling = count(State::at_shuffle, first, kWarp);
    if (shuffling == 0) return;
    if (shuffling != kWarp) fail("only part of a warp reached a shuffle");
    Fiber* warp = fibers + first;
    for (unsigned lane = 0; lane < kWarp; ++lane) {
      const unsigned source = lane + warp[lane].delta;
      warp[lane].received = warp[source < kWarp ? source : lane].offered;
    }
  }
}

void run_block(unsigned threads, bool backwards) {
  for (;;) {
    for (unsigned i = 0; i < threads; i += kWarp) run_warp(backwards ? threads - kWarp - i : i);
    const unsigned waiting = count(State::at_barrier, 0, threads);
    if (waiting == 0) return;
    if (waiting != threads) fail("only part of the threads reached a barrier");
  }
}

}  // namespace

void block_barrier() { pause(State::at_barrier); }

unsigned long long shuffle_down(unsigned mask, unsigned long long bits, unsigned delta) {
  if (mask != ~0u) fail("a shuffle's mask does not name the whole warp");
  Fiber& fiber = fibers[threadIdx.x];
  fiber.offered = bits;
  fiber.delta = delta;
  pause(State::at_shuffle);
  return fiber.received;
}

void run_grid(Thunk thunk, void** arguments, unsigned first, unsigned blocks, unsigned threads,
              unsigned shared) {
  kernel = thunk;
  kernel_arguments = arguments;
  gridDim = {blocks, 1, 1};
  ASAN_POISON_MEMORY_REGION(shared_memory, sizeof shared_memory);
  ASAN_UNPOISON_MEMORY_REGION(shared_memory, shared);
  for (unsigned block = first; block < blocks; ++block) {
    blockIdx = {block, 0, 0};
    memset(shared_memory, 0xff, shared);  // NaN in every float type, should a kernel read it first
    run_block(threads, block % 2);
  }
}

}  // namespace emulator

float half_to_float(unsigned short bits) {
  const int exponent = bits >> 10 & 31, fraction = bits & 1023;
  const float size = exponent == 31  ? (fraction ? NAN : INFINITY)
                     : exponent == 0 ? ldexpf(fraction, -24)
                                     : ldexpf(1024 + fraction, exponent - 25);
  return bits >> 15 ? -size : size;
}

unsigned short float_to_half(float value) {
  if (isnan(value)) return 0x7fff;
  const int sign = signbit(value) ? 0x8000 : 0;
  const float size = fabsf(value);
  if (size >= 65520.f) return sign | 0x7c00;
  const int exponent = size < 0x1p-14f ? -14 : ilogbf(size);
  // A fraction that rounds up to 2048 carries into the exponent, as it should.
  return sign | (((exponent + 14) << 10) + lrintf(ldexpf(size, 10 - exponent)));
}
