// The scales of b's groups along K. One warp copies them into shared memory as they are stored, and
// the warps that widen b read them there.
#pragma once

#include "hopper/layout.h"

namespace fp8::hopper {

template <class L>
class GroupScaleLoader {
  using Buffers = typename L::GroupScaleBuffers;

 public:
  // Each lane arrives once for its stores, and once when its copies have landed.
  static constexpr int kArrivals = 64;

  static FP8_DEVICE void run(const typename L::Params& params, int lane) {
    const Matrix& scales = params.widening.group_scales;
    if (!scales.data) return;
    Buffers& buffers = L::shared().scales;
    typename L::Cursor cursor(params);
    Ring<2> ring;
    const uint32_t held = Buffers::kRowBytes / size_of(scales.type);
    for (Tile tile; cursor.next(tile);) {
      const StepRange steps = cursor.steps(tile);
      if (steps.count() == 0) continue;
      const auto rows = params.template rows_b<typename L::RowsB>(tile);
      const auto row_at = [&](int position) {
        return scales.address(tile.batch, rows.first + rows.offset_at(position), 0);
      };
      const uint32_t ragged = first_ragged_group(params, tile, row_at(L::kTileN - 1));
      const uint32_t last = (steps.end * L::kTileK - 1) >> scales.column_shift;
      wait_for_previous_kernel();
#pragma unroll 1
      for (uint32_t first = steps.first * L::kTileK >> scales.column_shift; first <= last;
           first += held, ring.advance()) {
        const bool by_bytes = scales.column_stride > 1 || first + held > ragged;
        auto& buffer = buffers.buffer[ring.stage];
        buffers.empty[ring.stage].wait(ring.parity ^ 1);
#pragma unroll 1
        for (int position = lane; position < L::kTileN; position += 32) {
          buffer.start[position] =
              copy_row(buffer.row[position], row_at(position), first, params.widening, by_bytes);
        }
        buffers.full[ring.stage].arrive();
        buffers.full[ring.stage].arrive_after_copies();
      }
    }
    wait_for_copies();
  }

 private:
  // The first group of `row` that lies in the scales' last vector, if that is not a whole one. No
  // vector is read there, as memcheck counts all its bytes.
  static FP8_DEVICE uint32_t first_ragged_group(const typename L::Params& params, const Tile& tile,
                                                const char* row) {
    const Matrix& scales = params.widening.group_scales;
    const int size = size_of(scales.type), row_bytes = params.widening.groups * size;
    const char* end = scales.address(tile.batch, params.scheduler.n - 1, 0) + row_bytes;
    const int64_t whole = end - row - reinterpret_cast<uintptr_t>(end) % sizeof(Vec128);
    return whole >= row_bytes ? UINT32_MAX : greater(int(whole), 0) / size;
  }

  // Returns where the first lies. A row may have any alignment, so whole vectors around it are
  // copied. Groups past the last get zeros.
  static FP8_DEVICE int copy_row(char* to, const char* row, uint32_t first,
                                 const WideningArguments& b, bool by_bytes) {
    const int size = size_of(b.group_scales.type);
    const int bytes = lesser<uint32_t>((b.groups - first) * size, Buffers::kRowBytes);
    const char* from = row + first * b.group_scales.column_stride * size;
    if (by_bytes) {
#pragma unroll 4
      for (int i = 0; i < Buffers::kRowBytes; ++i) {
        const int byte = i & (size - 1);
        to[i] = i < bytes ? from[(i - byte) * b.group_scales.column_stride + byte] : 0;
      }
      return 0;
    }
    const bool is_shared = L::Math::kBitsB == 8 && !b.group_scales.varies_by_row();
    const int start = reinterpret_cast<uintptr_t>(from) % sizeof(Vec128);
#pragma unroll
    for (int i = 0; i <= Buffers::kRowBytes; i += sizeof(Vec128)) {
      const int own = lesser<int>(greater(start + bytes - i, 0), sizeof(Vec128));
      const char* vec = from - start + (own ? i : 0);
      is_shared ? copy128_or_less_cached(to + i, vec, own) : copy128_or_less(to + i, vec, own);
    }
    return start;
  }
};

// Those of a lane's two rows in one slice.
struct SliceScales {
  const char* buffer;
  uint32_t rows[2];  // Where group 0 would lie.
  uint32_t k, shift;

  template <class Stored>
  FP8_DEVICE uint32_t of(int fragment, int h) const {
    const uint32_t offset = rows[h] + ((k + fragment * kKPack) >> shift) * uint32_t(sizeof(Stored));
    return *reinterpret_cast<const Stored*>(buffer + offset);
  }
};

// The same in registers, so that they can be read ahead. The compiler drops those that are not
// used.
template <class Stored>
class HeldScales {
 public:
  FP8_DEVICE explicit HeldScales(const SliceScales& scales) {
#pragma unroll
    for (int i = 0; i < 2 * kFragments; ++i) stored_[i] = scales.of<Stored>(i / 2, i % 2);
  }

  template <std::same_as<Stored>>
  FP8_DEVICE uint32_t of(int fragment, int h) const {
    return stored_[2 * fragment + h];
  }

 private:
  static constexpr int kFragments = kSliceK / kKPack;
  uint32_t stored_[2 * kFragments];
};

template <class L>
class StagedGroupScales {
  using Buffers = typename L::GroupScaleBuffers;

 public:
  FP8_DEVICE StagedGroupScales(const Matrix& scales, Buffers& buffers, int first_step)
      : scales_(scales), buffers_(buffers), first_k_(first_step * L::kTileK) {}

  FP8_DEVICE void start_tile(int warp, int lane) {
    k_ = first_k_, end_ = k_ >> scales_.column_shift;
    acquire(warp, lane);
  }

  // A buffer holds the scales of whole steps.
  FP8_DEVICE void next_step(int warp, int lane) {
    k_ += L::kTileK;
    if (k_ >> scales_.column_shift >= end_) release(), acquire(warp, lane);
  }

  FP8_DEVICE void end_tile() { release(); }

  FP8_DEVICE SliceScales of(int run, int slice) const {
    return {reinterpret_cast<const char*>(&buffers_),
            {rows_[run][0], rows_[run][1]},
            k_ + slice * kSliceK,
            uint32_t(scales_.column_shift)};
  }

 private:
  FP8_DEVICE void acquire(int warp, int lane) {
    const auto& buffer = buffers_.buffer[ring_.stage];
    const uint32_t size = size_of(scales_.type);
    buffers_.full[ring_.stage].wait(ring_.parity);
#pragma unroll
    for (int i = 0; i < 2 * L::kRowRuns; ++i) {
      const int position = L::first_row_of(i / 2, warp) + lane / 4 + i % 2 * 8;
      rows_[i / 2][i % 2] = ring_.stage * sizeof(buffer) + position * sizeof(buffer.row[0]) +
                            buffer.start[position] - end_ * size;
    }
    end_ += size == 1 ? Buffers::kRowBytes : Buffers::kRowBytes / 4;
  }

  FP8_DEVICE void release() {
    buffers_.empty[ring_.stage].arrive();
    ring_.advance();
  }

  const Matrix& scales_;
  Buffers& buffers_;
  uint32_t first_k_, k_;
  uint32_t end_;  // The first group that the buffer lacks.
  uint32_t rows_[L::kRowRuns][2];
  Ring<2> ring_;
};

}  // namespace fp8::hopper
