#include "cpu_src/runtime/bodies.h"

namespace po::user {
namespace {

// It only grows, so it needs no lock, which a fork could leave held.
std::atomic<LoadedBody*> bodies{nullptr};

}  // namespace

LoadedBody& find_body(const char* key) {
  for (LoadedBody* body = bodies; body; body = body->next) {
    if (body->key == key) return *body;
  }
  fail(PO_RUNTIME_ERROR,
       "its body has not been loaded in this process; compile the function again");
}

extern "C" PO_EXPORT void po_add_body(const char* key, Body* solve) {
  constexpr double kFirstGuess = 2e-9;
  LoadedBody* const body = new LoadedBody{key, solve, kFirstGuess, bodies};
  while (!bodies.compare_exchange_weak(body->next, body)) continue;
}

}  // namespace po::user
