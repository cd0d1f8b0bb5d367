// A warp's accumulators as a register tile. It stores its own results, and waits for no other warp.
#pragma once

#include "hip/arch/nvidia.h"
#include "hip/tile/vector_tile.h"
#include "hopper/staging.h"

namespace fp8::hopper {

template <class L>
struct WgmmaLayout {
  static constexpr int kParts = L::Epilogue::kParts, kOutputs = L::kAcc / kParts;
  static constexpr int kRows = L::kSwapped ? kOutputs / 2 : 2;
  static constexpr int kWidth = 2, kRowLanes = 4, kLaneStride = 1;  // Unless it is swapped.

  static FP8_INLINE constexpr int row_index(uint32_t i) {
    return L::kSwapped ? i / 4 * 2 + i % 2 : i / 2 % 2;
  }
  static FP8_INLINE constexpr int row_offset(uint32_t r) {
    return L::kSwapped ? r / 2 * 8 + r % 2 : r * 8;
  }
  static FP8_INLINE constexpr int column_offset(uint32_t i) {
    return L::kSwapped ? i / 2 % 2 * 8 : i / 4 * 8 + i % 2;
  }
};

template <class L>
class WarpTile : public RegisterTile<WgmmaLayout<L>> {
  using Base = RegisterTile<WgmmaLayout<L>>;
  using Buffer = Staging<L>;
  // One stmatrix moves a fragment of 16x16, which is eight values of each lane.
  static constexpr int kFragments = Base::kOutputs / 8, kStaged = kFragments / L::kStrips;

 public:
  using Base::value, Base::tile, Base::row, Base::column, Base::out_columns;

  FP8_DEVICE WarpTile(const typename L::Params& params, const Tile& own,
                      typename L::Accumulators& acc, int warp, int lane)
      : params_(params), warp_(warp), lane_(lane) {
    const int x = warp * 16 + lane / 4, y = lane % 4 * 2;
    tile = own, out_columns = uint32_t(params.scheduler.n) / L::Epilogue::kParts;
    row = L::kSwapped ? y : x, column = L::kSwapped ? x : y;
#pragma unroll
    for (int i = 0; i < L::kAcc; ++i) value[i] = bit_cast<float>(acc[i]);
  }

  FP8_DEVICE void finish(const typename L::Factors& factors) {
    if (!Buffer::has_rows(tile, warp_)) return;
    if constexpr (L::Epilogue::kSumsIntegers) {
      if (params_.epilogue.stores_int32) return store_general(params_.epilogue.out);
#pragma unroll
      for (float& each : value) each = bit_cast<int>(each);
    }
    if constexpr (Base::Layout::kParts > 1 && !L::kSwapped) return finish_gated(factors);
    // Where a store joins the other passes, the compiler moves every value to other registers. And
    // a jump over a pass misses the instruction cache, which takes longer than most passes do.
    constexpr bool kHasShortcuts = L::kTakesAddend;
    if constexpr (kHasShortcuts && L::kStrips == 1) {
      if (__builtin_expect(params_.shortcut == Shortcut::bf16, true)) {
        if constexpr (!L::kScales) factors.scale_floats(*this);
        stage_half<Type::bf16>(0);
        return release<2>(params_.epilogue.out, 0);
      }
    }
    scale(factors);
    factors.add_bias(params_.epilogue, *this);
    if constexpr (kHasShortcuts) {
      // A tile of several strips takes this way for bf16 too.
      if (__builtin_expect(params_.shortcut != Shortcut::none, true))
        return store_half(params_.epilogue.out);
    }
    params_.epilogue.finish(*this, factors.constant);
  }

  FP8_DEVICE void add(const Matrix& addend, float beta) {
    if (!params_.stages_addend) return add_general(addend, beta);
    addend.type == Type::bf16 ? add_staged<Type::bf16>(addend, beta)
                              : add_staged<Type::fp16>(addend, beta);
    wave_barrier();
  }

  FP8_DEVICE void store(const Matrix& out) const {
    if (!params_.stages_out) return store_general(out);
    if (is_half(out.type)) return store_half(out);
    out.type == Type::e4m3fn ? store_fp8<Type::e4m3fn>(out) : store_fp8<Type::e5m2>(out);
  }

  // The same values, in a tile that has each row in the lanes of one warp.
  FP8_DEVICE decltype(auto) by_rows() {
    if constexpr (L::kGathersRows) {
      return gather_rows();
    } else {
      return (*this);
    }
  }

