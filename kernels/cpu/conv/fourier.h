// 7×7 convolution by a real 16×16 FFT: 382 products per 10×10 tile where direct convolution needs 4900.
//
// The spectrum has 4 real and 126 complex frequencies. Gauss's trick does each complex product in three
// real ones, so the matrix products stay real and the interface is that of winograd.h. A 32×32 FFT would
// need 40% fewer products, but its filters (25 MB at 64 channels) and tiles fall out of the cache.
#pragma once

#include "lanes.h"

namespace seg::conv {

struct Fourier {
  static constexpr int kKernel = 7, kTile = 10, kPatch = 16, kPlanes = 382;
  // Transforming a filter costs too much to do again for each batch.
  static constexpr Index kSharedBatch = 48, kSlabBytes = Index{1} << 40;

  // A complex frequency also stands for its conjugate. Each of the two real columns starts with two real
  // ones.
  static float gain(int plane) { return (plane < 46 && plane % 23 < 2 ? 1.0f : 2.0f) / 256; }

  static void analyse(const Vec* patch, float* planes, Index stride) {
    spectrum<16, true>(patch, planes, stride);
  }

  template <int Size>
  static void evaluate(const Vec* tile, float* planes, Index stride) {
    spectrum<Size, false>(tile, planes, stride);
  }

  template <int Size>
  static void collect(const float* planes, Index stride, Vec* tile) {
    const auto next = [&]() CONV_LAMBDA {
      const Vec value = load(planes);
      prefetch(planes, 4 * kLanes);
      planes += stride;
      return value;
    };
    const auto next_complex = [&](Vec& re, Vec& im) CONV_LAMBDA {
      re = next();
      im = next();
      const Vec both = next();
      re += both;
      im += both;
    };
    Vec columns[16][Size], a[16], b[16];
    for (int x = 0; x <= 8; x += 8) {
      a[0] = next();
      a[8] = next();
      CONV_UNROLL for (int k = 1; k < 8; ++k) next_complex(a[k], a[16 - k]);
      fft_transposed<16, Size>(a, columns[x], 0, 1);
    }
    for (int x = 1; x < 8; ++x) {
      next_complex(a[0], b[0]);
      next_complex(a[8], b[8]);
      CONV_UNROLL for (int k = 1; k < 8; ++k) {
        Vec re, im, mirror_re, mirror_im;
        next_complex(re, im);
        next_complex(mirror_re, mirror_im);
        a[k] = re + mirror_re;
        a[16 - k] = im - mirror_im;
        b[k] = im + mirror_im;
        b[16 - k] = mirror_re - re;
      }
      fft_transposed<16, Size>(a, columns[x], 0, 1);
      fft_transposed<16, Size>(b, columns[16 - x], 0, 1);
    }
    for (int y = 0; y < Size; ++y) {
      CONV_UNROLL for (int x = 0; x < 16; ++x) a[x] = columns[x][y];
      fft_transposed<16, Size>(a, tile + y * Size, 0, 1);
    }
  }

 private:
  // cos(2πk/16); the sine of the same angle is kCosine[4 - k].
  static constexpr float kCosine[5] = {1, 0.92387953251f, 0.70710678119f, 0.38268343237f, 0};

  // The DFT of the N reals in[first], in[first + step], …, of which those from index Size on are zero.
  // out[k] is the real part of frequency k, and out[N - k] its imaginary part.
  template <int N, int Size>
  static SEG_INLINE void fft(const Vec* in, int first, int step, Vec* out) {
    if constexpr (N == 2) {
      const Vec low = first < Size ? in[first] : Vec{};
      out[0] = first + step < Size ? low + in[first + step] : low;
      out[1] = first + step < Size ? low - in[first + step] : low;
    } else {
      constexpr int half = N / 2;
      Vec even[half], odd[half];
      fft<half, Size>(in, first, 2 * step, even);
      fft<half, Size>(in, first + step, 2 * step, odd);
      out[0] = even[0] + odd[0];
      out[half] = even[0] - odd[0];
      out[N / 4] = even[N / 4];
      out[N - N / 4] = -odd[N / 4];
      CONV_UNROLL for (int k = 1; k < N / 4; ++k) {
        const float cosine = kCosine[k * 16 / N], sine = kCosine[4 - k * 16 / N];
        const Vec re = cosine * odd[k] + sine * odd[half - k], im = cosine * odd[half - k] - sine * odd[k];
        out[k] = even[k] + re;
        out[N - k] = im + even[half - k];
        out[half - k] = even[k] - re;
        out[half + k] = im - even[half - k];
      }
    }
  }

  template <int N, int Size>
  static SEG_INLINE void fft_transposed(const Vec* in, Vec* out, int first, int step) {
    if constexpr (N == 2) {
      if (first < Size) out[first] = in[0] + in[1];
      if (first + step < Size) out[first + step] = in[0] - in[1];
    } else {
      constexpr int half = N / 2;
      Vec even[half], odd[half];
      even[0] = in[0] + in[half];
      odd[0] = in[0] - in[half];
      even[N / 4] = in[N / 4];
      odd[N / 4] = -in[N - N / 4];
      CONV_UNROLL for (int k = 1; k < N / 4; ++k) {
        const float cosine = kCosine[k * 16 / N], sine = kCosine[4 - k * 16 / N];
        const Vec re = in[k] - in[half - k], im = in[N - k] + in[half + k];
        even[k] = in[k] + in[half - k];
        even[half - k] = in[N - k] - in[half + k];
        odd[k] = cosine * re - sine * im;
        odd[half - k] = sine * re + cosine * im;
      }
      fft_transposed<half, Size>(even, out, first, 2 * step);
      fft_transposed<half, Size>(odd, out, first + step, 2 * step);
    }
  }

  template <int Size, bool IsPatch>
  static SEG_INLINE void spectrum(const Vec* tile, float* planes, Index stride) {
    const auto put = [&](Vec value) CONV_LAMBDA {
      store(planes, value);
      prefetch(planes, 4 * kLanes);
      planes += stride;
    };
    const auto put_complex = [&](Vec re, Vec im) CONV_LAMBDA {
      put(IsPatch ? re - im : re);
      put(IsPatch ? -(re + im) : im);
      put(IsPatch ? im : re + im);
    };
    Vec columns[16][Size], a[16], b[16];
    for (int y = 0; y < Size; ++y) {
      fft<16, Size>(tile + y * Size, 0, 1, a);
      CONV_UNROLL for (int x = 0; x < 16; ++x) columns[x][y] = a[x];
    }
    for (int x = 0; x <= 8; x += 8) {
      fft<16, Size>(columns[x], 0, 1, a);
      put(a[0]);
      put(a[8]);
      CONV_UNROLL for (int k = 1; k < 8; ++k) put_complex(a[k], a[16 - k]);
    }
    // A complex column is a + ib, so two real transforms give its frequencies k and -k.
    for (int x = 1; x < 8; ++x) {
      fft<16, Size>(columns[x], 0, 1, a);
      fft<16, Size>(columns[16 - x], 0, 1, b);
      put_complex(a[0], b[0]);
      put_complex(a[8], b[8]);
      CONV_UNROLL for (int k = 1; k < 8; ++k) {
        put_complex(a[k] - b[16 - k], a[16 - k] + b[k]);
        put_complex(a[k] + b[16 - k], b[k] - a[16 - k]);
      }
    }
  }
};

}  // namespace seg::conv
