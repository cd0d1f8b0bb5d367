// The host side of the Hopper kernel: what it supports, its tensor maps and its launch.
#pragma once

#include <cstdio>
#include <typeinfo>
#include <vector>

#include "core/cost.h"
#include "hopper/gemm.h"

namespace fp8::hopper {

// Describes `matrix` to the copy engine, in boxes whose rows are swizzled over their own length.
inline const char* make_map(TensorMap& map, const Matrix& matrix, int rows, int columns,
                            Batch batch, int box_rows, int box_bytes) {
  static const auto encode = [] {
    void* function = nullptr;
    cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault);
    return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
  }();
  if (!encode) return "the driver lacks cuTensorMapEncodeTiled";
  const cuuint64_t bytes = size_of(matrix.type);
  const cuuint64_t sizes[] = {cuuint64_t(columns), cuuint64_t(rows),
                              cuuint64_t(matrix.inner_stride ? batch.inner : 1),
                              cuuint64_t(matrix.outer_stride ? batch.outer : 1)};
  const cuuint64_t strides[] = {matrix.row_stride * bytes, matrix.inner_stride * bytes,
                                matrix.outer_stride * bytes};
  const cuuint32_t box[] = {cuuint32_t(box_bytes / bytes), cuuint32_t(box_rows), 1, 1};
  const cuuint32_t steps[] = {1, 1, 1, 1};
  CUtensorMap encoded;
  const CUresult result =
      encode(&encoded, bytes == 1 ? CU_TENSOR_MAP_DATA_TYPE_UINT8 : CU_TENSOR_MAP_DATA_TYPE_UINT16,
             4, matrix.data, sizes, strides, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
             box_bytes == 128  ? CU_TENSOR_MAP_SWIZZLE_128B
             : box_bytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B
                               : CU_TENSOR_MAP_SWIZZLE_32B,
             CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  map = bit_cast<TensorMap>(encoded);
  return result == CUDA_SUCCESS ? nullptr : "the driver refused a tensor map";
}

template <class L>
struct TableEntry {
  static constexpr int kMaxCluster = 8;
  static constexpr Scaling kScaling =
      L::kPromotion == Promotion::scale ? Scaling::block : Scaling::row;
  // 16-bit wgmma sums in full fp32, so it needs no promotion.
  static constexpr bool kLossy = L::kPromotion == Promotion::none && is_fp8(L::kTypeY);

  static bool accepts(const Problem& problem) {
    return problem.a.type == L::kTypeA && problem.b.type == L::kTypeB &&
           covers(kScaling, problem.scaling()) && (problem.fast_accum || !kLossy);
  }

  // Of clusters. With groups, it is an upper bound.
  static TileGrid grid_of(const Problem& problem, const Config& config) {
    const int pair_m = config.multicast == Multicast::b ? 2 : 1,
              pair_n = config.multicast == Multicast::a ? 2 : 1;
    return TileGrid::cover(problem, L::kTileM * pair_m, L::kTileN * pair_n, 1, 1);
  }

  static bool supports(const Kernel&, const Problem& problem, const Config& config) {
    const int cluster = config.split_k * (config.multicast == Multicast::none ? 1 : 2);
    return problem.k > 0 && cluster <= kMaxCluster && L::has_slots_for(config.split_k) &&
           config.split_k <= ceil_div(problem.k, kStepK) &&
           (config.multicast != Multicast::b || problem.m > L::kTileM) &&
           (config.multicast != Multicast::a || problem.n > L::kTileN) &&
           grid_of(problem, config).blocks(problem) * cluster < INT32_MAX / 2;
  }

  static float estimate_us(const Kernel& kernel, const Problem& problem, const Config& config,
                           const Rates& rates, int units) {
    constexpr bool kScales = L::kPromotion == Promotion::scale;
    constexpr Overheads kOverheads = {
        .step = 110 + L::kRowsY * (kScales ? 2.4f : .7f) + 160 * is_half(L::kTypeY),
        .tile = 1400,
        .per_output = L::kSwapped || L::kTileN % 32 == 0 ? .16f : .22f,
        .exchange = .23f,
        .per_split = 320};
    // A cluster lies within one of eight groups of about 16 SMs, so large ones leave some idle.
    const int cluster = config.split_k * (config.multicast == Multicast::none ? 1 : 2);
    const int usable = cluster <= 2 ? units : units - units / 9 - 1;
    const int in_groups = 8 * (units / 8 * L::kResident / cluster) * cluster;
    const int slots =
        cluster <= 2 ? units * L::kResident : lesser(in_groups, usable * L::kResident);
    const float pairing = config.multicast == Multicast::a   ? 400
                          : config.multicast == Multicast::b ? 200
                                                             : 0;
    return model_us(kernel, problem, config, rates, usable, greater(slots, cluster), kOverheads) +
           pairing / rates.cycles_per_us;
  }

