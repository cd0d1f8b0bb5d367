// Where attention's tiles come from. The value of a key that no row of the tile sees counts as
// zeros, so what lies in its slot cannot reach a result.
#pragma once

#include "hip/cast/vectors.h"
#include "hip/source/conversion.h"
#include "hip/tile/shared_tile.h"
#include "hip/tile/wave_tile.h"

namespace fp8 {

// The keys that a tile of queries sees.
struct VisibleKeys {
  const Attention& job;
  int sequence, head;
  KeyRange range;

  FP8_DEVICE KeySlot locate(int key) const {
    return range.has(key) ? job.locate(sequence, key) : KeySlot();
  }
  FP8_DEVICE const char* row(const Matrix& matrix, KeySlot slot) const {
    return row_address(matrix, {slot.page, head}, slot.row, 1);
  }
};

// `place_of` says where each vector of a row goes.
template <class Mma, int kRows, int kSize, int kThreads, class PlaceOf>
FP8_DEVICE void load_queries(SharedTile<Mma, kRows, kSize>& shared, const Attention& job,
                             const QueryTile& tile, PlaceOf place_of) {
  constexpr int kRowVecs = kSize / 8;
#pragma unroll 4
  for (int index = threadIdx.x; index < kRows * kRowVecs; index += kThreads) {
    const int row = index / kRowVecs, vec = index % kRowVecs;
    const char* from =
        row_address(job.q.values, job.batch_of(tile, row), job.matrix_row(tile, row), 2);
    const bool exists = row < tile.rows && vec * 8 < job.size;
    store128(shared.at(0, row, place_of(vec)),
             exists ? load128(from + vec * sizeof(Vec128)) : Vec128());
  }
}

// The order of a step's keys, which is such that a lane's scores are those of consecutive keys.
template <class Mma, int kKeys, int kLaneKeys = kKeys / Mma::kColumnLanes>
using KeyOrder = WaveLayout<Mma, Mma::kM, kKeys, 1, 1, kLaneKeys, kLaneKeys>;

// Widens one column of a run of keys. `four_columns(key)` gives the codes that hold it.
template <class Mma, Type kType, int kColumn, class FourColumns>
FP8_DEVICE Vec128 widen_column(FourColumns four_columns) {
  static_assert(kPageRun * size_of(Mma::kTypeB) == sizeof(Vec128));
  Vec128 wide;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    // Two columns of two keys, of which the conversion takes one.
    const uint32_t codes =
        permute_bytes<kColumn / 2 ? 0x7362 : 0x5140>(four_columns(2 * i), four_columns(2 * i + 1));
    wide.word[i] = widen_pair<typename Mma::Arch, kType, Mma::kTypeB, kColumn % 2>(codes);
  }
  return wide;
}

// A step's keys, with a row for each. A thread takes a kpack in each pass.
template <class Mma, int kKeys, int kSize, int kThreads>
class KeySource {
  static constexpr int kRowKPacks = kSize / kKPack, kPassRows = kThreads / kRowKPacks;
  static constexpr int kPasses = kKeys / kPassRows;
  static_assert(kKeys % kPassRows == 0);

 public:
  using Shared = SharedTile<Mma, kKeys, kSize>;

  FP8_DEVICE void load(const VisibleKeys& keys, int first) {
    KeySlot slots[kPasses];
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass)
      slots[pass] = keys.locate(first + KeyOrder<Mma, kKeys>::position(row(pass)));
    // No load needs a branch. The score of a key that is not seen will be masked, and past a head's
    // size the queries are zeros.
    const int column = kpack() * kKPack < keys.job.size ? kpack() * kKPack : 0;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass)
      raw_[pass] = load128(
          keys.row(keys.job.k.values, slots[pass].exists() ? slots[pass] : KeySlot{0, 0}) + column);
  }

  FP8_DEVICE void store(Shared& tile, Type type) const {
    with_fp8_type(type, [&]<Type kType>() {
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        const auto wide =
            Conversion<typename Mma::Arch, kType, Mma::kTypeB>().convert({raw_[pass]});
        store128(tile.at(0, row(pass), 2 * kpack()), wide.vec[0]);
        store128(tile.at(0, row(pass), 2 * kpack() + 1), wide.vec[1]);
      }
    });
  }

 private:
  static FP8_DEVICE int kpack() { return threadIdx.x % kRowKPacks; }
  static FP8_DEVICE int row(int pass) { return pass * kPassRows + threadIdx.x / kRowKPacks; }

  Vec128 raw_[kPasses];
};

