#include "simulator/machine.h"

#include <setjmp.h>
#include <ucontext.h>

#include <cstdio>
#include <mutex>

#include "simulator/memory.h"

namespace simulator {
namespace {

constexpr size_t kStackBytes = 128 << 10;

enum class State { fresh, ready, at_operation, at_barrier, done };

struct Lane {
  jmp_buf start, resume;
  State state;
  WaveOperation operation;
  void* data;
};

// The offset keeps the tops of the stacks out of each other's cache sets.
alignas(64) char stacks[kMaxThreads][kStackBytes + 320];
Lane lanes[kMaxThreads];
jmp_buf scheduler;
int running = -1;

struct {
  const void* kernel;
  const void* arguments;
  uint32_t blocks, block;
  int threads;
} grid;

char message[200];

// _setjmp and _longjmp switch without the system call that swapcontext makes.
void yield(State state) {
  lanes[running].state = state;
  if (!_setjmp(lanes[running].resume)) _longjmp(scheduler, 1);
}

void lane_main(int index) {
  if (!_setjmp(lanes[index].start)) _longjmp(scheduler, 1);
  reinterpret_cast<void (*)()>(grid.kernel)();
  yield(State::done);
}

void make_fiber(int index) {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {.ss_sp = stacks[index], .ss_size = sizeof(stacks[index])};
  context.uc_link = nullptr;
  makecontext(&context, reinterpret_cast<void (*)()>(lane_main), 1, index);
  if (!_setjmp(scheduler)) setcontext(&context);
}

void set_running(int index) {
  running = index;
  private_memory =
      index < 0 ? PrivateMemory() : PrivateMemory{uintptr_t(stacks[index]), sizeof(stacks[0])};
}

void resume(int index) {
  set_running(index);
  Lane& lane = lanes[index];
  if (!_setjmp(scheduler)) _longjmp(lane.state == State::fresh ? lane.start : lane.resume, 1);
  set_running(-1);
}

bool fail(const char* what) {
  snprintf(message, sizeof(message), "simulator: %s (block %u)", what, grid.block);
  return false;
}

// Runs a wave to its next barrier, which is the order most likely to show a missing one. Returns
// whether it is waiting at one.
bool run_wave(int wave) {
  for (;;) {
    const Lane* leader = nullptr;
    void* data[kWave] = {};
    for (int i = 0; i < kWave; ++i) {
      const Lane& lane = lanes[wave * kWave + i];
      if (lane.state != State::done) resume(wave * kWave + i);
      if (*message) return false;
      if (lane.state == State::done) continue;
      if (!leader) leader = &lane;
      if (lane.state != leader->state ||
          (lane.state == State::at_operation && lane.operation != leader->operation)) {
        return fail("the lanes of a wave diverge at an instruction that needs them all");
      }
      data[i] = lane.data;
    }
    count_bank_conflicts();
    if (!leader || leader->state == State::at_barrier) return leader;
    set_running(leader - lanes);
    if (!_setjmp(scheduler)) leader->operation(data);
    set_running(-1);
    if (*message) return false;
  }
}

void run_block(size_t shared_bytes) {
  begin_block(shared_bytes);
  for (int i = 0; i < grid.threads; ++i) lanes[i].state = State::fresh;
  const int waves = grid.threads / kWave;
  for (int waiting = waves; waiting > 0 && !*message; pass_barrier()) {
    waiting = 0;
    for (int wave = 0; wave < waves && !*message; ++wave) waiting += run_wave(wave);
    if (!*message && waiting != 0 && waiting != waves)
      fail("some waves left while others wait at a barrier");
  }
}

}  // namespace

uint32_t thread_index() { return running; }
uint32_t block_index() { return grid.block; }
uint32_t block_count() { return grid.blocks; }
const void* kernel_arguments() { return grid.arguments; }

void fault(const char* what) {
  fail(what);
  _longjmp(scheduler, 1);
}

void block_barrier() { yield(State::at_barrier); }

void wave_operation(WaveOperation operation, void* data) {
  lanes[running].operation = operation;
  lanes[running].data = data;
  yield(State::at_operation);
}

const char* launch(const void* kernel, uint32_t blocks, uint32_t threads, const void* arguments,
                   size_t shared_bytes) {
  if (blocks == 0 || threads % kWave || threads > kMaxThreads || shared_bytes > kLdsBytes) {
    return "simulator: the card would refuse this launch";
  }
  static std::once_flag once;
  std::call_once(once, [] {
    for (int i = 0; i < kMaxThreads; ++i) make_fiber(i);
  });
  grid = {kernel, arguments, blocks, 0, int(threads)};
  for (*message = 0; grid.block < blocks && !*message; ++grid.block) run_block(shared_bytes);
  return *message ? message : nullptr;
}

}  // namespace simulator
