// The operators' schemas, and their registration with torch's dispatcher.
#include "torch/operators.h"

namespace fp8::torch {
namespace {

// An operator whose parameter number kOut is `out` serves two overloads. It returns nothing if
// given one.
template <auto kFunction, size_t kOut, class = decltype(kFunction)>
struct Overloads;

template <auto kFunction, size_t kOut, class Result, class... Parameters>
struct Overloads<kFunction, kOut, Result (*)(Parameters...)> {
  template <size_t kIndex>
  using Parameter = std::tuple_element_t<kIndex, std::tuple<Parameters...>>;

  static void into(Parameters... arguments) {
    if (!std::get<kOut>(std::tie(arguments...))) fail("the out overload needs out.");
    kFunction(arguments...);
  }

  template <size_t... kBefore, size_t... kAfter>
  static auto without_out(std::index_sequence<kBefore...>, std::index_sequence<kAfter...>) {
    return +[](Parameter<kBefore>... before, Parameter<kOut + 1 + kAfter>... after) {
      return kFunction(before..., {}, after...);
    };
  }
  static auto allocating() {
    return without_out(std::make_index_sequence<kOut>(),
                       std::make_index_sequence<sizeof...(Parameters) - kOut - 1>());
  }
};

using Dense = Overloads<gemm, 12>;
using Grouped = Overloads<grouped_gemm, 9>;
using Listed = Overloads<gemm_list, 5>;
using Attending = Overloads<attention, 14>;
using Paged = Overloads<paged_attention, 15>;

struct Operator {
  std::string name, schema;
  BoxedFunction kernel;
};

// A boxed function has no state, so each use of this has a signature of its own.
#define FP8_OPERATOR(name, arguments, function)                                                \
  [](const std::string& schema) -> Operator {                                                  \
    static const Signature signature(schema);                                                  \
    return {name, schema,                                                                      \
            [](Value* stack, uint64_t, uint64_t) { call_boxed(signature, function, stack); }}; \
  }(std::string(name) + arguments)

constexpr const char* kLinear =
    "(Tensor x, Tensor weight, Tensor scale, str? input_scaling=\"row\", "
    "Tensor? input_scale=None, Tensor? bias=None, ScalarType? out_dtype=None, "
    "Tensor? global_scale=None) -> Tensor";

std::vector<Operator> operators() {
  const std::string epilogue =
      "ScalarType? out_dtype=None, str activation=\"none\", Tensor? addend=None, float alpha=1.0, "
      "float beta=1.0, Tensor? scale_out=None, bool fast_accum=False";
  const std::string dense =
      "(Tensor a, Tensor b, Tensor? scale_a=None, Tensor? scale_b=None, Tensor? bias=None, " +
      epilogue;
  const std::string pooling = "(Tensor x, int[1] kernel_size, int[1] stride=[], int[1] padding=0, ";
  const std::string grouped =
      "(Tensor a, Tensor b, Tensor offsets, Tensor? scale_a=None, Tensor? scale_b=None, "
      "Tensor? bias=None, ScalarType? out_dtype=None, str activation=\"none\", bool "
      "fast_accum=False";
  const std::string list =
      "(Tensor[] a, Tensor[] b, Tensor?[] scale_a, Tensor?[] scale_b, ScalarType? out_dtype=None";
  // `out` has a default only so that it can follow other defaults without being keyword-only.
  const std::string global = ", Tensor? global_scale_b=None";
  const std::string out = ", Tensor(a!)? out=None" + global + ") -> ()";
  const std::string scales = "Tensor? scale_q=None, Tensor? scale_k=None, Tensor? scale_v=None, ";
  const std::string softmax =
      "float? softmax_scale=None, int? window=None, float? soft_cap=None, Tensor? sinks=None, ";
  const std::string attending =
      "(Tensor q, Tensor k, Tensor v, " + scales + "bool causal=False, " + softmax +
      "Tensor? key_lengths=None, Tensor? key_starts=None, ScalarType? out_dtype=None";
  const std::string paged =
      "(Tensor q, Tensor k_cache, Tensor v_cache, Tensor block_table, Tensor query_offsets, "
      "Tensor key_lengths, " +
      scales + "bool causal=True, " + softmax + "ScalarType? out_dtype=None";
  const std::string last_out = ", Tensor(a!)? out=None) -> ()";
  return {
      FP8_OPERATOR("gemm", dense + global + ") -> Tensor", Dense::allocating()),
      FP8_OPERATOR("gemm.out", dense + out, Dense::into),
      FP8_OPERATOR(
          "gated_gemm",
          "(Tensor a, Tensor b, Tensor? scale_a=None, Tensor? scale_b=None, Tensor? bias=None, "
          "str activation=\"silu\", ScalarType? out_dtype=None, str? out_scaling=None, "
          "bool fast_accum=False, Tensor? offsets=None" +
              global + ") -> Tensor[]",
          gated_gemm),
      FP8_OPERATOR("grouped_gemm", grouped + global + ") -> Tensor", Grouped::allocating()),
      FP8_OPERATOR("grouped_gemm.out", grouped + out, Grouped::into),
      FP8_OPERATOR("gemm_list", list + ") -> Tensor[]", Listed::allocating()),
      FP8_OPERATOR("gemm_list.out", list + ", Tensor(a!)[]? out=None) -> ()", Listed::into),
      FP8_OPERATOR(
          "moe",
          "(Tensor x, Tensor w_up, Tensor w_down, Tensor expert_ids, Tensor expert_weights, "
          "str activation=\"silu\", Tensor? scale_up=None, Tensor? scale_down=None, "
          "Tensor? bias_up=None, Tensor? bias_down=None, str? input_scaling=\"row\", "
          "Tensor? input_scale_up=None, Tensor? input_scale_down=None, "
          "Tensor? expert_map=None, bool weights_first=False, float? limit=None, "
          "float up_offset=0.0, bool interleaved=False, ScalarType? out_dtype=None, "
          "Tensor? global_scale_up=None, Tensor? global_scale_down=None) -> Tensor",
          moe),
      FP8_OPERATOR("attention", attending + ") -> Tensor", Attending::allocating()),
      FP8_OPERATOR("attention.out", attending + last_out, Attending::into),
      FP8_OPERATOR("paged_attention", paged + ") -> Tensor", Paged::allocating()),
      FP8_OPERATOR("paged_attention.out", paged + last_out, Paged::into),
      FP8_OPERATOR("append_to_cache",
                   "(Tensor k, Tensor v, Tensor(a!) k_cache, Tensor(b!) v_cache, Tensor slots, "
                   "Tensor? scale_k=None, Tensor? scale_v=None, Tensor(c!)? k_cache_scale=None, "
                   "Tensor(d!)? v_cache_scale=None) -> ()",
                   append_to_cache),
      FP8_OPERATOR("conv",
                   "(Tensor x, Tensor weight, Tensor? scale_x=None, Tensor? scale_weight=None, "
                   "Tensor? bias=None, int[1] stride=1, int[1] padding=0, int[1] dilation=1, "
                   "int groups=1, " +
                       epilogue + ") -> Tensor",
                   conv),
      FP8_OPERATOR("max_pool", pooling + "int[1] dilation=1, bool ceil_mode=False) -> Tensor",
                   max_pool),
      FP8_OPERATOR("avg_pool",
                   pooling + "bool ceil_mode=False, bool count_include_pad=True, "
                             "int? divisor_override=None, ScalarType? out_dtype=None) -> Tensor",
                   avg_pool),
      FP8_OPERATOR("cast",
                   "(Tensor x, ScalarType dtype, Tensor? scale=None, bool saturate=True, Tensor? "
                   "seed=None) -> "
                   "Tensor",
                   cast),
      FP8_OPERATOR("quantize",
                   "(Tensor x, ScalarType dtype, str scaling=\"row\", bool pow2=False, float? "
                   "max_value=None, "
                   "Tensor? seed=None) -> (Tensor, Tensor)",
                   quantize),
      FP8_OPERATOR(
          "norm_quantize",
          "(Tensor x, Tensor weight, float eps=1e-6, Tensor? residual=None, str scaling=\"row\", "
          "ScalarType? dtype=None, Tensor? bias=None, str norm=\"rms\") -> Tensor[]",
          norm_quantize),
      FP8_OPERATOR("dequantize",
                   "(Tensor weight, Tensor scale, Tensor? global_scale, ScalarType dtype, "
                   "int first=0, int? end=None) -> Tensor",
                   dequantize),
      FP8_OPERATOR("linear", kLinear, linear),
  };
}

// The libraries are never deleted, since that would take the operators away.
void define(const char* space, const std::vector<Operator>& operators, bool with_kernels) {
  TorchLibraryOpaque* library;
  bool failed = aoti_torch_library_init_def(space, __FILE__, __LINE__, &library);
  if (failed) fail("torch_fp8: another extension has already defined torch.ops.", space);
  for (const Operator& op : operators) {
    failed |= aoti_torch_library_def(library, op.schema.c_str());
  }
  for (const char* key : {"CPU", "CUDA"}) {
    if (!with_kernels) break;
    failed |= aoti_torch_library_init_impl(space, key, __FILE__, __LINE__, &library);
    for (const Operator& op : operators) {
      failed = failed || torch_library_impl(library, op.name.c_str(), op.kernel, kAbiVersion);
    }
  }
  if (failed) fail("torch_fp8: torch refused an operator");
}

}  // namespace

void register_operators(bool with_kernels) {
  define("fp8", operators(), with_kernels);
  // For calls that want no gradient. It has no autograd kernel, which is slow to run and slow to
  // skip.
  define("torch_fp8", {FP8_OPERATOR("linear", kLinear, linear)}, with_kernels);
}

}  // namespace fp8::torch
