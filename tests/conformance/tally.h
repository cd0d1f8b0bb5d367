// Prints each check's outcome, and counts them.
#pragma once

#include <cstdint>
#include <cstdio>
#include <string>

namespace conformance {

struct Tally {
  int passed = 0, failed = 0;

  void report(const std::string& name, const char* error, int64_t wrong) {
    ++(error || wrong ? failed : passed);
    printf("%s %s", error || wrong ? "FAIL" : "ok  ", name.c_str());
    if (error || wrong) printf(": %s", error ? error : (std::to_string(wrong) + " wrong").c_str());
    printf("\n");
    fflush(stdout);
  }
};

}  // namespace conformance
