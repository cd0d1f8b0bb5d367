// Encodes TMA's tensor maps on the host.
#pragma once

#include "hopper/async.h"

namespace fp8::hopper {

// Describes `matrix` to TMA, in boxes whose rows are swizzled over their own length.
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
             : box_bytes == 32 ? CU_TENSOR_MAP_SWIZZLE_32B
                               : CU_TENSOR_MAP_SWIZZLE_NONE,
             CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  map = bit_cast<TensorMap>(encoded);
  return result == CUDA_SUCCESS ? nullptr : "the driver refused a tensor map";
}

}  // namespace fp8::hopper
