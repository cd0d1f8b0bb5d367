// Decides which calls go to the vendor's library: hipBLASLt or cuBLASLt.
#pragma once

#include "dispatch/executor.h"
#include "dispatch/tuning_table.h"

namespace fp8 {

// When a call takes the route: never, where it was measured to win, or wherever it can.
enum class VendorUse : uint8_t { never, if_faster, always };
void set_vendor_use(VendorUse use);
VendorUse vendor_use();

// torch keeps a hipBLASLt handle for each stream, where one cuBLASLt handle serves them all.
void set_vendor_handle_per_stream(bool per_stream);

// The binding's way into the library.
class VendorCall {
 public:
  // Returns false if the library refuses.
  virtual bool run(const Problem& problem) const = 0;

 protected:
  ~VendorCall() = default;
};

// False for what the route cannot express, and for what it has refused on this thread before.
bool vendor_takes(const Problem& problem, const ProblemKey& key, const Executor& executor);
// The library allocates on a handle's first call and loads code on a problem's first call. A
// graph's capture forbids both.
bool vendor_is_ready(const ProblemKey& key, const Executor& executor);
// Returns false if the library refuses.
bool run_vendor(const VendorCall& vendor, const Problem& problem, const ProblemKey& key,
                const Executor& executor);

}  // namespace fp8
