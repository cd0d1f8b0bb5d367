// The host side of the Hopper kernel: what it supports, its arguments and its launch.
#pragma once

#include <cstdio>
#include <span>

#include "hopper/cost.h"
#include "hopper/gemm.h"
#include "hopper/tensor_map.h"

namespace fp8::hopper {

template <class L>
struct Launcher : Gemm<L> {
  using Entry = Gemm<L>;
  using Epilogue = typename L::Epilogue;
  using Params = typename L::Params;
  using Math = typename L::Math;
  static constexpr const char* kName = L::kIm2col           ? "hopper_im2col"
                                       : Math::kTransposesA ? "hopper_transposed_ab"
                                       : Math::kTransposesB ? "hopper_transposed_b"
                                       : L::kSwapped        ? "swapped"
                                                            : "hopper";
  static constexpr int kMaxCluster = 8;
  static constexpr bool kSplitsInCluster = true;
  static constexpr Scaling kScaling = L::kPromotion == Promotion::fine ? Scaling::fine128
                                      : L::kScales                     ? Scaling::block
                                                                       : Scaling::row;
  // 16-bit wgmma accumulates in full fp32, so it needs no promotion.
  static constexpr bool kLossy = L::kPromotion == Promotion::none && is_fp8(L::kTypeY);
  static constexpr Capabilities kCapabilities = [] {
    Capabilities all = loop_capabilities(kScaling) | Epilogue::kCapabilities |
                       TileScheduler::kCapabilities | Math::kCapabilities |
                       Addressing<Epilogue::kParts>::kCapabilities;
    all.supported.add(Feature::ragged_k);
    all.supported.add(Feature::k_groups, L::kTakesKGroups);
    if (!L::kScalesA) all.supported = all.supported - Features{Feature::float_scaled_a};
    all.supported.add(Feature::scaled_half_a, L::kScalesA);
    all.required.add(Feature::fast_accum, kLossy);
    all.required.add(Feature::im2col, L::kIm2col);
    // A box must start on 16 bytes, and a group may start at any row.
    if (Math::kTransposesA) all.supported = all.supported - Features{Feature::groups};
    return all;
  }();

  static void write_name(std::span<char> name, const char* kind) {
    snprintf(name.data(), name.size(), "%s_%dx%dx%d_n%ds%d_%s_%s_%s%s", kind, L::kTileM, L::kTileN,
             L::kTileK, L::kWidth, L::kStages, name_of(L::kTypeA), Math::kNameB,
             kLossy ? "fast" : loop_name(kScaling), Epilogue::kSuffix);
  }

  // wgmma gives the same bits whichever operand takes its 64-row side.
  static void write_summation(std::span<char> name) {
    snprintf(name.data(), name.size(), "%s_%s_%s_%s",
             L::kIsSkinny         ? "mma"
             : L::kIm2col         ? "wgmma_im2col"
             : Math::kTransposesA ? "wgmma_transposed"
                                  : "wgmma",
             name_of(L::kTypeA), name_of(L::kTypeB),
             L::kPromotion == Promotion::none ? "whole" : loop_name(kScaling));
  }

  static constexpr Traits kTraits = {.tile_m = L::kTileM,
                                     .least_tile_m = L::kSwapped ? L::kLeastWidth : L::kTileM,
                                     .tile_n = L::kTileN,
                                     .tile_k = L::kTileK,
                                     .warpgroups = L::kWarpgroups,
                                     .parts = L::kParts,
                                     .width = L::kWidth,
                                     .resident = L::kResident,
                                     .stages = L::kStages,
                                     .a_bits = width_of(L::kTypeA),
                                     .b_bits = Math::kBitsB,
                                     .promotion = L::kPromotion,
                                     .is_swapped = L::kSwapped,
                                     .has_group_scales = Math::kHasGroupScales,
                                     .is_skinny = L::kIsSkinny,
                                     .widest_paired = Consumer<L>::kWidestPaired};

  static float macs_per_cycle() { return 4096 / size_of(L::kTypeA); }

  static int64_t cluster_tiles(const Problem& problem, const Cluster& cluster, int height) {
    Problem bound = problem;
    bound.groups = lesser(problem.groups, problem.m);  // The cursor leaves no gaps for empty ones.
    return TileScheduler::count(bound, height * cluster.blocks_m, L::kTileN * cluster.blocks_n);
  }

  static int tap_steps(const Problem& problem) {
    return ceil_div(problem.im2col.channels.value, L::kTileK);
  }
  static int steps_of(const Problem& problem) {
    return L::kIm2col ? problem.im2col.window.taps() * tap_steps(problem)
                      : ceil_div(problem.k, L::kTileK);
  }

  static WideningArguments widening_of(const Problem& problem) {
    return WideningArguments::of(problem.b.values.type, Math::group_scales(problem), problem.k);
  }

  // Accumulators are rescaled in the first of a block's steps.
  static bool splits_at_blocks(const Problem& problem, const Config& config) {
    constexpr int kBlockSteps = ceil_div(kScaleBlock, L::kTileK);
    return kBlockSteps == 1 || config.split_k == 1 ||
           steps_of(problem) % (kBlockSteps * config.split_k) == 0;
  }

