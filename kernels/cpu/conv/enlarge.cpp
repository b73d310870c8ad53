// Adds a map, enlarged to twice its size by bilinear interpolation, to a finer one.
#include "maps.h"

namespace seg::conv {

struct Enlargement {
  Shape fine, coarse;  // The fine map may end before the enlarged one does.
  Index threads;
};

namespace {

// Along an axis, a fine cell takes three quarters from the coarse cell that it lies in, and one from this.
Index neighbour(Index cell, Index coarse_length) {
  return std::clamp<Index>(cell / 2 + (cell % 2 ? 1 : -1), 0, coarse_length - 1);
}

// The fine cells along an axis that take from a coarse one.
struct Takers {
  Range cells;
  float shares[4];

  SEG_INLINE Takers(Index cell, Index coarse_length, Index fine_length)
      : cells{std::max<Index>(2 * cell - 1, 0), std::min(2 * cell + 3, fine_length)} {
    for (Index at = 0; at < 4; ++at) {
      const Index taker = cells.begin + at;
      shares[at] = 0.75f * (taker / 2 == cell) + 0.25f * (neighbour(taker, coarse_length) == cell);
    }
  }
};

void forward(const Shape fine, const Shape coarse, const float* added, const float* source, float* result) {
  const Range rows = Team::everyone().share(fine.images * fine.height);
  for (Index row = rows.begin; row < rows.end; ++row) {
    const Index image = row / fine.height, y = row % fine.height;
    const float* near = source + coarse.offset(image, y / 2, 0);
    const float* far = source + coarse.offset(image, neighbour(y, coarse.height), 0);
    for (Index x = 0; x < fine.width; ++x) {
      const Index offset = fine.offset(image, y, x);
      for (Index first = 0; first < fine.channels; first += kLanes) {
        const Channels channels(first, fine.channels);
        const auto column = [&](Index at) CONV_LAMBDA {
          return 0.75f * channels.read(near + at * fine.channels) + 0.25f * channels.read(far + at * fine.channels);
        };
        const Vec enlarged = 0.75f * column(x / 2) + 0.25f * column(neighbour(x, coarse.width));
        channels.write(result + offset, channels.read(added + offset) + enlarged);
      }
    }
  }
}

void backward(const Shape fine, const Shape coarse, const float* gradient, float* result) {
  const Range rows = Team::everyone().share(coarse.images * coarse.height);
  for (Index row = rows.begin; row < rows.end; ++row) {
    const Index image = row / coarse.height, y = row % coarse.height;
    const Takers down(y, coarse.height, fine.height);
    for (Index x = 0; x < coarse.width; ++x) {
      const Takers across(x, coarse.width, fine.width);
      for (Index first = 0; first < fine.channels; first += kLanes) {
        const Channels channels(first, fine.channels);
        Vec sum{};
        for (Index line = 0; line < down.cells.size(); ++line) {
          Vec part{};
          for (Index at = 0; at < across.cells.size(); ++at) {
            const Index offset = fine.offset(image, down.cells.begin + line, across.cells.begin + at);
            part += across.shares[at] * channels.read(gradient + offset);
          }
          sum += down.shares[line] * part;
        }
        channels.write(result + coarse.offset(image, y, x), sum);
      }
    }
  }
}

}  // namespace

SEG_EXPORT void segcli_enlarge_forward(const Enlargement* sizes, const float* fine, const float* coarse,
                                       float* result) {
  in_parallel(sizes->threads, [&] { forward(sizes->fine, sizes->coarse, fine, coarse, result); });
}

// The coarse map's gradient. The fine one's is the result's own.
SEG_EXPORT void segcli_enlarge_backward(const Enlargement* sizes, const float* gradient, float* result) {
  in_parallel(sizes->threads, [&] { backward(sizes->fine, sizes->coarse, gradient, result); });
}

}  // namespace seg::conv
