// The operators. Parameters follow the schemas in schemas.cpp.
#pragma once

#include "torch/boxing.h"

namespace fp8::torch {

using Tensors = std::vector<Tensor>;
using OptionalTensors = std::vector<OptionalTensor>;
using Integers = std::vector<int64_t>;

Tensor gemm(const Tensor& a, const Tensor& b, const OptionalTensor& scale_a,
            const OptionalTensor& scale_b, const OptionalTensor& bias,
            std::optional<Dtype> out_dtype, const std::string& activation,
            const OptionalTensor& addend, double alpha, double beta,
            const OptionalTensor& scale_out, bool fast_accum, const OptionalTensor& out,
            const OptionalTensor& global_scale_b);

Tensors gated_gemm(const Tensor& a, const Tensor& b, const OptionalTensor& scale_a,
                   const OptionalTensor& scale_b, const OptionalTensor& bias,
                   const std::string& activation, std::optional<Dtype> out_dtype,
                   const std::optional<std::string>& out_scaling, bool fast_accum,
                   const OptionalTensor& offsets, const OptionalTensor& global_scale_b);

Tensor grouped_gemm(const Tensor& a, const Tensor& b, const Tensor& offsets,
                    const OptionalTensor& scale_a, const OptionalTensor& scale_b,
                    const OptionalTensor& bias, std::optional<Dtype> out_dtype,
                    const std::string& activation, bool fast_accum, const OptionalTensor& out,
                    const OptionalTensor& global_scale_b);

Tensors gemm_list(const Tensors& a, const Tensors& b, const OptionalTensors& scale_a,
                  const OptionalTensors& scale_b, std::optional<Dtype> out_dtype,
                  const std::optional<Tensors>& out);

Tensor moe(const Tensor& x, const Tensor& w_up, const Tensor& w_down, const Tensor& expert_ids,
           const Tensor& expert_weights, const std::string& activation,
           const OptionalTensor& scale_up, const OptionalTensor& scale_down,
           const OptionalTensor& bias_up, const OptionalTensor& bias_down,
           const std::optional<std::string>& input_scaling, const OptionalTensor& input_scale_up,
           const OptionalTensor& input_scale_down, const OptionalTensor& expert_map,
           bool weights_first, std::optional<double> limit, double up_offset, bool interleaved,
           std::optional<Dtype> out_dtype, const OptionalTensor& global_scale_up,
           const OptionalTensor& global_scale_down);

Tensor dequantize(const Tensor& weight, const Tensor& scale, const OptionalTensor& global_scale,
                  Dtype dtype, int64_t first, std::optional<int64_t> end);

Tensor cast(const Tensor& x, Dtype dtype, const OptionalTensor& scale, bool saturate,
            const OptionalTensor& seed);

std::pair<Tensor, Tensor> quantize(const Tensor& x, Dtype dtype, const std::string& scaling,
                                   bool pow2, std::optional<double> max_value,
                                   const OptionalTensor& seed);

Tensors norm_quantize(const Tensor& x, const Tensor& weight, double eps,
                      const OptionalTensor& residual, const std::string& scaling,
                      std::optional<Dtype> dtype, const OptionalTensor& bias,
                      const std::string& norm);

Tensor linear(const Tensor& x, const Tensor& weight, const Tensor& scale,
              const std::optional<std::string>& input_scaling, const OptionalTensor& input_scale,
              const OptionalTensor& bias, std::optional<Dtype> out_dtype,
              const OptionalTensor& global_scale);

Tensor attention(const Tensor& q, const Tensor& k, const Tensor& v, const OptionalTensor& scale_q,
                 const OptionalTensor& scale_k, const OptionalTensor& scale_v, bool causal,
                 std::optional<double> softmax_scale, std::optional<int64_t> window,
                 std::optional<double> soft_cap, const OptionalTensor& sinks,
                 const OptionalTensor& key_lengths, const OptionalTensor& key_starts,
                 std::optional<Dtype> out_dtype, const OptionalTensor& out);

Tensor paged_attention(const Tensor& q, const Tensor& k_cache, const Tensor& v_cache,
                       const Tensor& block_table, const Tensor& query_offsets,
                       const Tensor& key_lengths, const OptionalTensor& scale_q,
                       const OptionalTensor& scale_k, const OptionalTensor& scale_v, bool causal,
                       std::optional<double> softmax_scale, std::optional<int64_t> window,
                       std::optional<double> soft_cap, const OptionalTensor& sinks,
                       std::optional<Dtype> out_dtype, const OptionalTensor& out);

void append_to_cache(const Tensor& k, const Tensor& v, const Tensor& k_cache, const Tensor& v_cache,
                     const Tensor& slots, const OptionalTensor& scale_k,
                     const OptionalTensor& scale_v, const OptionalTensor& k_cache_scale,
                     const OptionalTensor& v_cache_scale);

Tensor conv(const Tensor& x, const Tensor& weight, const OptionalTensor& scale_x,
            const OptionalTensor& scale_weight, const OptionalTensor& bias, const Integers& stride,
            const Integers& padding, const Integers& dilation, int64_t groups,
            std::optional<Dtype> out_dtype, const std::string& activation,
            const OptionalTensor& addend, double alpha, double beta,
            const OptionalTensor& scale_out, bool fast_accum);

Tensor max_pool(const Tensor& x, const Integers& kernel_size, const Integers& stride,
                const Integers& padding, const Integers& dilation, bool ceil_mode);

Tensor avg_pool(const Tensor& x, const Integers& kernel_size, const Integers& stride,
                const Integers& padding, bool ceil_mode, bool count_include_pad,
                std::optional<int64_t> divisor_override, std::optional<Dtype> out_dtype);

// Defines the schemas and, unless Python is to supply them, registers the kernels.
void register_operators(bool with_kernels);

}  // namespace fp8::torch