 private:
  // With no branch between them, the scaling overlaps the activation, which waits for the SFU.
  FP8_DEVICE void finish_gated(const typename L::Factors& factors) {
    const auto& epilogue = params_.epilogue;
    if constexpr (ReducesRows<typename L::Epilogue>) {
      if (params_.shortcut == Shortcut::swiglu_1x128) {
        if constexpr (!L::kScales) factors.scale_floats(*this);
        epilogue.activate_and_multiply(Activation::silu, *this);
        epilogue.template quantize<kScaleBlock>(*this);
        return store_fp8<Type::e4m3fn>(epilogue.out);
      }
    }
    if (__builtin_expect(params_.shortcut == Shortcut::swiglu, true)) {
      factors.scale_floats(*this);
      epilogue.activate_and_multiply(Activation::silu, *this);
    } else {
      scale(factors);
      factors.add_bias(epilogue, *this);
      epilogue.gate(*this);
    }
    epilogue.store_gated(*this);
  }

  // Reading a scale for each row of y takes longer than the arithmetic, so it is done only if
  // needed. A pass that always ran would write to other registers, which a large tile lacks.
  FP8_DEVICE void scale(const typename L::Factors& factors) {
    if constexpr (L::kSwapped && L::kAcc <= 64) return factors.scale_floats(*this);
    const Matrix& of_y = L::kSwapped ? params_.scale_a : params_.scale_b;
    const bool varies = of_y.row_stride && !of_y.column_stride;
    if (varies) factors.scale_floats(*this);
    // Not an else: the compiler would merge the two, and hold a factor for every value.
    constexpr int kParts = L::kSwapped ? L::Epilogue::kParts : 1;
    const float whole = L::kSwapped ? factors.row[0] : factors.column[0];
    float of_x[kParts][2];
    bool are_ones = true;
#pragma unroll
    for (int i = 0; i < 2 * kParts; ++i) {
      const float own = L::kSwapped ? factors.column[i / 2 * L::kOutColumns + column + i % 2 * 8]
                                    : factors.row[row + i * 8];
      of_x[i / 2][i % 2] = varies ? 1 : own * whole;
      are_ones &= of_x[i / 2][i % 2] == 1;
    }
    if (are_ones) return;
#pragma unroll
    for (int i = 0; i < L::kAcc; ++i) value[i] *= of_x[i / (L::kAcc / kParts)][i / 2 % 2];
  }

  // The lane's row of one of the buffer's fragments, for ldmatrix and stmatrix.
  FP8_DEVICE uint32_t fragment_address(int fragment) const {
    const uint32_t lane = lane_;
    return shared_address(Buffer::of(warp_)) +
           (L::kSwapped ? (fragment * 32 + lane) * uint32_t(sizeof(Vec128))
                        : Buffer::template offset<2>(lane % 16, fragment * 2 + lane / 16));
  }

  // The rows whose fragments start with this one.
  FP8_DEVICE Tile strip_at(int fragment) const {
    Tile strip = tile;
    strip.row += L::kSwapped ? fragment * 16 : 0;
    return strip;
  }

  // The first rows were staged during the main loop.
  template <Type kType>
  FP8_DEVICE void add_staged(const Matrix& addend, float beta) {
    constexpr int kHeld = L::kSwapped ? L::kAddendRows / 16 : kFragments;
#pragma unroll
    for (int fragment = 0; fragment < kFragments; ++fragment) {
      if (fragment > 0 && fragment % kHeld == 0) {
        wave_barrier();
        Buffer::copy_addend(addend, strip_at(fragment), out_columns, warp_, lane_);
        wait_for_copies();
        wave_barrier();
      }
      const auto packed = bit_cast<Packed<kType, 8>>(
          load_matrices<L::kSwapped>(fragment_address(fragment % kHeld)));
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        // Or the compiler would share these between the types, and hold the whole addend at once.
        value[fragment * 8 + i] = opaque_float(value[fragment * 8 + i] + beta * packed[i]);
      }
    }
  }

