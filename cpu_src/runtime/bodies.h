// The bodies of users' KernelOps, which Python compiles and loads while the process runs.
#pragma once

#include <atomic>
#include <string>

#include "common_src/error.h"
#include "common_src/ops/user/problems.h"

namespace po::user {

struct LoadedBody {
  std::string key;
  Body* solve;
  // For each byte of a core problem, when it last ran. Nothing else says what a body costs.
  std::atomic<double> seconds_per_byte;
  LoadedBody* next;
};

PO_EXPORT LoadedBody& find_body(const char* key);

}  // namespace po::user
