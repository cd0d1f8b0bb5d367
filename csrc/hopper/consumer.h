// The Hopper main loop, as one of the warps that multiply sees it.
#pragma once

#include "hip/arch/nvidia.h"
#include "hip/operand.h"
#include "hopper/layout.h"
#include "hopper/wgmma.h"

namespace fp8::hopper {

template <class L>
class Consumer {
  static constexpr bool kWidens = is_half(L::kTypeY);
  static constexpr int kMultiplies = 4 * size_of(L::kTypeY);  // In one step.
  static constexpr int kPartSums = L::kWidth / 2;
  using Sums = typename L::Sums;

 public:
  FP8_DEVICE Consumer(int warp, int lane, int pair, int rank)
      : warp_(warp), lane_(lane), releases_(lane < pair), release_to_(rank ^ lane) {}

  FP8_DEVICE void sum_tile(StepRange steps, Sums& sums) {
#pragma unroll
    for (int i = 0; i < L::kSums; ++i) sums[i] = 0;
    if constexpr (L::kPromotion == Promotion::none && !kWidens) {
      sum_unbroken(steps.end - steps.first, sums);
    } else {
#pragma unroll 1
      for (int left = steps.end - steps.first; left > 0; --left) sum_step(sums);
    }
  }

 private:
  // This warpgroup's x for one step: a descriptor, or fragments in registers.
  struct SharedX {
    uint64_t descriptor;
    FP8_DEVICE uint64_t operator[](int i) const { return descriptor + 2 * i; }
  };
  struct RegisterX {
    Chunk fragment[kMultiplies];
    FP8_DEVICE const Chunk& operator[](int i) const { return fragment[i]; }
  };

  FP8_DEVICE auto read_x() const {
    auto& stage = L::shared().stages[ring_.stage];
    const char* tile = L::kSwapped ? stage.b[0] : stage.a[0];
    if constexpr (kWidens) {
      const int row = warp_ * 16 + lane_ / 4;
      RegisterX x;
#pragma unroll
      for (int i = 0; i < kMultiplies; ++i) {
        const char* codes = tile + row * 128 + (i ^ row % 8) * 16 + lane_ % 4 * 2;
#pragma unroll
        for (int w = 0; w < 4; ++w) {
          const uint32_t pair = *reinterpret_cast<const uint16_t*>(codes + w % 2 * 1024 + w / 2 * 8);
          x.fragment[i].word[w] = widen_pair<Nvidia, L::kTypeX, L::kTypeY, false>(pair);
        }
      }
      return x;
    } else if constexpr (L::kRegisters) {
      RegisterX x;
#pragma unroll
      for (int i = 0; i < kMultiplies; ++i) {
        const int chunk = (2 * i + lane_ / 16) ^ lane_ % 8;
        x.fragment[i] = load_matrices(shared_address(tile) + (warp_ * 16 + lane_ % 16) * 128 + chunk * 16);
      }
      return x;
    } else {
      return SharedX{tile_descriptor(shared_address(tile) + warp_ / 4 * 64 * 128)};
    }
  }

  template <class X>
  FP8_DEVICE void issue(float (&sums)[kPartSums], const X& x, int part, bool add) const {
    auto& stage = L::shared().stages[ring_.stage];
    const uint64_t y = tile_descriptor(shared_address(L::kSwapped ? stage.a[0] : stage.b[0]));
    pin(sums);
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < kMultiplies; ++i) {
      const int offset = (i / 4 * L::kRowsY + part * L::kWidth) * 128 + i % 4 * 32;
      Wgmma<L::kWidth>::template multiply<L::kTypeX, L::kTypeY>(sums, x[i], y + (offset >> 4), add || i > 0);
    }
    wgmma_commit();
  }

  // Both blocks of a pair write to this stage, so both are told.
  FP8_DEVICE void release(int stage) const {
    if (releases_) L::shared().empty[stage].arrive_in_block(release_to_);
  }

  // Without promotion, a step's multiplies are issued before the last step's have ended.
  FP8_DEVICE void sum_unbroken(int steps, Sums& sums) {
    static_assert(L::kParts == 1);
    int previous = -1;
#pragma unroll 1
    for (; steps > 0; --steps, ring_.advance()) {
      L::shared().full[ring_.stage].wait(ring_.parity);
      issue(sums.part[0], read_x(), 0, true);
      wgmma_wait<1>();
      if (previous >= 0) release(previous);
      previous = ring_.stage;
    }
    wgmma_wait<0>();
    pin(sums.part[0]);
    if (previous >= 0) release(previous);
  }

  // The block scales of one part. They are read while its multiplies run.
  struct PartScales {
    // An aligned part of b has one scale.
    static constexpr bool kOneY = !L::kSwapped && kScaleBlock % L::kWidth == 0;
    static constexpr int kCountY = L::kSwapped ? L::kWidth / 4 : kOneY ? 1 : L::kWidth / L::kScaleColumns;
    float x[2], y[kCountY];

    FP8_DEVICE void read(const typename L::StageScales& scales, int part, int warp, int lane) {
#pragma unroll
      for (int h = 0; h < 2; ++h) x[h] = L::kSwapped ? scales.b[warp] : scales.a[warp * 16 + lane / 4 + 8 * h];
#pragma unroll
      for (int j = 0; j < kCountY; ++j) {
        y[j] = L::kSwapped ? scales.a[part * L::kWidth + j / 2 * 8 + lane % 4 * 2 + j % 2]
                           : scales.b[part * L::kWidth / L::kScaleColumns + j];
      }
    }

    FP8_DEVICE float of_sum(int i) const {
      return x[i / 2 % 2] * y[L::kSwapped ? i / 4 * 2 + i % 2 : kOneY ? 0 : i / 8];
    }
  };

  // While this warpgroup promotes, the matrix unit works for the other one.
  FP8_DEVICE void sum_step(Sums& sums) {
    L::shared().full[ring_.stage].wait(ring_.parity);
    const auto x = read_x();
#pragma unroll
    for (int part = 0; part < L::kParts; ++part) {
      constexpr bool kPromotes = L::kPromotion != Promotion::none;
      float fresh[kPartSums];
      float (&target)[kPartSums] = kPromotes ? fresh : sums.part[part];
      issue(target, x, part, !kPromotes);
      PartScales scales;
      if constexpr (L::kPromotion == Promotion::scale) {
        scales.read(L::shared().scales[ring_.stage], part, warp_, lane_);
        wave_barrier();  // Every lane has read before one releases the stage.
      }
      wgmma_wait<0>();
      pin(target);
      if (part == L::kParts - 1) release(ring_.stage);
#pragma unroll
      for (int i = 0; i < (kPromotes ? kPartSums : 0); ++i) {
        sums.part[part][i] += L::kPromotion == Promotion::scale ? fresh[i] * scales.of_sum(i) : fresh[i];
      }
    }
    ring_.advance();
  }

  int warp_, lane_;
  bool releases_;
  uint32_t release_to_;
  Ring<L::kStages> ring_;
};

}  // namespace fp8::hopper
