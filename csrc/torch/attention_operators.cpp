// fp8::attention, fp8::paged_attention and fp8::append_to_cache.
#include <cmath>

#include "dispatch/attention.h"
#include "dispatch/choice.h"
#include "torch/batching.h"
#include "torch/checks.h"
#include "torch/devices.h"
#include "torch/operators.h"

namespace fp8::torch {
namespace {

// Positions, and their differences, then fit in 32 bits.
constexpr int64_t kMaxTokens = 1 << 30;

// Which dimensions of a tensor, counted from its end, are the sequence or page, the head and the
// token. Packed tokens have no sequence, and a dimension that is missing has a stride of 0.
struct Axes {
  int outer, head, token;
};
constexpr Axes kByHead = {4, 3, 2}, kPacked = {4, 2, 3};

Matrix matrix_of(const Tensor& tensor, Axes axes) {
  Matrix matrix = tensor.matrix();
  matrix.outer_stride = tensor.stride(axes.outer), matrix.inner_stride = tensor.stride(axes.head);
  matrix.row_stride = tensor.stride(axes.token);
  return matrix;
}

Matrix row_scales(Named scale, Named covered, Axes axes) {
  wide_matrix(scale);
  std::vector<int64_t> sizes(covered->sizes().begin(), covered->sizes().end());
  sizes.back() = 1;
  if (scale.tensor && !broadcasts_to(scale->sizes(), sizes)) {
    fail(scale.name, " is ", scale->sizes(), ", but ", covered.name, " is ", covered->sizes(),
         ", so it must broadcast to ", Sizes(sizes), ".");
  }
  return matrix_of(scale.tensor, axes);
}

Matrix one_for_each(Named argument, int64_t count) {
  require_shape(argument, std::array{count});
  return integer_matrix(argument);
}

void check_keys_and_values(Named k, Named v, std::string_view shape) {
  if (k->dim() != 4 || !std::ranges::equal(k->sizes(), v->sizes())) {
    fail(k.name, " is ", k->sizes(), " and ", v.name, " is ", v->sizes(), ", but both must be ",
         shape, ".");
  }
  if (!is_fp8(k->type()) || !is_fp8(v->type())) {
    fail(k.name, " is ", k->type_name(), " and ", v.name, " is ", v->type_name(),
         ", but both must be FP8. Pass them through quantize first.");
  }
  if (k->size(1) < kKPack || k->size(1) > kMaxHeadSize || k->size(1) % kKPack) {
    fail(k.name, " is ", k->sizes(), ", but the size of a head must be a multiple of ", kKPack,
         " up to ", kMaxHeadSize, ".");
  }
  if (std::max({k->size(4), k->size(3), k->size(2)}) > kMaxTokens)
    fail(k.name, " is ", k->sizes(), ", but no size may be above ", kMaxTokens, ".");
}

void check_cache(Named k, Named v) {
  check_keys_and_values(k, v, "[pages, heads, page_size, size]");
  if (k->size(2) == 0 || k->size(2) % kPageRun) {
    fail(k.name, " is ", k->sizes(), ", but its page_size, the third, must be a multiple of ",
         kPageRun, ". For [pages, page_size, heads, size], pass cache.transpose(1, 2).");
  }
}

struct Options {
  bool causal;
  std::optional<double> softmax_scale;
  std::optional<int64_t> window;
  std::optional<double> soft_cap;
  const Tensor& sinks;
  std::optional<Dtype> out_dtype;
  const Tensor& out;

  Type out_type(const Tensor& q) const {
    require_shape({"out", out}, q.sizes());
    if (out && out_dtype && out_dtype->code != out.dtype().code)
      fail("out is ", out.type_name(), ", but out_dtype is ", out_dtype->name(), ".");
    if (out) return wide_matrix({"out", out}).type;
    if (out_dtype && !is_wide(out_dtype->type))
      fail("out_dtype is ", out_dtype->name(), ", but it must be float32, bfloat16 or float16.");
    return out_dtype ? out_dtype->type : half_for(q.type());
  }

  void apply(Attention& job) const {
    job.causal = causal;
    job.softmax_scale = softmax_scale.value_or(1 / std::sqrt(job.size));
    if (!std::isfinite(job.softmax_scale))
      fail("softmax_scale is ", *softmax_scale, ", but it must be finite.");
    if (window && (*window < 1 || !causal))
      fail("window is ", *window, ", but it must be at least 1, and the mask causal.");
    job.window = lesser(window.value_or(0), kMaxTokens);
    if (soft_cap && !(*soft_cap >= 0x1p-100 && *soft_cap <= 0x1p100))
      fail("soft_cap is ", *soft_cap, ", but it must be positive and finite.");
    job.soft_cap = soft_cap.value_or(0);
    require_shape({"sinks", sinks}, std::array<int64_t, 1>{job.heads()});
    job.sinks = wide_matrix({"sinks", sinks});
    job.may_split_keys = !is_batch_invariant();
  }
};

struct Scaled {
  Named values, scale;

