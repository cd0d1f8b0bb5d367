#include "simulator/memory.h"

#include <algorithm>
#include <cstring>
#include <string_view>
#include <vector>

#include "simulator/machine.h"

namespace fp8 {
// What lies beyond the card's LDS is there to be caught.
alignas(1024) char shared_memory[2 * simulator::kLdsBytes];
}  // namespace fp8

extern "C" char __ehdr_start[], _end[];  // This library's own image, which holds constants.

namespace simulator {
namespace {

struct Range {
  const char* begin;
  size_t bytes;
  bool writable;

  bool holds(const char* address, size_t size) const {
    return address >= begin && address + size <= begin + bytes;
  }
};
std::vector<Range> allowed;

// When a thread last touched a word of LDS.
struct Touch {
  uint64_t epoch, wave_epoch;
  int thread;
};

struct Word {
  Touch write, read;
  bool read_by_waves, read_by_lanes;  // Several of them, since the barrier that separates them.
  bool in_flight;
};

struct Access {
  uint32_t offset, bytes;
  bool writes;
};

struct Copy {
  size_t offset;
  char data[16];
};

Word words[kLdsBytes / 4];
size_t lds_bytes;
uint64_t epoch, block_epoch, wave_epochs[kMaxThreads / kWave];
std::vector<Access> accesses[kWave];
std::vector<Copy> copies[kMaxThreads];

Touch now() { return {epoch, wave_epochs[thread_index() / kWave], int(thread_index())}; }

bool races(const Touch& earlier, const Touch& later) {
  if (earlier.epoch != later.epoch || earlier.thread == later.thread) return false;
  return earlier.thread / kWave != later.thread / kWave || earlier.wave_epoch == later.wave_epoch;
}

void touch_lds(size_t offset, size_t bytes, bool writes) {
  if (offset + bytes > lds_bytes) fault("an LDS access is out of bounds");
  const Touch touch = now();
  for (Word* word = words + offset / 4; word < words + (offset + bytes + 3) / 4; ++word) {
    if (word->in_flight) fault("LDS is used before the copy into it was waited for");
    if (races(word->write, touch)) fault("LDS race: no barrier follows a write");
    const bool was_read = word->read.epoch == epoch;
    const bool same_wave_epoch = was_read && word->read.wave_epoch == touch.wave_epoch;
    if (writes) {
      if (races(word->read, touch) || (was_read && word->read_by_waves) ||
          (same_wave_epoch && word->read_by_lanes)) {
        fault("LDS race: no barrier follows a read");
      }
      word->write = touch;
    } else {
      if (word->write.epoch < block_epoch) fault("LDS is read before it is written");
      word->read_by_waves =
          was_read && (word->read_by_waves || word->read.thread / kWave != touch.thread / kWave);
      word->read_by_lanes =
          same_wave_epoch && (word->read_by_lanes || word->read.thread != touch.thread);
      word->read = touch;
    }
  }
}

void touch_global(const char* address, size_t bytes, bool writes) {
  constexpr size_t kMaxArgumentBytes = 4096;
  const Range arguments = {static_cast<const char*>(kernel_arguments()), kMaxArgumentBytes};
  if (!writes && (arguments.holds(address, bytes) || (address >= __ehdr_start && address < _end)))
    return;
  if (std::ranges::none_of(allowed, [=](const Range& r) {
        return r.holds(address, bytes) && (r.writable || !writes);
      })) {
    fault(writes ? "a global write is out of bounds" : "a global read is out of bounds");
  }
  if (bytes <= 16 && reinterpret_cast<uintptr_t>(address) % bytes)
    fault("a global access is misaligned");
}

[[gnu::noinline]] void touch_outside_stack(const void* pointer, size_t bytes, bool writes) {
  const char* address = static_cast<const char*>(pointer);
  const size_t offset = address - fp8::shared_memory;
  if (offset >= sizeof(fp8::shared_memory)) return touch_global(address, bytes, writes);
  touch_lds(offset, bytes, writes);
  accesses[thread_index() % kWave].push_back({uint32_t(offset), uint32_t(bytes), writes});
}

void touch(const void* pointer, size_t bytes, bool writes) {
  if (!private_memory.holds(pointer)) touch_outside_stack(pointer, bytes, writes);
}

// LDS serves a wave's access in phases, and only lanes of one phase can conflict. 16-byte reads
// have the groupings that AMD has published for CDNA3, CDNA4, RDNA3 and RDNA4. The older families
// are taken to group as their successors do.
int phase_of(int lane, const Access& access, int banks) {
  constexpr bool kInOrder = std::string_view(SIMULATOR_TARGET).starts_with("gfx12");
  if (access.bytes < 16 || access.writes || kInOrder)
    return lane / (banks * 4 / std::max(access.bytes, 4u));
  const int quad = lane % 32 / 4;
  return lane / 32 * 4 + (banks == 64 ? 0b10010110 >> quad & 1 : quad < 4 ? quad : (quad - 4) ^ 1);
}

}  // namespace

LdsCounts lds_counts;

void forget_allowed() { allowed.clear(); }
void allow(const void* begin, size_t bytes, bool writable) {
  allowed.push_back({static_cast<const char*>(begin), bytes, writable});
}

void begin_block(size_t shared_bytes) {
  lds_bytes = shared_bytes;
  block_epoch = ++epoch;
  for (auto& pending : copies) {
    for (const Copy& copy : pending) std::fill_n(words + copy.offset / 4, 4, Word{});
    pending.clear();
  }
  for (auto& list : accesses) list.clear();
}

void pass_barrier() { ++epoch; }
void pass_wave_barrier() { ++wave_epochs[thread_index() / kWave]; }

void start_copy(void* shared, const void* global, size_t bytes) {
  Copy copy = {size_t(static_cast<char*>(shared) - fp8::shared_memory)};
  if (bytes != sizeof(copy.data)) fault("only 16-byte copies to LDS are modelled");
  touch_global(static_cast<const char*>(global), bytes, false);
  touch_lds(copy.offset, bytes, true);
  for (int i = 0; i < 4; ++i) words[copy.offset / 4 + i].in_flight = true;
  std::memcpy(copy.data, global, bytes);
  copies[thread_index()].push_back(copy);
}

void finish_copies() {
  for (const Copy& copy : copies[thread_index()]) {
    for (int i = 0; i < 4; ++i) words[copy.offset / 4 + i] = {.write = now()};
    std::memcpy(fp8::shared_memory + copy.offset, copy.data, sizeof(copy.data));
  }
  copies[thread_index()].clear();
}

// Takes each lane's i-th access to belong to one instruction, which holds where lanes do not
// diverge.
void count_bank_conflicts() {
  for (size_t i = 0; i < accesses[0].size(); ++i) {
    const Access& first = accesses[0][i];
    const int banks = kLdsBytes > (64 << 10) && !first.writes && first.bytes >= 8 ? 64 : 32;
    // Accesses are aligned, so two collide if their first banks do and their addresses differ.
    uint32_t seen[8][64][kWave];
    uint8_t depth[8][64] = {}, worst[8] = {};
    for (int lane = 0; lane < kWave; ++lane) {
      if (i >= accesses[lane].size() || first.bytes > 16) continue;
      const uint32_t word = accesses[lane][i].offset / 4;
      const int phase = phase_of(lane, first, banks);
      uint32_t* in_bank = seen[phase][word % banks];
      uint8_t& count = depth[phase][word % banks];
      if (std::find(in_bank, in_bank + count, word) != in_bank + count) continue;
      worst[phase] = std::max(worst[phase], count);
      in_bank[count++] = word;
    }
    ++lds_counts.instructions;
    for (uint8_t cycles : worst) lds_counts.conflict_cycles += cycles;
  }
  for (auto& list : accesses) list.clear();
}

}  // namespace simulator

extern "C" {
#define SIMULATOR_HOOKS(suffix, bytes, ...)                                                        \
  void __tsan_read##suffix(void* address __VA_ARGS__) { simulator::touch(address, bytes, false); } \
  void __tsan_write##suffix(void* address __VA_ARGS__) { simulator::touch(address, bytes, true); }
SIMULATOR_HOOKS(1, 1)
SIMULATOR_HOOKS(2, 2)
SIMULATOR_HOOKS(4, 4)
SIMULATOR_HOOKS(8, 8)
SIMULATOR_HOOKS(16, 16)
SIMULATOR_HOOKS(_range, size, , size_t size)
void __tsan_init() {}
void __tsan_vptr_update(void**, void*) {}
uint8_t __tsan_atomic8_load(const volatile uint8_t* address, int) { return *address; }
}