// A step's values, with a row for each of their columns, because the second product sums over keys.
// In a pass, a thread transposes four columns of one run of keys.
template <class Mma, int kKeys, int kSize, int kThreads>
class ValueSource {
  // Neighbouring lanes take different runs, which spreads their stores over the banks.
  static constexpr int kLaneRuns = 4, kColumnsX4 = kSize / 4;
  static constexpr int kUnits = kKeys / kPageRun * kColumnsX4, kPasses = ceil_div(kUnits, kThreads);

 public:
  using Shared = SharedTile<Mma, kSize, kKeys>;

  FP8_DEVICE void load(const VisibleKeys& keys, int first) {
    const Matrix& values = keys.job.v.values;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int key = first + run(pass) * kPageRun;
      const bool is_seen = unit(pass) < kUnits && column(pass) < keys.job.size &&
                           key + kPageRun > keys.range.first && key < keys.range.end;
      const KeySlot slot = is_seen ? keys.job.locate(keys.sequence, key) : KeySlot();
      const char* address = keys.row(values, slot) + column(pass);
#pragma unroll
      for (int i = 0; i < kPageRun; ++i, address += values.row_stride) {
        raw_[pass][i] = 0;
        if (slot.exists() && keys.range.has(key + i))
          raw_[pass][i] = *reinterpret_cast<const uint32_t*>(address);
      }
    }
  }

  FP8_DEVICE void store(Shared& tile, Type type) const {
    with_fp8_type(type, [&]<Type kType>() {
      unrolled<kPasses * 4>([&](auto index) {
        constexpr int kPass = index / 4, kColumn = index % 4;
        const Vec128 wide =
            widen_column<Mma, kType, kColumn>([&](int key) { return raw_[kPass][key]; });
        if (unit(kPass) < kUnits) store128(tile.at(0, column(kPass) + kColumn, run(kPass)), wide);
      });
    });
  }

 private:
  static FP8_DEVICE uint32_t unit(int pass) { return pass * kThreads + threadIdx.x; }
  static FP8_DEVICE int column(int pass) { return unit(pass) / kLaneRuns % kColumnsX4 * 4; }
  static FP8_DEVICE int run(int pass) {
    return unit(pass) / (kLaneRuns * kColumnsX4) * kLaneRuns + unit(pass) % kLaneRuns;
  }

  uint32_t raw_[kPasses][kPageRun];
};

// The position and the scales of each key of a step. One that is not seen has position -1.
template <int kKeys>
struct alignas(16) KeyFactors {
  int position[kKeys];
  float of_key[kKeys], of_value[kKeys];

  class Source {
   public:
    FP8_DEVICE void load(const VisibleKeys& keys, int key, KeySlot slot) {
      position_ = -1, of_key_ = of_value_ = 0;
      if (!slot.exists() || !keys.range.has(key)) return;
      position_ = key;
      of_key_ = keys.job.k.scale.factor({slot.page, keys.head}, slot.row, 0, 1);
      of_value_ = keys.job.v.scale.factor({slot.page, keys.head}, slot.row, 0, 1);
    }

    FP8_DEVICE void scale_keys(float factor) { of_key_ *= factor; }
    FP8_DEVICE void leave_values_unscaled() { of_value_ = 1; }
    FP8_DEVICE bool is_seen() const { return position_ >= 0; }

    FP8_DEVICE void store(KeyFactors& factors, uint32_t key) const {
      if (key < kKeys)
        factors.position[key] = position_, factors.of_key[key] = of_key_,
        factors.of_value[key] = of_value_;
    }

   private:
    int position_;
    float of_key_, of_value_;
  };
};

}  // namespace fp8