  // Rows that a kernel cannot read as vectors are copied into `copy`, which also widens FP8
  // queries.
  Operand bind(Axes axes, Tensor& copy, bool widens = false) const {
    const Matrix scales = row_scales(scale, values, axes);
    if (widens && is_fp8(values->type())) {
      copy = cast(values.tensor, Dtype::of(Type::bf16), {}, false, {});
    } else if (!matrix_of(values.tensor, axes).rows_aligned(16)) {
      copy = values->contiguous_copy();
    }
    return {matrix_of(copy ? copy : values.tensor, axes), scales};
  }
};

// `job` has its sequences and its keys. The result counts only if `options` has no `out`.
Tensor attend(Attention& job, Axes axes, const Scaled& q, const Scaled& k, const Scaled& v,
              const Options& options) {
  const Tensor& queries = q.values.tensor;
  if (!is_half(queries.type()) && !is_fp8(queries.type()))
    fail("q is ", queries.type_name(), ", but it must be bfloat16, float16 or FP8.");
  const int64_t heads = queries.size(axes.head), kv_heads = k.values->size(3);
  if (queries.size(1) != k.values->size(1) || (kv_heads ? heads % kv_heads : heads)) {
    fail("q is ", queries.sizes(), " and ", k.values.name, " is ", k.values->sizes(),
         ", but their heads must have one size, and q a multiple of ", kv_heads, " heads, not ",
         heads, ".");
  }
  if (queries.numel() / queries.size(1) > kMaxTokens)
    fail("q is ", queries.sizes(), ", but it may have at most ", kMaxTokens, " rows.");
  const Type type = options.out_type(queries);
  job.tokens = queries.size(axes.token), job.size = queries.size(1);
  job.kv_heads = heads ? kv_heads : 0, job.group = FastDivisor(heads ? heads / kv_heads : 1);
  options.apply(job);

  Call call(queries.device());
  // Kernels store pairs of elements. An `out` that does not suit that gets a copy.
  const bool is_direct =
      options.out && matrix_of(options.out, axes).rows_aligned(2 * size_of(type));
  Tensor copies[3], fresh = is_direct ? Tensor() : Tensor::empty(queries.sizes(), type, call.index);
  const Tensor& out = is_direct ? options.out : fresh;
  job.q = q.bind(axes, copies[0], true);
  job.k = k.bind(kByHead, copies[1]), job.v = v.bind(kByHead, copies[2]);
  job.out = matrix_of(out, axes);
  if (!out.numel()) return fresh;
  job.sequences&& job.keys&& k.values->numel() ? run(job, call) : out.fill(0);
  if (options.out && !is_direct) options.out.copy_from(fresh);
  return fresh;
}

CacheAppend::Part part_of(Named in, Named cache, Named scale, Named cache_scale) {
  wide_matrix(in);
  if (in->dim() != 3 || in->size(2) != cache->size(3) || in->size(1) != cache->size(1)) {
    fail(in.name, " is ", in->sizes(), ", but ", cache.name, " is ", cache->sizes(),
         ", so it must be [tokens, ", cache->size(3), ", ", cache->size(1), "].");
  }
  if (scale.tensor && cache_scale.tensor)
    fail("pass a static ", scale.name, ", or ", cache_scale.name,
         " to receive each row's, not both.");
  require_shape(cache_scale,
                std::array<int64_t, 4>{cache->size(4), cache->size(3), cache->size(2), 1});
  if (cache_scale.tensor && cache_scale->type() != Type::fp32)
    fail(cache_scale.name, " is ", cache_scale->type_name(), ", but it must be float32.");
  return {matrix_of(in.tensor, kPacked), matrix_of(cache.tensor, kByHead),
          row_scales(scale, cache, kByHead), matrix_of(cache_scale.tensor, kByHead)};
}

}  // namespace

Tensor attention(const Tensor& q, const Tensor& k, const Tensor& v, const OptionalTensor& scale_q,
                 const OptionalTensor& scale_k, const OptionalTensor& scale_v, bool causal,
                 std::optional<double> softmax_scale, std::optional<int64_t> window,
                 std::optional<double> soft_cap, const OptionalTensor& sinks,
                 const OptionalTensor& key_lengths, const OptionalTensor& key_starts,
                 std::optional<Dtype> out_dtype, const OptionalTensor& out) {
  check_keys_and_values({"k", k}, {"v", v}, "[batch, heads, keys, size]");
  if (q.dim() != 4 || q.size(4) != k.size(4)) {
    fail("q is ", q.sizes(), ", but k is ", k.sizes(), ", so it must be [", k.size(4),
         ", heads, tokens, ", k.size(1), "].");
  }
  Attention job = {.sequences = int(k.size(4)),
                   .keys = int(k.size(2)),
                   .key_starts = one_for_each({"key_starts", key_starts}, k.size(4)),
                   .key_lengths = one_for_each({"key_lengths", key_lengths}, k.size(4))};
  return attend(job, kByHead, {{"q", q}, {"scale_q", scale_q}}, {{"k", k}, {"scale_k", scale_k}},
                {{"v", v}, {"scale_v", scale_v}},
                {causal, softmax_scale, window, soft_cap, sinks, out_dtype, out});
}

Tensor paged_attention(const Tensor& q, const Tensor& k_cache, const Tensor& v_cache,
                       const Tensor& block_table, const Tensor& query_offsets,
                       const Tensor& key_lengths, const OptionalTensor& scale_q,
                       const OptionalTensor& scale_k, const OptionalTensor& scale_v, bool causal,
                       std::optional<double> softmax_scale, std::optional<int64_t> window,
                       std::optional<double> soft_cap, const OptionalTensor& sinks,
                       std::optional<Dtype> out_dtype, const OptionalTensor& out) {
  check_cache({"k_cache", k_cache}, {"v_cache", v_cache});
  if (q.dim() != 3) fail("q is ", q.sizes(), ", but it must be [tokens, heads, size].");
  const int64_t sequences = block_table.size(2), keys = block_table.size(1) * k_cache.size(2);
  if (block_table.dim() != 2 || std::max(sequences, keys) > kMaxTokens / 2) {
    fail("block_table is ", block_table.sizes(),
         ", but it must be [sequences, pages of each], for at most ", kMaxTokens / 2,
         " sequences and keys.");
  }
  if (query_offsets.dim() != 1 || query_offsets.size(1) != sequences) {
    fail("query_offsets is ", query_offsets.sizes(), ", but it must be [", sequences,
         "]: the end token of each sequence, with no leading 0.");
  }
  const Matrix offsets = integer_matrix({"query_offsets", query_offsets});
  Attention job = {
      .sequences = int(sequences),
      .keys = int(keys),
      .query_offsets = {offsets.data, offsets.column_stride, int(q.size(3)), offsets.type},
      .key_lengths = one_for_each({"key_lengths", key_lengths}, sequences),
      .block_table = integer_matrix({"block_table", block_table}),
      .page_size = FastDivisor(k_cache.size(2)),
      .pages = int(k_cache.size(4))};
  return attend(job, kPacked, {{"q", q}, {"scale_q", scale_q}},
                {{"k_cache", k_cache}, {"scale_k", scale_k}},
                {{"v_cache", v_cache}, {"scale_v", scale_v}},
                {causal, softmax_scale, window, soft_cap, sinks, out_dtype, out});
}

void append_to_cache(const Tensor& k, const Tensor& v, const Tensor& k_cache, const Tensor& v_cache,
                     const Tensor& slots, const OptionalTensor& scale_k,
                     const OptionalTensor& scale_v, const OptionalTensor& k_cache_scale,
                     const OptionalTensor& v_cache_scale) {
  check_cache({"k_cache", k_cache}, {"v_cache", v_cache});
  require_shape({"v", v}, k.sizes());
  const int64_t capacity = k_cache.size(4) * k_cache.size(2);
  if (std::max(capacity, k.size(3) * k.size(2)) > kMaxExtent)
    fail("a cache's slots, and the rows of k, may each number at most ", kMaxExtent, ".");
  const CacheAppend job = {.tokens = int(k.size(3)),
                           .heads = int(k.size(2)),
                           .size = int(k.size(1)),
                           .parts = {part_of({"k", k}, {"k_cache", k_cache}, {"scale_k", scale_k},
                                             {"k_cache_scale", k_cache_scale}),
                                     part_of({"v", v}, {"v_cache", v_cache}, {"scale_v", scale_v},
                                             {"v_cache_scale", v_cache_scale})},
                           .slots = one_for_each({"slots", slots}, k.size(3)),
                           .page_size = FastDivisor(k_cache.size(2)),
                           .capacity = int(capacity)};
  Call call(k.device());
  if (k.numel()) check(call.device.append(job, call.context));
}

}  // namespace fp8::torch
