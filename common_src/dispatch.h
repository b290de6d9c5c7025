// What the C entry points share.
#pragma once

#include <new>

#include "common_src/error.h"

namespace po {

// Keeps the message for po_error_message, and returns the status.
int report(const po_call& call, po_status status, const char* message);

// Runs body(), and turns its exceptions into a po_status.
template <class Body>
int guarded(const po_call& call, const Body& body) {
  try {
    body();
    return PO_OK;
  } catch (const Error& error) {
    return report(call, error.status, error.message.c_str());
  } catch (const std::bad_alloc&) {
    return report(call, PO_MEMORY_ERROR, "cannot allocate the workspace");
  } catch (const std::exception& error) {
    return report(call, PO_RUNTIME_ERROR, error.what());
  }
}

double count_elements(const po_tensor* tensors, i64 count);

// Like NumPy, refuses an empty array whose other sizes overflow.
i64 output_bytes(const po_tensor& tensor);

}  // namespace po