  static const char* prepare(Arguments& arguments, Maps& maps, const Problem& problem,
                             const Config& config, const Context& context) {
    const TileGrid grid = grid_of(problem, config);
    const int steps = ceil_div(problem.k, kStepK), band = lesser(config.tile_order, grid.tiles_m);
    arguments = {.problem = problem,
                 .clusters = uint32_t(grid.blocks(problem)),
                 .splits = config.split_k,
                 .split_steps = steps / config.split_k,
                 .longer_splits = steps % config.split_k,
                 .pair_m = config.multicast == Multicast::b ? 2 : 1,
                 .pair_n = config.multicast == Multicast::a ? 2 : 1,
                 .matrix_tiles = FastDivisor(grid.tiles_m * grid.tiles_n),
                 .band_tiles = FastDivisor(band * grid.tiles_n),
                 .band = FastDivisor(band),
                 .last_band = FastDivisor(greater(grid.tiles_m % band, 1))};
    if (config.split_k == 1) {
      arguments.clusters = lesser<uint32_t>(
          arguments.clusters, context.compute_units * L::kResident / arguments.pair());
    }
    arguments.plain_output = is_half(problem.out.type) && problem.out.rows_aligned(16) &&
                             problem.n % 8 == 0 && !problem.has_extras();
    arguments.has_scale_quads =
        problem.scale_a.rows_aligned(16) && !problem.scale_a.row_shift && steps % 4 == 0;
    const Batch batch = problem.groups ? Batch{1, problem.groups} : problem.batch;
    const int box_rows = arguments.pair_n == 1 ? lesser(problem.m, L::kTileM) : L::kTileM / 2;
    arguments.step_bytes = kStepK * (box_rows * arguments.pair_n * size_of(L::kTypeA) +
                                     L::kTileN * size_of(L::kTypeB));
    const char* error = make_map(maps.a, problem.a, problem.m, problem.k, batch, box_rows, 128);
    if (!error)
      error = make_map(maps.b, problem.b, problem.n, problem.k, batch, L::kTileN / arguments.pair_m,
                       128);
    if (!error && arguments.plain_output && !L::kSwapped) {
      error = make_map(maps.out, problem.out, problem.m, problem.n, batch, 16,
                       2 * Output<L>::kBoxColumns);
    }
    return error;
  }

  static const char* start(const Kernel&, const Problem& problem, const Config& config,
                           const Context& context) {
    // Encoding a map needs a current context, which a new thread does not have yet.
    if (auto error = describe(cudaSetDevice(context.device_index))) return error;
    typename Gemm<L>::Arguments whole;
    if (auto error = prepare(whole.item, whole.maps, problem, config, context)) return error;
    const int cluster = whole.item.cluster();
    return launch<Gemm<L>>(whole, whole.item.clusters * cluster, context, L::kThreads, cluster);
  }

  static const char* start_list(const Kernel&, const Problem* problems, int count,
                                const Context& context) {
    if (auto error = describe(cudaSetDevice(context.device_index))) return error;
    typename ListGemm<L>::Arguments list;
    uint32_t blocks = 0;
    for (int i = 0; i < count; ++i) {
      if (auto error = prepare(list.items[i], list.maps[i], problems[i], {}, context)) return error;
      list.items[i].first_block = blocks;
      blocks += list.items[i].clusters;
    }
    return launch<ListGemm<L>>(list, blocks, context, L::kThreads);
  }

  template <bool kIsList>
  static Kernel make() {
    // A step takes the longer of its multiplies and its shared-memory traffic.
    const float macs = L::kTileM * L::kTileN * kStepK, y_bytes = size_of(L::kTypeY);
    const float traffic =
        L::kGroups * L::kParts * kStepK * (64 + L::kWidth * y_bytes) + sizeof(typename L::Stage);
    const float cycles = greater(macs * y_bytes / 4096, traffic / 144) *
                         (kLossy                             ? .87f
                          : L::kPromotion == Promotion::none ? 1.35f
                          : L::kPromotion == Promotion::add  ? .93f
                                                             : 1.19f) *
                         (is_half(L::kTypeY) && L::kPromotion == Promotion::scale ? 1.3f : 1);
    Kernel kernel = {.symbol = typeid(L).name(),
                     .tile_m = L::kTileM,
                     .tile_n = L::kTileN,
                     .tile_k = kStepK,
                     .threads = L::kThreads,
                     .shared_bytes = L::kSharedBytes,
                     .resident_blocks = L::kResident,
                     .macs_per_cycle = macs / cycles,
                     .accepts = accepts,
                     .supports = supports,
                     .estimate_us = estimate_us,
                     .workspace_bytes = [](const Kernel&, const Problem&, const Config&, int) {
                       return size_t(0);
                     }};
    if constexpr (kIsList) {
      kernel.launch_list = start_list;
    } else {
      kernel.launch = start;
    }
    snprintf(kernel.name, sizeof(kernel.name), "%s_%dx%dx%d_n%ds%d_%s_%s_%s",
             kIsList       ? "list"
             : L::kSwapped ? "swapped"
                           : "hopper",
             L::kTileM, L::kTileN, kStepK, L::kWidth, L::kStages, name_of(L::kTypeA),
             name_of(L::kTypeB), kLossy ? "fast" : name_of(kScaling));
    return kernel;
  }
};

template <Promotion kPromotion, Type kA, Type kB, class... Shapes>
void add_kernels(std::vector<Kernel>& kernels) {
  (kernels.push_back(TableEntry<Layout<Shapes, kPromotion, kA, kB>>::template make<false>()), ...);
}

// One kernel serves every scaling of a list.
template <class... Shapes>
void add_list_kernels(std::vector<Kernel>& kernels) {
  using enum Type;
  (kernels.push_back(
       TableEntry<Layout<Shapes, Promotion::scale, e4m3fn, e4m3fn>>::template make<true>()),
   ...);
}

}  // namespace fp8::hopper
