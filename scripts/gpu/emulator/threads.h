#pragma once
#include "shim.h"

namespace emulator {
constexpr unsigned kMaxThreads = 1024;
constexpr unsigned kSharedBytes = 48 << 10;  // what every GPU grants without being asked
void run_grid(Thunk thunk, void** arguments, unsigned first, unsigned blocks, unsigned threads,
              unsigned shared);
}  // namespace emulator
