// Lets g++ compile kernels/cuda: the few CUDA built-ins that they use, on top of libcuda.cpp.
#pragma once
#include <math.h>
#include <string.h>

#include <utility>

#define __global__
#define __device__
#define __host__
#define __shared__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define UNROLL
#define ROLLED

struct Dim3 { unsigned x, y, z; };
struct alignas(8) uint2 { unsigned x, y; };
struct alignas(16) uint4 { unsigned x, y, z, w; };
extern Dim3 threadIdx, blockIdx, gridDim;

namespace emulator {
using Thunk = void (*)(void** arguments);
void register_kernel(void* kernel, Thunk thunk);
void block_barrier();
unsigned long long shuffle_down(unsigned mask, unsigned long long bits, unsigned delta);

template <class... Parameters, size_t... I>
void call(void (*kernel)(Parameters...), void** arguments, std::index_sequence<I...>) {
  kernel(*static_cast<Parameters*>(arguments[I])...);
}
template <class... Parameters>
constexpr auto indices(void (*)(Parameters...)) { return std::index_sequence_for<Parameters...>(); }

// Instantiates a kernel, and tells the driver how to call it with cuLaunchKernel's arguments.
template <auto Kernel>
void expose() {
  register_kernel(reinterpret_cast<void*>(Kernel),
                  [](void** arguments) { call(Kernel, arguments, indices(Kernel)); });
}

template <class To, class From>
To same_bits(From from) {
  To to{};
  memcpy(&to, &from, sizeof(To) < sizeof(From) ? sizeof(To) : sizeof(From));
  return to;
}
}  // namespace emulator

inline void __syncthreads() { emulator::block_barrier(); }
inline float __uint_as_float(unsigned bits) { return emulator::same_bits<float>(bits); }
inline unsigned __float_as_uint(float value) { return emulator::same_bits<unsigned>(value); }

template <class T>
T __shfl_down_sync(unsigned mask, T value, unsigned delta) {
  using namespace emulator;
  return same_bits<T>(shuffle_down(mask, same_bits<unsigned long long>(value), delta));
}

// On a GPU these two are one PTX instruction each.
float half_to_float(unsigned short bits);
unsigned short float_to_half(float value);
