// Element types, 16-byte accesses and thread indexing. It includes no CUDA header, so NVRTC
// needs nothing but this folder, and g++ builds the same source for scripts/gpu-check --emulate.
#pragma once

// Kernel parameters are floats, pointers, i64 or structs of i64. The launcher relies on that to
// tell each parameter's type from its compiled width.
using i64 = long long;
using u64 = unsigned long long;
using u8 = unsigned char;

constexpr int kThreads = 256;
constexpr int kWarp = 32;

// Left to choose, ptxas spills a few registers to fit one more block. Three blocks allow 80 each.
#define KERNEL __global__ void __launch_bounds__(kThreads, 3)
#define DEVICE __device__ __forceinline__

struct Half {
  unsigned short bits;
};
struct BFloat16 {
  unsigned short bits;
};

#ifdef __CUDACC__
#define UNROLL _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")  // for short loops of unknown length, where unrolling only costs registers
DEVICE float half_to_float(unsigned short bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}
DEVICE unsigned short float_to_half(float value) {
  unsigned short bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}
#endif

// All arithmetic is in float, whatever the element type.
DEVICE float widen(float value) { return value; }
DEVICE float widen(Half value) { return half_to_float(value.bits); }
DEVICE float widen(BFloat16 value) { return __uint_as_float(unsigned(value.bits) << 16); }

DEVICE void assign(float& to, float value) { to = value; }
DEVICE void assign(Half& to, float value) { to.bits = float_to_half(value); }
DEVICE void assign(BFloat16& to, float value) {
  // Round to nearest even by hand: sm_75 has no instruction for it.
  const unsigned bits = __float_as_uint(value);
  to.bits = value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

DEVICE float not_a_number() { return __uint_as_float(0x7fc00000); }
DEVICE float infinity() { return __uint_as_float(0x7f800000); }

// Elements in 16 bytes, the widest access that a thread can make.
template <class T>
constexpr int kLanes = 16 / sizeof(T);

// V neighbours that move in one instruction. The launcher picks V > 1 only for aligned tensors.
template <class T, int V>
struct alignas(sizeof(T) * V) Pack {
  T lane[V];
};

template <int Bytes> struct Word;
template <> struct Word<1> { using Type = u8; };
template <> struct Word<2> { using Type = unsigned short; };
template <> struct Word<4> { using Type = unsigned; };
template <> struct Word<8> { using Type = uint2; };
template <> struct Word<16> { using Type = uint4; };

// Going through a built-in word keeps the compiler from splitting the access lane by lane.
template <int V, class T>
DEVICE Pack<T, V> load_if(bool present, const T* from, Pack<T, V> otherwise) {
  using W = typename Word<sizeof(T) * V>::Type;
  W word;
  memcpy(&word, &otherwise, sizeof word);
  if (present) word = *reinterpret_cast<const W*>(from);
  Pack<T, V> pack;
  memcpy(&pack, &word, sizeof word);
  return pack;
}

template <int V, class T>
DEVICE Pack<T, V> load(const T* from) {
  return load_if(true, from, Pack<T, V>{});
}

template <int V, class T>
DEVICE void store(T* to, const Pack<T, V>& pack) {
  using W = typename Word<sizeof(T) * V>::Type;
  W word;
  memcpy(&word, &pack, sizeof word);
  *reinterpret_cast<W*>(to) = word;
}

template <int V, class T>
DEVICE void load_floats(float (&values)[V], const T* from) {
  const Pack<T, V> pack = load<V>(from);
  UNROLL for (int v = 0; v < V; ++v) values[v] = widen(pack.lane[v]);
}

template <int V, class T>
DEVICE void store_floats(T* to, const float (&values)[V]) {
  Pack<T, V> pack;
  UNROLL for (int v = 0; v < V; ++v) assign(pack.lane[v], values[v]);
  store(to, pack);
}

// A grid-stride loop in 64 bits: neighbouring threads take neighbouring items.
#define FOR_EACH_ITEM(item, count)                                          \
  for (i64 item = i64(blockIdx.x) * kThreads + threadIdx.x; item < (count); \
       item += i64(gridDim.x) * kThreads)

// The same for work that a whole block shares, `tile` items at a time.
#define FOR_EACH_TILE(first, count, tile) \
  for (i64 first = blockIdx.x * (tile); first < (count); first += gridDim.x * (tile))

// The launch's dynamic shared memory.
extern __shared__ uint4 shared_memory[];

// The whole block copies a run of elements, 16 bytes a thread where both ends allow it.
template <class T>
DEVICE void block_copy(T* to, const T* from, int count) {
  constexpr int V = kLanes<T>;
  const bool aligned = (reinterpret_cast<i64>(to) | reinterpret_cast<i64>(from)) % 16 == 0;
  const int packs = aligned ? count / V : 0;
  ROLLED for (int i = threadIdx.x; i < packs; i += kThreads)
    reinterpret_cast<uint4*>(to)[i] = reinterpret_cast<const uint4*>(from)[i];
  ROLLED for (int i = packs * V + threadIdx.x; i < count; i += kThreads) to[i] = from[i];
}
