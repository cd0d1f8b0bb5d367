// Encodes TMA's tensor maps on the host.
#pragma once

#include <algorithm>

#include "hopper/async.h"

namespace fp8::hopper {

// Calls one of the driver's two encoders, which is looked up once.
template <class Function, class... Description>
const char* encode(const char* name, TensorMap& map, Type type, int box_bytes,
                   Description... description) {
  static const auto function = [&] {
    void* found = nullptr;
    cudaGetDriverEntryPointByVersion(name, &found, 12000, cudaEnableDefault);
    return reinterpret_cast<Function*>(found);
  }();
  if (!function) return "the driver cannot encode tensor maps";
  CUtensorMap encoded;
  const CUresult result = function(
      &encoded, size_of(type) == 1 ? CU_TENSOR_MAP_DATA_TYPE_UINT8 : CU_TENSOR_MAP_DATA_TYPE_UINT16,
      description..., CU_TENSOR_MAP_INTERLEAVE_NONE,
      box_bytes == 128  ? CU_TENSOR_MAP_SWIZZLE_128B
      : box_bytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B
      : box_bytes == 32 ? CU_TENSOR_MAP_SWIZZLE_32B
                        : CU_TENSOR_MAP_SWIZZLE_NONE,
      CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  map = bit_cast<TensorMap>(encoded);
  return result == CUDA_SUCCESS ? nullptr : "the driver refused a tensor map";
}

// Describes `matrix` to TMA, in boxes whose rows are swizzled over their own length. A box takes
// every `row_step`-th row.
inline const char* make_map(TensorMap& map, const Matrix& matrix, int rows, int columns,
                            Batch batch, int box_rows, int box_bytes, uint32_t row_step = 1) {
  const cuuint64_t bytes = size_of(matrix.type);
  const cuuint64_t sizes[] = {cuuint64_t(columns >> matrix.column_shift), cuuint64_t(rows),
                              cuuint64_t(matrix.inner_stride ? batch.inner : 1),
                              cuuint64_t(matrix.outer_stride ? batch.outer : 1)};
  const cuuint64_t strides[] = {matrix.row_stride * bytes, matrix.inner_stride * bytes,
                                matrix.outer_stride * bytes};
  const cuuint32_t box[] = {cuuint32_t(box_bytes / bytes), box_rows * row_step, 1, 1};
  const cuuint32_t steps[] = {1, row_step, 1, 1};
  return encode<decltype(cuTensorMapEncodeTiled)>("cuTensorMapEncodeTiled", map, matrix.type,
                                                  box_bytes, 4, matrix.data, sizes, strides, box,
                                                  steps);
}

// For TransposedSource, whose boxes have `depth` rows.
inline const char* make_transposed_map(TensorMap& map, const Matrix& operand, int width, int k,
                                       Batch batch, int depth, bool has_k_groups) {
  Matrix matrix = operand.transposed();
  if (!has_k_groups) return make_map(map, matrix, k, width, batch, depth, 128);
  matrix.inner_stride = matrix.row_stride;
  return make_map(map, matrix, depth, width, {1, k}, depth, 128);
}

// How far the last window's first tap lies beyond the image's last pixel.
inline int64_t last_corner(const WindowAxis& axis) {
  return axis.padding - int64_t(axis.taps.value - 1) * axis.dilation;
}

// With three axes, the map has five bits for each corner and each tap's offset.
inline bool has_im2col_map(const Window& window) {
  return std::ranges::all_of(window.axes, [](const WindowAxis& axis) {
    const int64_t last = last_corner(axis);
    return axis.padding <= 16 && last >= -16 && last < 16 && axis.padding - last < 32 &&
           axis.stride <= 8;
  });
}

// Describes dense channels-last images, in boxes of 128 bytes of each of `box_pixels`.
inline const char* make_im2col_map(TensorMap& map, const Matrix& pixels, const Window& window,
                                   int channels, uint32_t box_pixels) {
  const cuuint64_t bytes = size_of(pixels.type);
  cuuint64_t sizes[kWindowAxes + 2] = {cuuint64_t(channels)};
  cuuint64_t strides[kWindowAxes + 1] = {pixels.row_stride * bytes};
  cuuint32_t steps[kWindowAxes + 2] = {1};
  int first[kWindowAxes], last[kWindowAxes];
  for (int i = 0; i < kWindowAxes; ++i) {
    const WindowAxis& axis = window.axes[kWindowAxes - 1 - i];
    sizes[i + 1] = axis.extent, strides[i + 1] = strides[i] * axis.extent;
    steps[i + 1] = axis.stride, first[i] = -int(axis.padding), last[i] = last_corner(axis);
  }
  sizes[kWindowAxes + 1] = window.images, steps[kWindowAxes + 1] = 1;
  return encode<decltype(cuTensorMapEncodeIm2col)>("cuTensorMapEncodeIm2col", map, pixels.type, 128,
                                                   kWindowAxes + 2, pixels.data, sizes, strides,
                                                   first, last, 128 / bytes, box_pixels, steps);
}

}  // namespace fp8::hopper
