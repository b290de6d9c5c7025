// What the library hands to the body of a user's KernelOp, on either device.
//
// A user's body is compiled with this file, so it includes nothing that is slow to parse.
#pragma once

namespace po::user {

using Int = long;
static_assert(sizeof(Int) == 8);

// ops/_user/signature.py holds a signature to these. They keep Problems within a kernel's 4 KB.
inline constexpr int kMostArrays = 24, kMostSizes = 64;
// Of the leading axes that remain once neighbours that broadcast alike are merged.
inline constexpr int kMostLeading = 8;

// Why a body gave up.
struct Failure {
  unsigned long long status;  // A po_status, which stays 0 while all is well.
  char text[504];
};

// A call, as `count` core problems.
struct Problems {
  Int count;
  Int rank, leading[kMostLeading];  // From the innermost axis outwards.
  Int sizes[kMostSizes];            // Those of the signature, in the order of `size_names`.
  // The inputs, the outputs and the scratch arrays. The core of each is in C order.
  struct {
    char* data;
    // In bytes, for each leading axis. A scratch array has only one, from worker to worker.
    Int strides[kMostLeading];
  } arrays[kMostArrays];
  Failure* failure;  // On the GPU. On the CPU, each task has its own.
};

// Solves the problems from `begin` to `end` on the CPU, or stops at one that fails.
using Body = void(const Problems* problems, Int begin, Int end, Int worker, Failure* failure);

}  // namespace po::user
