// The vendor route on a mock GPU. The arguments say whether handles are per stream, and then give
// steps such as `call:1` and `capture:2` on numbered streams. It prints who would run each.
#include <cstdio>
#include <string>

#include "dispatch/vendor.h"

namespace {

bool capturing;
const fp8::Device kGpu = {.is_capturing = [](const fp8::Context&) { return capturing; }};

struct Mock : fp8::Executor, fp8::VendorCall {
  Mock() : Executor(0, kGpu) {}
  void* allocate(int64_t) override { return nullptr; }
  bool run(const fp8::Problem&) const override { return true; }
};

}  // namespace

int main(int count, char** arguments) {
  fp8::set_vendor_handle_per_stream(std::string(arguments[1]) == "per_stream");
  for (int i = 2; i < count; ++i) {
    const std::string step = arguments[i];
    Mock mock;
    mock.context.stream = reinterpret_cast<void*>(std::stol(step.substr(step.find(':') + 1)));
    capturing = step.starts_with("capture");
    puts(fp8::vendor_is_ready({}, mock) && fp8::run_vendor(mock, {}, {}, mock) ? "vendor" : "ours");
  }
}
