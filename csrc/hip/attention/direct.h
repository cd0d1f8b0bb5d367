// One wave's keys and values for a step, loaded from memory straight into its fragments. Lane l
// knows the slot of the step's key l.
#pragma once

#include "hip/attention/sources.h"
#include "hip/tile/packed.h"

namespace fp8 {

FP8_DEVICE KeySlot slot_of_key(KeySlot own, int key) {
  return {int(shuffle(own.page, key)), int(shuffle(own.row, key))};
}

// A lane has whole kpacks of its keys, and each fills two vectors of its fragments.
template <class Mma, int kSize>
class DirectKeys {
  static constexpr int kKeys = kDepth<Mma>, kTiles = kKeys / Mma::kN;
  static constexpr int kRounds = kSize / (Mma::kGroups * kKPack), kSlices = 2 / Mma::kLaneVecs;

 public:
  // Where a vector of a query must lie, to meet the same columns of the keys.
  static FP8_DEVICE int place_of(uint32_t vec) {
    return (vec / 2 / Mma::kGroups * 2 + vec % 2) * Mma::kGroups + vec / 2 % Mma::kGroups;
  }

  // No load needs a branch, as for KeySource.
  FP8_DEVICE void load(const VisibleKeys& keys, KeySlot own, int lane) {
    unrolled<kTiles * Mma::kLaneRowsB>([&](auto index) {
      constexpr int kTile = index / Mma::kLaneRowsB, kRow = index % Mma::kLaneRowsB;
      const KeySlot slot = slot_of_key(
          own, KeyOrder<Mma, kKeys>::position(kTile * Mma::kN + Mma::b_row(lane, kRow)));
      const char* row = keys.row(keys.job.k.values, slot.exists() ? slot : KeySlot{0, 0});
#pragma unroll
      for (int round = 0; round < kRounds; ++round) {
        const int column = (round * Mma::kGroups + Mma::group(lane)) * kKPack;
        raw_[round][kTile][kRow] = load128_nontemporal(row + (column < keys.job.size ? column : 0));
      }
    });
  }

  // A branch around the multiplies would hold the accumulators twice.
  template <class Scores, class Queries>
  FP8_DEVICE void multiply(Scores& scores, Queries& queries, Type type, int lane) const {
    unrolled<kRounds>([&](auto round) {
      FragmentA<Mma> of_queries[kSlices];
      FragmentB<Mma> of_keys[kSlices][kTiles];
#pragma unroll
      for (int slice = 0; slice < kSlices; ++slice)
        queries.template read<true>(of_queries[slice], 0, round * kSlices + slice, lane);
      with_fp8_type(type, [&]<Type kType>() { widen<kType>(of_keys, raw_[round]); });
#pragma unroll
      for (int i = 0; i < kSlices * kTiles; ++i)
        scores.multiply(0, i % kTiles, of_queries[i / kTiles], of_keys[i / kTiles][i % kTiles], {});
    });
  }

 private:
  using Round = Vec128[kTiles][Mma::kLaneRowsB];

  template <Type kType>
  static FP8_DEVICE void widen(FragmentB<Mma> (&fragments)[kSlices][kTiles], const Round& raw) {
    unrolled<kTiles * Mma::kLaneRowsB>([&](auto index) {
      constexpr int kTile = index / Mma::kLaneRowsB, kRow = index % Mma::kLaneRowsB;
      const auto wide =
          Conversion<typename Mma::Arch, kType, Mma::kTypeB>().convert({raw[kTile][kRow]});
#pragma unroll
      for (int i = 0; i < 2; ++i)
        fragments[i / Mma::kLaneVecs][kTile].vec[kRow][i % Mma::kLaneVecs] = wide.vec[i];
    });
  }

