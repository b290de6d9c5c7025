// A validated convolution.
#pragma once

#include "common_src/window.h"
#include "cpu_src/simd/activation.h"

namespace po::conv {

// In the order of METHODS in ops/conv.py. The first two are what users ask for, and kPlain allows
// the algorithms before kPolyphase. Tests ask for the others, and get them where they apply.
enum class Method {
  kAuto,
  kPlain,
  kDirect,
  kPointwise,
  kPlanar,
  kDepthwise,
  kPolyphase,
  kWinograd,
  kFft
};

// Every array is contiguous. x and y are (batch, groups * channels, *spatial) and w is
// (groups * out_channels, in_channels, *kernel), or their channels-last forms.
struct Problem {
  i64 batch, groups;
  i64 in_channels, out_channels;  // Per group.
  Window window;
  bool flip, channels_last;
  Method method;
  Activation activation;
};

// The integers after the window's: groups, flip, the method and the activation. For a transposed
// convolution, `data` is y.
inline Problem problem_of(const WindowOptions& options, const Shape& data, const Shape& w,
                          bool transposed) {
  const bool last = options.channels_last;
  const int rank = options.rank;
  const i64 groups = options.extra[0];
  Shape kernel;
  for (int d = 0; d < rank; ++d) kernel.append(w[d + (last ? 0 : 2)]);
  const Window window =
      transposed ? options.slide_back(data, kernel) : options.slide(data, kernel, false);
  const i64 in_channels = w[last ? rank : 1], out_channels = w[last ? rank + 1 : 0] / groups;
  return {data[0],
          groups,
          in_channels,
          out_channels,
          window,
          options.extra[1] != 0,
          last,
          static_cast<Method>(options.extra[2]),
          static_cast<Activation>(options.extra[3])};
}

}  // namespace po::conv
