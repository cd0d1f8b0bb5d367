// Counts the problems that a program runs, for the tuner.
#pragma once

#include <map>

#include "dispatch/tuning_table.h"

namespace fp8 {

// Calls are counted while there have been more starts than stops.
void start_counting();
void stop_counting();
void count_call(const ProblemKey& key);
// Since the counting last started from none.
std::map<ProblemKey, int64_t> counted_calls();

}  // namespace fp8