  static bool reaches_operands(const Problem& problem, const Config& config) {
    // A box spans at most 256 rows, and a gate's has the up rows between its own.
    if (problem.epilogue.interleaved && L::kTileN > 256) return false;
    if constexpr (Math::kHasGroupScales) {
      // Packing leaves a 4-bit b in rows that start on 8 bytes.
      if (!problem.b.values.rows_aligned(16)) return false;
      const Matrix scales = Math::group_scales(problem);
      // Packing does not widen 16-bit scales when a has MX scales.
      if (is_half(scales.type)) return false;
      if (widening_of(problem).decoding == Decoding::fp32_blocks &&
          !splits_at_blocks(problem, config))
        return false;
      const int64_t held = L::GroupScaleBuffers::kRowBytes / size_of(scales.type);
      if (scales.column_stride && held << scales.column_shift < L::kTileK) return false;
      // TMA fills in codes of 0, which the last group's scale could take beyond fp16's range.
      const bool scales_tail = !scales.column_stride || problem.k % (1 << scales.column_shift);
      if (L::kTypeA == Type::fp16 && problem.b.values.type == Type::int4 && problem.k % L::kTileK &&
          scales_tail)
        return false;
    }
    if constexpr (L::kIm2col) {
      // A group's last step would take the next group's channels.
      return has_im2col_map(problem.im2col.window) &&
             (problem.batch.inner == 1 || problem.im2col.channels.value % L::kTileK == 0);
    }
    return !problem.gather.rows || config.multicast != Multicast::a;
  }

  static size_t workspace_bytes(const Kernel&, const Problem&, const Config&, int) { return 0; }

  static bool supports(const Kernel&, const Problem& problem, const Config& config) {
    const Cluster cluster(config);
    return problem.k > 0 && cluster.blocks <= kMaxCluster && L::has_slots_for(config.split_k) &&
           config.split_k <= (problem.k_offsets.data ? 1 : steps_of(problem)) &&
           reaches_operands(problem, config) &&
           (config.multicast != Multicast::b || problem.m > kTraits.least_tile_m) &&
           (config.multicast != Multicast::a || problem.n > L::kTileN) &&
           cluster_tiles(problem, cluster, kTraits.least_tile_m) * cluster.blocks <
               TileScheduler::kMaxTiles / 2;
  }

  static float estimate_us(const Kernel&, const Problem& problem, const Config& config,
                           const Rates& rates, int units) {
    return modelled_us(kTraits, problem, config, steps_of(problem), rates, units);
  }

  // Groups are uneven, so most have one tile only if the average one half fills it.
  static bool reads_b_once(const Problem& problem, int rows_at_once) {
    if (problem.groups) return problem.m / problem.groups <= rows_at_once / 2;
    return problem.m <= rows_at_once && problem.batch.count() == 1;
  }

  static Shortcut shortcut_of(const Params& params) {
    const Epilogue& epilogue = params.epilogue;
    const bool only_scales = !L::kScales || L::Factors::are_ones(params);
    if constexpr (Epilogue::kParts > 1) {
      if (!epilogue.is_swiglu()) return Shortcut::none;
      if constexpr (ReducesRows<Epilogue>) {
        if (params.stages_out && only_scales && epilogue.gives_whole_1x128(params.scheduler.n))
          return Shortcut::swiglu_1x128;
      }
      return Shortcut::swiglu;
    } else if constexpr (L::kTakesAddend) {
      if (!params.stages_out || !epilogue.only_rounds()) return Shortcut::none;
      // A wide tile gains more by not reading a scale for each column.
      const bool has_one_scale = !L::kScales && L::kAcc > 64 && !params.scale_b.row_stride;
      return only_scales && !has_one_scale && !epilogue.bias.data && epilogue.out.type == Type::bf16
                 ? Shortcut::bf16
                 : Shortcut::rounds;
    }
    return Shortcut::none;
  }

