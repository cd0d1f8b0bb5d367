// Cast kernels. Whole, aligned, finite octets take a vector path, and all else the definition.
#pragma once

#include "hip/patch.h"

namespace fp8 {

struct CastArguments {
  Cast cast;
  PatchGrid grid;
  bool vectors;
};

FP8_DEVICE void cast_one_by_one(const Cast& cast, BatchIndex batch, const Place& place) {
#pragma unroll 1
  for (int64_t column = place.column; column < place.column + place.count; ++column) {
    cast.convert(batch, place.row, column, cast.scale.factor(batch, place.row, column, 1));
  }
}

// `Path` is the vector path: it loads an octet, then converts it or declines.
template <class Family, class Path>
struct CastKernel {
  using Arch = Family;
  using Arguments = CastArguments;
  static constexpr int kThreads = 256, kResident = 4, kSharedBytes = 0;

  static FP8_DEVICE void run(const Arguments& arguments) {
    const Cast& cast = arguments.cast;
    const PatchGrid& grid = arguments.grid;
    const Patch patch = grid.locate(cast, grid.own_patch());
    const auto place_of = [&](int i) { return patch.place(grid.member() + i * grid.team()); };
    await_previous_kernel();

    uint32_t done = 0;
    if (arguments.vectors) {
      typename Path::Loaded loaded[kThreadOctets];
      float factors[kThreadOctets];
#pragma unroll
      for (int i = 0; i < kThreadOctets; ++i) {
        const Place place = place_of(i);
        if (place.count < kOctet) continue;
        loaded[i] = Path::load(cast.in.address(patch.batch, place.row, place.column));
        factors[i] = cast.scale.factor(patch.batch, place.row, place.column, 1);
      }
#pragma unroll
      for (int i = 0; i < kThreadOctets; ++i) {
        const Place place = place_of(i);
        if (place.count < kOctet) continue;
        const int64_t index = cast.out.index(patch.batch, place.row, 0) + place.column;
        done |= Path::convert(cast, index, loaded[i], factors[i]) << i;
      }
    }
    if (done == (1 << kThreadOctets) - 1) return;
#pragma unroll 1
    for (int i = 0; i < kThreadOctets; ++i) {
      if (!(done >> i & 1)) cast_one_by_one(cast, patch.batch, place_of(i));
    }
  }
};

template <class Arch, Type kFrom, bool kStochastic>
struct Narrow {
  using Loaded = Octet<kFrom>;
  static FP8_DEVICE Loaded load(const char* address) { return Loaded::load(address); }

  static FP8_DEVICE bool convert(const Cast& cast, int64_t index, const Loaded& octet, float scale) {
    const Divisor divisor(scale);
    if (!divisor.is_exact_up_to(octet.amax_bits())) return false;
    store_narrowed<Arch, kStochastic>(cast, index, octet.values(), divisor);
    return true;
  }
};

// From FP8 to any type.
template <class Arch>
struct Widen {
  using Loaded = HalfChunk;
  static FP8_DEVICE Loaded load(const char* address) {
    return *reinterpret_cast<const HalfChunk*>(address);
  }

  template <Type kType>
  static FP8_DEVICE Octet<Type::fp32> decode_octet(const HalfChunk& codes) {
    struct Pairs {
      Float2 pair[4];
    };
    return bit_cast<Octet<Type::fp32>>(Pairs{{Arch::template to_fp32<kType, false>(codes.word[0]),
                                              Arch::template to_fp32<kType, true>(codes.word[0]),
                                              Arch::template to_fp32<kType, false>(codes.word[1]),
                                              Arch::template to_fp32<kType, true>(codes.word[1])}});
  }

  static FP8_DEVICE bool convert(const Cast& cast, int64_t index, const Loaded& codes, float scale) {
    const Type from = cast.in.type, to = cast.out.type;
    const auto octet = from == Type::e4m3fn     ? decode_octet<Type::e4m3fn>(codes)
                       : from == Type::e5m2     ? decode_octet<Type::e5m2>(codes)
                       : from == Type::e4m3fnuz ? decode_octet<Type::e4m3fnuz>(codes)
                                                : decode_octet<Type::e5m2fnuz>(codes);
    if (octet.amax_bits() >= kInfinityBits) return false;
    Values x = octet.values();
#pragma unroll
    for (int i = 0; i < kOctet; ++i) x.value[i] *= scale;

    char* out = static_cast<char*>(cast.out.data) + index * size_of(to);
    if (is_fp8(to)) {
      *reinterpret_cast<HalfChunk*>(out) = encode_octet<Arch>(cast, x, nullptr);
    } else if (to == Type::fp32) {
      const auto floats = bit_cast<Octet<Type::fp32>>(x);
      store_chunk(out, floats.chunk[0]);
      store_chunk(out + sizeof(Chunk), floats.chunk[1]);
    } else {
      Chunk halves;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float low = x.value[2 * i], high = x.value[2 * i + 1];
        halves.word[i] = to == Type::bf16 ? pack_bf16(low, high) : pack_fp16(low, high);
      }
      store_chunk(out, halves);
    }
    return true;
  }
};

// Calls `body.operator()<type, stochastic>()` for a cast from a wide type.
template <class Body>
const char* with_wide_input(const Cast& cast, Body body) {
  const auto with_rounding = [&]<Type kType>() {
    return cast.seed ? body.template operator()<kType, true>()
                     : body.template operator()<kType, false>();
  };
  return cast.in.type == Type::bf16   ? with_rounding.template operator()<Type::bf16>()
         : cast.in.type == Type::fp16 ? with_rounding.template operator()<Type::fp16>()
                                      : with_rounding.template operator()<Type::fp32>();
}

template <class Arch>
const char* start_cast(const Cast& cast, const Context& context) {
  CastArguments arguments = {.cast = cast};
  if (!arguments.grid.cover_rows(cast)) return kTooManyElements;
  const uint32_t blocks = arguments.grid.blocks();
  arguments.vectors = moves_octets(cast) && !cast.scale.varies_by_column();
  if (is_fp8(cast.in.type)) {
    arguments.vectors &= !cast.seed;
    return launch<CastKernel<Arch, Widen<Arch>>>(arguments, blocks, context);
  }
  return with_wide_input(cast, [&]<Type kType, bool kStochastic>() {
    return launch<CastKernel<Arch, Narrow<Arch, kType, kStochastic>>>(arguments, blocks, context);
  });
}

}  // namespace fp8
