// A stand-in for libcuda.so.1 with two devices. It refuses what the real driver refuses (no
// context, another device's function, an empty grid), and runs the kernels that g++ compiled.
#include <dlfcn.h>
#include <stdint.h>

#include <map>
#include <mutex>
#include <vector>

#include "threads.h"

// What the tests set and read.
extern "C" {
int emulated_arch = 80;
void* capturing_stream = reinterpret_cast<void*>(-1);
void* last_stream;
int last_device;
int modules_loaded;
int launches;
unsigned only_last_blocks = ~0u;  // of each grid, to reach the end of a huge tensor
}

namespace {

enum Result {  // CUresult
  kSuccess = 0,
  kInvalidValue = 1,
  kInvalidDevice = 101,
  kInvalidImage = 200,
  kInvalidContext = 201,
  kInvalidHandle = 400,
  kNotFound = 500,
  kNotSupported = 801,
};

struct Context { int device; };
struct Module { Context* context; };
struct Function { Context* context; emulator::Thunk thunk; };

Context contexts[] = {{0}, {1}};
thread_local std::vector<Context*> context_stack;
std::mutex running;

Context* current() { return context_stack.empty() ? nullptr : context_stack.back(); }

std::map<void*, emulator::Thunk>& thunks() {
  static std::map<void*, emulator::Thunk> all;
  return all;
}

void* own_symbol(const char* name) {
  static void* self = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
  return dlsym(self, name);
}

}  // namespace

void emulator::register_kernel(void* kernel, Thunk thunk) { thunks()[kernel] = thunk; }

extern "C" {

Result cuInit(unsigned) { return kSuccess; }

// The CUDA runtime asks for this first. Refused, torch concludes that there is no GPU.
Result cuGetExportTable(const void**, const void*) { return kNotSupported; }

Result cuGetProcAddress_v2(const char* name, void** function, int, uint64_t, int* status) {
  *function = own_symbol(name);
  if (status) *status = *function ? 0 : 1;
  return kSuccess;
}

Result cuDeviceGet(int* device, int index) {
  *device = index;
  return index == 0 || index == 1 ? kSuccess : kInvalidDevice;
}

Result cuDeviceGetAttribute(int* value, int attribute, int) {
  constexpr int kMajor = 75, kMinor = 76;
  *value = attribute == kMajor ? emulated_arch / 10 : emulated_arch % 10;
  return attribute == kMajor || attribute == kMinor ? kSuccess : kInvalidValue;
}

Result cuDevicePrimaryCtxRetain(Context** context, int device) {
  *context = &contexts[device];
  return kSuccess;
}

Result cuCtxPushCurrent(Context* context) {
  context_stack.push_back(context);
  return kSuccess;
}

Result cuCtxPopCurrent(Context** context) {
  if (!current()) return kInvalidContext;
  if (context) *context = current();
  context_stack.pop_back();
  return kSuccess;
}

Result cuCtxGetCurrent(Context** context) {
  *context = current();
  return kSuccess;
}

Result cuStreamIsCapturing(void* stream, int* status) {
  *status = stream == capturing_stream;
  return current() ? kSuccess : kInvalidContext;
}

Result cuModuleLoadData(Module** module, const void* image) {
  if (!current()) return kInvalidContext;
  if (memcmp(image, "\177ELF", 4) != 0) return kInvalidImage;
  *module = new Module{current()};
  ++modules_loaded;
  return kSuccess;
}

// NVRTC and g++ mangle names alike, so this also proves that both saw the same signature.
Result cuModuleGetFunction(Function** function, Module* module, const char* name) {
  const auto found = thunks().find(own_symbol(name));
  if (found == thunks().end()) return kNotFound;
  *function = new Function{module->context, found->second};
  return kSuccess;
}

Result cuLaunchKernel(Function* function, unsigned blocks, unsigned grid_y, unsigned grid_z,
                      unsigned threads, unsigned block_y, unsigned block_z, unsigned shared,
                      void* stream, void** arguments, void** extra) {
  if (!current()) return kInvalidContext;
  if (function->context != current()) return kInvalidHandle;
  if (blocks == 0 || threads == 0 || threads > emulator::kMaxThreads) return kInvalidValue;
  if (shared > emulator::kSharedBytes) return kInvalidValue;
  if (grid_y * grid_z * block_y * block_z != 1 || threads % 32 || extra) return kNotSupported;
  std::lock_guard<std::mutex> lock(running);
  last_stream = stream;
  last_device = current()->device;
  ++launches;
  const unsigned first = blocks > only_last_blocks ? blocks - only_last_blocks : 0;
  emulator::run_grid(function->thunk, arguments, first, blocks, threads, shared);
  return kSuccess;
}

}  // extern "C"
