// gfx950's large-shape GEMM. Operands go straight from memory into two swizzled tiles of LDS. Each
// SIMD holds one wave from each of two teams, which run one barrier apart: while one multiplies,
// the other reads its fragments and starts the next copies.
#pragma once

#include "core/cost.h"
#include "hip/accumulator.h"
#include "hip/shared_tile.h"
#include "hip/wave_output.h"

namespace fp8 {

template <class MathType>
struct AlternatingGemm {
  using Math = MathType;
  using Mma = typename Math::Mma;
  using Arch = typename Math::Arch;
  using Arguments = GemmArguments;
  static constexpr const char* kName = "alternating";
  static constexpr Scaling kScaling = Scaling::row;
  static constexpr int kTileM = 256, kTileN = 256, kTileK = 128;
  static constexpr int kTeamWaves = 4, kWaves = 2 * kTeamWaves;
  static constexpr int kThreads = kWaves * Arch::kWave, kResident = 1;
  static constexpr int kWaveM = kTileM / 2, kWaveN = kTileN / kTeamWaves;
  static constexpr Overheads kOverheads = {
      .step = 1000, .tile = 3000, .per_output = .2f, .reduction = 3200};
  static_assert(kDepth<Mma> == kTileK && Math::kTypeA == Mma::kTypeA &&
                Math::kTypeB == Mma::kTypeB);

  using Sums = Accumulator<Mma, kWaveM, kWaveN, kScaling>;
  using Output = WaveOutput<Mma, kWaveN>;
  using Shared = SharedTile<Mma, kTileM, kTileK>;
  struct Tiles {
    Shared a[2], b[2];
  };
  static constexpr int kSharedBytes = sizeof(Tiles);
  static_assert(kTileM == kTileN && kWaves * sizeof(Output) <= kSharedBytes);

  static bool reaches(const Problem& problem) {
    return problem.k % kTileK == 0 &&
           kTileM * greater(problem.a.row_stride, problem.b.row_stride) < INT32_MAX;
  }

  // A team's copies of kRows rows. LDS is written in lane order, so the swizzle is applied to the
  // addresses that are read. Rows past the edge repeat the last.
  template <int kRows>
  class Copier {
    static constexpr int kWaveRows = Arch::kWave / Shared::kRowVecs,
                         kPassRows = kTeamWaves * kWaveRows;

   public:
    FP8_DEVICE Copier(const Matrix& matrix, BatchIndex batch, int tile_row, int row_end,
                      int first_row, int member, int lane)
        : origin_(matrix.address(batch, tile_row, 0)), first_row_(first_row + member * kWaveRows) {
      const int row = first_row_ + lane / Shared::kRowVecs;
      const uint32_t column = Shared::swizzled(row, lane % Shared::kRowVecs) * sizeof(Vec128);
#pragma unroll
      for (int pass = 0; pass < kRows / kPassRows; ++pass) {
        offsets_[pass] =
            lesser(row + pass * kPassRows, row_end - tile_row - 1) * uint32_t(matrix.row_stride) +
            column;
      }
    }

    FP8_DEVICE void start(Shared& tile, int step) const {
#pragma unroll
      for (int pass = 0; pass < kRows / kPassRows; ++pass) {
        Arch::copy_to_shared(tile.vecs + (first_row_ + pass * kPassRows) * Shared::kRowVecs,
                             origin_, offsets_[pass], step * kTileK);
      }
    }

   private:
    const char* origin_;
    int first_row_;
    uint32_t offsets_[kRows / kPassRows];
  };

  static FP8_DEVICE void main_loop(const Problem& problem, const Tile& tile, StepRange steps,
                                   int team, int member, int lane, Sums& sums) {
    Tiles& tiles = *reinterpret_cast<Tiles*>(shared_memory);
    const Copier<kWaveM> a(problem.a, tile.batch, tile.row, tile.row_end, team * kWaveM, member,
                           lane);
    const Copier<kTileN> b(problem.b, tile.batch, tile.column, problem.n, 0, member, lane);
    // A team copies what it is the first to read, so every copy has a whole step to land in.
    const auto start_copies = [&](int step) {
      a.start(tiles.a[step % 2u], step);
      if (team == 0) b.start(tiles.b[step % 2u], step);
    };
    start_copies(steps.first);
    Arch::wait_for_copies();
    Arch::bare_barrier();
    if (team == 1) Arch::bare_barrier();

#pragma unroll 1
    for (int step = steps.first; step < steps.end; ++step) {
      typename Sums::Slice slice;
      tiles.a[step % 2u].template read<true>(slice.a, team * kWaveM, 0, lane);
      tiles.b[step % 2u].template read<false>(slice.b, member * kWaveN, 0, lane);
      if (step + 1 < steps.end) start_copies(step + 1);
      Arch::wait_for_shared_reads();
      Arch::bare_barrier();

      Arch::template set_priority<1>();
      sums.multiply(slice, {});
      Arch::template set_priority<0>();
      Arch::wait_for_copies();
      Arch::bare_barrier();
    }
    if (team == 0) Arch::bare_barrier();
  }

  static FP8_DEVICE void run(const Arguments& arguments) {
    const Problem& problem = arguments.problem;
    const Tile tile = arguments.grid.template locate<kTileM, kTileN>(
        problem, gather_by_chiplet<Arch::kChiplets>(blockIdx.x, gridDim.x));
    if (tile.row >= tile.row_end) return;

    const int wave = uniform(threadIdx.x / Arch::kWave), lane = threadIdx.x % Arch::kWave;
    const int team = wave / kTeamWaves, member = wave % kTeamWaves;
    const StepRange steps = steps_of_split(problem.k / kTileK, tile.split, arguments.grid.splits);
    Sums sums;
    if (steps.first < steps.end && !tile.is_filler)
      main_loop(problem, tile, steps, team, member, lane, sums);
    reinterpret_cast<Output*>(shared_memory)[wave].deliver(
        arguments, tile, sums, tile.row + team * kWaveM, tile.column + member * kWaveN, lane);
  }
};

}  // namespace fp8