  Round raw_[kRounds];
};

// A lane has consecutive columns of its runs of keys, and transposes them as it widens them.
template <class Mma, int kSize>
class DirectValues {
  static constexpr int kRowLanes = Mma::kN / Mma::kLaneRowsB, kLaneColumns = kSize / kRowLanes;
  static constexpr int kLoadColumns = lesser<int>(kLaneColumns, sizeof(Vec128));
  static constexpr int kLoads = kLaneColumns / kLoadColumns;
  using Codes = Packed<Type::e4m3fn, kLoadColumns>;

 public:
  // The column of the output that a column of the accumulators stands for.
  static FP8_DEVICE int column_of(uint32_t column) {
    const uint32_t own = column / Mma::kN * Mma::kLaneRowsB + column % Mma::kN / kRowLanes;
    return (own / kLoadColumns * kRowLanes + column % kRowLanes) * kLoadColumns +
           own % kLoadColumns;
  }

  // No load needs a branch: one that is not wanted repeats another.
  FP8_DEVICE void load(const VisibleKeys& keys, int first, KeySlot own, int lane) {
    const Matrix& values = keys.job.v.values;
    unrolled<Mma::kLaneVecs>([&](auto run) {
      const int key = first_key(run, lane);
      const KeySlot slot = slot_of_key(own, key);
      const int rows = slot.exists() ? keys.range.end - first - key : 1;
      const char* row = keys.row(values, slot.exists() ? slot : KeySlot{0, 0});
#pragma unroll
      for (int i = 0; i < kPageRun; ++i, row += i < rows ? values.row_stride : 0) {
#pragma unroll
        for (int load = 0; load < kLoads; ++load) {
          const int column = (load * kRowLanes + Mma::b_row(lane, 0)) * kLoadColumns;
          raw_[load][run][i] = load_codes(row + (column < keys.job.size ? column : 0));
        }
      }
    });
  }

  // Bit i of `unseen` stands for the step's key i.
  FP8_DEVICE void clear(uint32_t unseen, int lane) {
    unrolled<Mma::kLaneVecs * kPageRun>([&](auto index) {
      constexpr int kRun = index / kPageRun, kKey = index % kPageRun;
      const uint32_t mask = (unseen >> (first_key(kRun, lane) + kKey) & 1) - 1;
      unrolled<kLoads * Codes::kWords>(
          [&](auto i) { raw_[i / Codes::kWords][kRun][kKey].word[i % Codes::kWords] &= mask; });
    });
  }

  template <class Acc>
  FP8_DEVICE void multiply(Acc& acc, const FragmentA<Mma>& weights, Type type) const {
    constexpr int kAtOnce = 4 / Mma::kLaneVecs, kTiles = kAtOnce / Mma::kLaneRowsB;
    unrolled<kLaneColumns / kAtOnce>([&](auto part) {
      constexpr int kFirst = part * kAtOnce;
      constexpr int kLoad = kFirst / kLoadColumns, kWord = kFirst % kLoadColumns / 4;
      FragmentB<Mma> of_values[kTiles];
      with_fp8_type(type, [&]<Type kType>() {
        unrolled<kAtOnce * Mma::kLaneVecs>([&](auto index) {
          constexpr int kColumn = index % kAtOnce, kRun = index / kAtOnce;
          of_values[kColumn / Mma::kLaneRowsB].vec[kColumn % Mma::kLaneRowsB][kRun] =
              widen_column<Mma, kType, (kFirst + kColumn) % 4>(
                  [&](int key) { return raw_[kLoad][kRun][key].word[kWord]; });
        });
      });
#pragma unroll
      for (int i = 0; i < kTiles; ++i)
        acc.multiply(0, part * kTiles + i, weights, of_values[i], {});
    });
  }

 private:
  static FP8_DEVICE Codes load_codes(const char* address) {
    if constexpr (kLoadColumns == sizeof(Vec128))
      return bit_cast<Codes>(load128_nontemporal(address));
    return Codes::load(address);
  }

  static FP8_DEVICE int first_key(int run, int lane) {
    return (run * Mma::kGroups + Mma::group(lane)) * kPageRun;
  }

  Codes raw_[kLoads][Mma::kLaneVecs][kPageRun];
};

}  // namespace fp8
