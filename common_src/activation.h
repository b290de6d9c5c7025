// What a kernel can apply to its results on their way out.
#pragma once

namespace po {

enum class Activation { kNone, kRelu, kRelu6 };
inline constexpr const char* kActivationNames[] = {"none", "relu", "relu6"};

}  // namespace po