  // Any type and strides. A rolled loop cannot index registers, so it loads into the staging
  // buffer, which holds half of a strip in fp32.
  FP8_DEVICE void add_general(const Matrix& addend, float beta) {
    constexpr int kHalf = 4 * kStaged, kAtOnce = std::gcd(kHalf, 8);
    static_assert(kHalf * 32 * sizeof(float) <= L::kStagingBytes);
    float* staged = reinterpret_cast<float*>(Buffer::of(warp_)) + lane_;
#pragma unroll
    for (int first = 0; first < Base::kOutputs; first += kHalf) {
#pragma unroll 1
      for (int done = 0; done < kHalf; done += kAtOnce) {
        float loaded[kAtOnce];
        this->load_strided(addend, first + done, loaded);
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i) staged[(done + i) * 32] = loaded[i];
      }
#pragma unroll
      for (int i = 0; i < kHalf; ++i) value[first + i] += beta * staged[i * 32];
    }
    wave_barrier();
  }

  template <Type kType>
  FP8_DEVICE void stage_half(int first) const {
#pragma unroll
    for (int fragment = first; fragment < first + kStaged; ++fragment) {
      const auto packed = Packed<kType, 8>::template round<Nvidia>(value + fragment * 8);
      store_matrices<L::kSwapped>(fragment_address(fragment - first), bit_cast<Vec128>(packed));
    }
  }

  FP8_DEVICE void store_half(const Matrix& out) const {
#pragma unroll
    for (int first = 0; first < kFragments; first += kStaged) {
      out.type == Type::bf16 ? stage_half<Type::bf16>(first) : stage_half<Type::fp16>(first);
      release<2>(out, first);
    }
  }

  template <Type kType>
  FP8_DEVICE void store_fp8(const Matrix& out) const {
    using Layout = typename Base::Layout;
    char* buffer = Buffer::of(warp_);
    const uint32_t x = uint32_t(lane_) / 4, y = uint32_t(lane_) % 4 * 2;
#pragma unroll
    for (int fragment = 0; fragment < kFragments; fragment += kStaged) {
#pragma unroll
      for (int i = 0; i < 8 * kStaged; i += 2) {
        const float* own = value + fragment * 8 + i;
        const uint16_t pair = Nvidia::pair_from_fp32<kType>(own[0], own[1]);
        const int down = Layout::row_offset(Layout::row_index(i)),
                  across = Layout::column_offset(i);
        if constexpr (L::kSwapped) {
          char* first = buffer + Buffer::template offset<1>(y + down, 0) + x + across;
          first[0] = pair, first[sizeof(Vec128)] = pair >> 8;
        } else {
          char* vec = buffer + Buffer::template offset<1>(x + down, across / 16);
          *reinterpret_cast<uint16_t*>(vec + across % 16 + y) = pair;
        }
      }
      release<1>(out, fragment);
    }
  }

  template <int kElementBytes>
  FP8_DEVICE void release(const Matrix& out, int fragment) const {
    if (__builtin_expect(Buffer::stores_by_tma(params_, tile, warp_), true))
      return fence_async_proxy();
    wave_barrier();
    Buffer::template store_strip<kElementBytes>(out, strip_at(fragment), out_columns, warp_, lane_);
    if (L::kStrips > 1) wave_barrier();
  }

  // Transposes a fragment at a time, so that each lane has four columns of a row.
  FP8_DEVICE void store_general(const Matrix& out) const {
    using Rows = float[16][20];
    static_assert(sizeof(Rows) <= L::kStagingBytes);
    Rows& rows = *reinterpret_cast<Rows*>(Buffer::of(warp_));
#pragma unroll 1
    for (int fragment = 0; fragment < kFragments; ++fragment) {
      with_constant<kFragments>(fragment, [&](int constant) {
#pragma unroll
        for (int i = 0; i < 8; ++i)
          rows[this->row_of(i) % 16u][this->column_of(i) % 16u] = value[constant * 8 + i];
      });
      wave_barrier();
      const int top = tile.row + 16 * (L::kSwapped ? fragment : warp_);
      const int left = uint32_t(tile.column) / L::Epilogue::kParts +
                       16 * (L::kSwapped ? warp_ : fragment) + lane_ % 4 * 4;
#pragma unroll 1
      for (int down = lane_ / 4; down < 16; down += 8) {
        if (top + down >= tile.row_end || left >= out_columns) continue;
        auto x = bit_cast<Float4>(load128(&rows[down][lane_ % 4 * 4]));
        store_any<Nvidia>(out, out.address(tile.batch, top + down, left), out_columns - left,
                          x.value);
      }
      wave_barrier();
    }
  }

  FP8_DEVICE auto gather_rows() const {
    using Layout = RowLayout<Nvidia, 1, L::kTileM, L::kOutColumns, 32 * L::kWarps>;
    char* buffer = L::kGathersInStages ? shared_memory : Buffer::of(0);
    auto& rows = *reinterpret_cast<typename L::GatheredRows*>(buffer);
    if constexpr (L::kGathersInStages) named_barrier<kConsumerBarrier, 32 * L::kWarps>();
#pragma unroll
    for (int i = 0; i < Base::kOutputs; ++i) rows[this->row_of(i)][this->column_of(i)] = value[i];
    named_barrier<kConsumerBarrier, 32 * L::kWarps>();

    const int thread = warp_ * 32 + lane_;
    VectorTile<Layout> gathered = {
        {tile, out_columns, Layout::first_row(thread), Layout::first_column(thread)}};
    gathered.tile.column = uint32_t(tile.column) / L::Epilogue::kParts;
#pragma unroll
    for (int i = 0; i < Layout::kOutputs; i += 4) {
      const auto packed = Packed<Type::fp32, 4>::load(&rows[gathered.row_of(i)][gathered.column]);
#pragma unroll
      for (int j = 0; j < 4; ++j) gathered.value[i + j] = packed[j];
    }
    return gathered;
  }

  const typename L::Params& params_;
  int warp_, lane_;
};

}  // namespace fp8::hopper
