#include "dispatch/recording.h"

#include <pthread.h>

#include <atomic>
#include <mutex>

namespace fp8 {
namespace {

std::mutex mutex;
std::map<ProblemKey, int64_t> counts;
std::atomic<int> listeners;

// A child has only the thread that forked, so no other may hold the mutex at that moment.
[[maybe_unused]] const int fork_handlers =
    pthread_atfork([] { mutex.lock(); }, [] { mutex.unlock(); }, [] { mutex.unlock(); });

}  // namespace

void start_counting() { ++listeners; }

void stop_counting() {
  const std::lock_guard lock(mutex);
  if (--listeners == 0) counts.clear();
}

void count_call(const ProblemKey& key) {
  if (!listeners.load(std::memory_order_relaxed)) return;
  const std::lock_guard lock(mutex);
  ++counts[key];
}

std::map<ProblemKey, int64_t> counted_calls() {
  const std::lock_guard lock(mutex);
  return counts;
}

}  // namespace fp8