  static const char* prepare(Params& params, Maps<L>& maps, const Problem& problem,
                             const Config& config, const Context& context) {
    const Matrix &a = problem.a.values, &b = problem.b.values, &out = problem.epilogue.out;
    const Matrix& addend = problem.epilogue.addend;
    const auto has_whole_vecs = [&](const Matrix& matrix) {
      return matrix.rows_aligned(16) && problem.out_columns() * size_of(matrix.type) % 16 == 0;
    };
    const Cluster cluster(config);
    const int steps = steps_of(problem);
    const int height =
        L::kIsFlexible ? tile_height(kTraits, problem, config, context.compute_units) : L::kTileM;
    params = {TileArguments<Epilogue>::of(problem, height * cluster.blocks_m,
                                          L::kTileN * cluster.blocks_n, config.tile_order)};
    params.tile_m = height;
    params.k_split = KSplit::of(steps, config.split_k);
    params.blocks_m = cluster.blocks_m, params.blocks_n = cluster.blocks_n;
    params.clusters = cluster_tiles(problem, cluster, height);
    if (config.split_k == 1 && !L::kGathersInStages) {
      params.clusters = lesser<uint32_t>(params.clusters,
                                         context.compute_units * L::kResident / params.multicast());
    }
    params.mask_a = BatchMask::of(a), params.mask_b = BatchMask::of(b);
    params.mask_out = BatchMask::of(out);
    params.reads_b_once = reads_b_once(problem, height * cluster.blocks_m);
    params.copies_scales_x4 =
        problem.a.scale.rows_aligned(16) && !problem.a.scale.row_shift && steps % 4 == 0;
    params.copies_scales_b_x4 = problem.b.scale.rows_aligned(16) && steps % 4 == 0;
    params.stages_out = Staging<L>::takes(out.type) && has_whole_vecs(out);
    params.stages_addend = addend.data && is_half(addend.type) && has_whole_vecs(addend);
    params.shortcut = shortcut_of(params);
    if constexpr (L::kTakesKGroups) params.k_offsets = problem.k_offsets;
    if constexpr (L::kWidensAny) params.widening = widening_of(problem);
    if constexpr (L::kGathersA) {
      params.gather = {static_cast<const char*>(a.data), uint32_t(a.row_stride * size_of(a.type)),
                       uint32_t(problem.k * size_of(a.type))};
    }
    if constexpr (L::kIm2col) {
      const auto& [window, channels, added] = problem.im2col;
      params.im2col = {window, FastDivisor(problem.m / window.images),
                       FastDivisor(tap_steps(problem)), int(channels.value)};
    }
    return make_maps(params, maps, problem, context);
  }

  static const char* make_maps(Params& params, Maps<L>& maps, const Problem& problem,
                               const Context& context) {
    const Matrix &a = problem.a.values, &b = problem.b.values;
    const int rows_a = params.blocks_n > 1  ? Producer<L>::SourceA::box_rows(true, params.tile_m)
                       : Math::kTransposesA ? L::kTileM
                                            : lesser(problem.m, params.tile_m);
    const int rows_b = Producer<L>::SourceB::box_rows(params.blocks_m > 1);
    params.step_bytes =
        L::kTileK * rows_a * params.blocks_n * size_of(L::kTypeA) + sizeof(typename L::BoxesB);
    const Batch batch = problem.groups ? Batch{1, problem.groups} : problem.batch;
    // Encoding a map needs a current context, which a new thread does not have yet.
    if (auto error = describe(cudaSetDevice(context.device_index))) return error;
    const int channels = problem.batch.inner * problem.im2col.channels.value;
    const auto transposed = [&](TensorMap& map, const Matrix& operand, int width) {
      return make_transposed_map(map, operand, width, problem.k, batch, L::kTileK,
                                 problem.k_offsets.data);
    };
    if (auto error =
            L::kIm2col ? make_im2col_map(maps.a, a, problem.im2col.window, channels, rows_a)
            : Math::kTransposesA ? transposed(maps.a, a, problem.m)
                                 : make_map(maps.a, a, problem.m, problem.k, batch, rows_a, 128))
      return error;
    if (auto error = Math::kTransposesB
                         ? transposed(maps.b, b, problem.n)
                         : make_map(maps.b, b, problem.n, problem.k, batch, rows_b,
                                    L::BoxesB::kRowBytes, problem.epilogue.interleaved ? 2 : 1))
      return error;
    if constexpr (!L::kSwapped) {
      const auto staged = [&](TensorMap& map, const Matrix& matrix) {
        return make_map(map, matrix, problem.m, problem.out_columns(), batch, L::kWarpRows,
                        Staging<L>::box_bytes(size_of(matrix.type)));
      };
      if constexpr (L::kTakesAddend) {
        if (auto error =
                params.stages_addend ? staged(maps.addend, problem.epilogue.addend) : nullptr)
          return error;
      }
      if (params.stages_out) return staged(maps.out, problem.epilogue.out);
    }
    return nullptr;
  }

  static const char* start(const Kernel&, const Problem& problem, const Config& config,
                           const Context& context) {
    return start_after(0, problem, config, context);
  }

  // For a part of a product, whose offsets count from so many rows before its first.
  static const char* start_after(int rows_before, const Problem& problem, const Config& config,
                                 const Context& context) {
    typename Entry::Arguments arguments;
    if (auto error = prepare(arguments.params, arguments.maps, problem, config, context))
      return error;
    arguments.params.rows_before = rows_before;
    const int cluster = arguments.params.cluster();
    return launch<Entry>(arguments, arguments.params.clusters * cluster, context, L::kBlockThreads,
                         cluster);
  }
};

// One problem of a list.
template <class L>
struct ListItem : L::Params {
  static constexpr size_t kMaxArgumentBytes = 32764;

  Maps<L> maps;

  const char* prepare(const Problem& problem, const Context& context, int64_t& blocks) {
    const char* error = Launcher<L>::prepare(*this, maps, problem, {}, context);
    blocks += this->clusters;
    return error;
  }

  FP8_DEVICE void run() const { Gemm<L>::run(*this, maps); }
};

}  // namespace fp8::hopper
