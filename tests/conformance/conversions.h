// Checks a device's casts, quantisation, norm and packing against the host.
#pragma once

#include <algorithm>
#include <cmath>

#include "conformance/buffer.h"
#include "conformance/tally.h"

namespace conformance {

// Each code must be the definition's or, with a seed, one of the two around the value.
inline int64_t wrong_codes(const Quantize& job, const Buffer& in, const Buffer& scale,
                           const Buffer& out) {
  const Format format = format_of(job.out.type);
  int64_t wrong = 0;
  for (int row = 0; row < job.rows; ++row) {
    for (int column = 0; column < job.columns; ++column) {
      const float x = in.value(row, column) / scale.value(row, column),
                  stored = out.value(row, column);
      const auto is = [&](uint32_t code) { return stored == decode(code, format); };
      wrong += job.seed ? !is(encode_stochastic(x, format, true, 0)) &&
                              !is(encode_stochastic(x, format, true, ~0u))
                        : !is(encode(x, format, true));
    }
  }
  return wrong;
}

inline void check_conversions(const Device& device, Type wide, Type narrow, int columns,
                              bool transposed, Tally& tally) {
  using enum Type;
  const int rows = transposed ? 8 : 3;
  const std::string name = std::string(name_of(wide)) + " and " + name_of(narrow) + ", " +
                           std::to_string(columns) +
                           (transposed ? " columns, transposed" : " columns");
  Matrix scratch, seed = {.type = int64};
  Buffer workspace(scratch, 1, Quantize::kTensorMaxima), seed_buffer(seed, 1, 1);
  const Context context = {.compute_units = device.compute_units, .workspace = scratch.data};
  Quantize job = {
      {.rows = rows, .columns = columns, .in = {.type = wide}, .out = {.type = narrow}}};
  Buffer in(job.in, rows, columns), out(job.out, rows, columns);
  if (transposed) in.transpose(job.in);
  in.fill([] { return std::ldexp(rand() % 2001 - 1000, -rand() % 20); });

  for (Scaling scaling : {Scaling::tensor, Scaling::row, Scaling::fine}) {
    const bool blocked = scaling == Scaling::fine;
    job.scaling = scaling;
    job.max_value = 2 * largest_value(narrow);  // So that some values saturate.
    job.seed = blocked && !transposed ? static_cast<int64_t*>(seed.data) : nullptr;
    job.scale = {.row_stride = scaling != Scaling::tensor,
                 .column_stride = blocked,
                 .column_shift = blocked * kScaleBlockShift};
    Buffer scale(job.scale, rows, columns, true);
    const char* error = device.quantize(job, context);
    out.download(), scale.download();
    int64_t wrong = wrong_codes(job, in, scale, out);

    Cast back = {.rows = rows, .columns = columns, .in = job.out, .scale = job.scale};
    Buffer restored(back.out, rows, columns);
    if (!error) error = device.cast(back, context);
    restored.download();
    const std::vector<float> expected = out.scaled_by(scale);
    for (int i = 0; i < rows * columns; ++i)
      wrong += restored.value(i / columns, i % columns) != expected[i];
    tally.report("quantize and cast, " + name + ", scaling " + std::to_string(int(scaling)), error,
                 wrong);
  }
}

inline void check_pack(const Device& device, Type type, int rows, Tally& tally) {
  Pack job = {.rows = rows, .columns = 75, .in = {.type = type}, .out = {.type = type}};
  Buffer in(job.in, 75, rows), out(job.out, rows, 80);
  in.fill([] { return rand() % 9; }), out.fill([] { return NAN; });
  std::swap(job.in.row_stride, job.in.column_stride);
  const char* error = device.pack(job, {});
  out.download();
  int64_t wrong = 0;
  for (int i = 0; i < rows * 80; ++i)
    wrong += out.value(i / 80, i % 80) != (i % 80 < 75 ? in.value(i % 80, i / 80) : 0);
  tally.report("pack of " + std::to_string(rows) + " rows of " + name_of(type), error, wrong);
}

// int32 scales have zero points.
inline void check_dequantize(const Device& device, Type type, Type of_scales, Type wide,
                             Tally& tally) {
  constexpr int kRows = 70, kDepth = 96, kFirst = 16;
  const bool has_zero_points = of_scales == Type::int32;
  Dequantize job = {.rows = kRows,
                    .first = kFirst,
                    .columns = kDepth - kFirst,
                    .codes = {.type = type, .column_shift = 1},
                    .group_scales = {.row_stride = 1,
                                     .column_stride = 1,
                                     .type = has_zero_points ? Type::fp32 : of_scales,
                                     .column_shift = of_scales == Type::e4m3fn ? 4 : kMxBlockShift},
                    .out = {.type = wide}};
  Buffer codes(job.codes, kRows, kDepth), scales(job.group_scales, kRows, kDepth, true);
  Buffer out(job.out, kRows, job.columns);
  codes.fill_with_any_codes(), scales.fill([] { return 1 + rand() % 4; });
  if (has_zero_points)
    codes.fill([] { return rand() % 5 - 2; }), codes.add_zero_points(scales, job.group_scales);
  out.fill([] { return NAN; });
  const char* error = device.dequantize(job, {});
  out.download();
  int64_t wrong = 0;
  for (int i = 0; i < kRows * job.columns; ++i) {
    const int row = i / job.columns, k = kFirst + i % job.columns;
    wrong += out.value(row, k - kFirst) != codes.value(row, k) * scales.value(row, k);
  }
  tally.report(std::string("dequantize ") + name_of(type) + " by " + name_of(of_scales) + " to " +
                   name_of(wide),
               error, wrong);
}

inline void check_widening_pack(const Device& device, Tally& tally) {
  constexpr int kRows = 70, kColumns = 96;
  Pack job = {.rows = kRows,
              .columns = kColumns,
              .in = {.type = Type::e2m1, .column_shift = 1},
              .out = {.type = Type::e4m3fn}};
  Buffer in(job.in, kRows, kColumns), out(job.out, kRows, kColumns);
  in.fill_with_any_codes(), out.fill([] { return NAN; });
  const char* error = device.pack(job, {});
  out.download();
  int64_t wrong = 0;
  for (int i = 0; i < kRows * kColumns; ++i)
    wrong += out.value(i / kColumns, i % kColumns) != in.value(i / kColumns, i % kColumns);
  tally.report("widening pack", error, wrong);
}

struct NormCase {
  Type in, weight, out;
  int columns;
  Norm norm;
  bool has_residual, has_bias;
  int weight_exponent = 0;  // Far from 0, it makes scales that the usual path declines.
  int rows = 3;
};

// A result in float64, with a bound on the error of computing it in fp32.
struct Bounded {
  double value, error;
};

inline std::vector<Bounded> normalized(const NormQuantize& job, const Buffer& h, int row,
                                       const Buffer& weight, const Buffer& bias) {
  double mean = 0, mean_square = 0;
  for (int i = 0; i < job.columns && job.norm == Norm::layer; ++i) mean += h.value(row, i);
  mean /= job.columns;
  for (int i = 0; i < job.columns; ++i) mean_square += std::pow(h.value(row, i) - mean, 2);
  mean_square /= job.columns;
  std::vector<Bounded> y;
  for (int i = 0; i < job.columns; ++i) {
    const double factor = weight.value(0, i) / std::sqrt(mean_square + job.eps);
    const double shift = job.bias.data ? bias.value(0, i) : 0;
    const double magnitude = std::abs(h.value(row, i)) + std::abs(mean);
    y.push_back({(h.value(row, i) - mean) * factor + shift,
                 0x1p-18 * (magnitude * std::abs(factor) + std::abs(shift))});
  }
  return y;
}

// Rounding is monotonic, so each scale and code must lie between those of the ends of its bounds.
inline int64_t wrong_in_row(const NormQuantize& job, const std::vector<Bounded>& y, int row,
                            const Buffer& scale, const Buffer& out) {
  const Format format = format_of(job.out.type);
  const auto outside = [](float x, float low, float high) { return !(low <= x && x <= high); };
  int64_t wrong = 0;
  for (int first = 0; first < job.columns; first += job.block_columns()) {
    const float stored = scale.value(row, first);
    const auto rounded = [&](double x) { return decode(encode(x / stored, format, true), format); };
    float least = 0, most = 0;
    for (int i = first; i < std::min(first + job.block_columns(), job.columns); ++i) {
      const auto [value, error] = y[i];
      least = std::max<float>(least, std::abs(value) - error);
      most = std::max<float>(most, std::abs(value) + error);
      wrong += outside(out.value(row, i), rounded(value - error), rounded(value + error));
    }
    wrong += outside(stored, job.scale_for(bits_of(least)), job.scale_for(bits_of(most)));
  }
  return wrong;
}

inline void check_norm_quantize(const Device& device, const NormCase& test, Tally& tally) {
  const int rows = test.rows, columns = test.columns;
  NormQuantize job;
  job.rows = rows, job.columns = columns, job.norm = test.norm, job.eps = 1e-5;
  job.in.type = job.residual.type = job.new_residual.type = test.in;
  job.weight.type = job.bias.type = test.weight;
  job.out.type = test.out, job.max_value = largest_value(test.out);
  Buffer in(job.in, rows, columns), residual(job.residual, rows, columns);
  Buffer weight(job.weight, 1, columns), bias(job.bias, 1, columns);
  Buffer out(job.out, rows, columns), new_residual(job.new_residual, rows, columns);
  job.weight.row_stride = job.bias.row_stride = 0;
  if (!test.has_residual) job.residual = job.new_residual = {};
  if (!test.has_bias) job.bias = {};
  // The mean is not 0, so that the two norms differ.
  const auto next = [] { return std::ldexp(rand() % 2001 - 500, -8 - rand() % 6); };
  for (Buffer* input : {&in, &residual, &bias}) input->fill(next);
  weight.fill([&] { return std::ldexp(next(), test.weight_exponent); });

  for (Scaling scaling : {Scaling::row, Scaling::fine, Scaling::mx}) {
    const ScaleLayout& layout = layout_of(scaling);
    job.scaling = scaling, job.pow2 = scaling == Scaling::mx;
    job.scale = {.row_stride = 1,
                 .column_stride = scaling != Scaling::row,
                 .type = layout.type,
                 .column_shift = layout.column_shift};
    Buffer scale(job.scale, rows, columns, true);
    for (Buffer* output : {&out, &scale, &new_residual}) output->fill([] { return NAN; });
    const char* error = device.norm_quantize(job, {.compute_units = device.compute_units});
    for (Buffer* output : {&out, &scale, &new_residual}) output->download();

    int64_t wrong = 0;
    for (int row = 0; row < rows; ++row) {
      for (int i = 0; i < columns && test.has_residual; ++i) {
        alignas(float) char sum[sizeof(float)];
        store_value(sum, 0, test.in, in.value(row, i) + residual.value(row, i), false);
        wrong += new_residual.value(row, i) != load_value(sum, 0, test.in);
      }
      const Buffer& h = test.has_residual ? new_residual : in;
      wrong += wrong_in_row(job, normalized(job, h, row, weight, bias), row, scale, out);
    }
    tally.report(std::string(test.norm == Norm::rms ? "rms" : "layer") + " norm_quantize, " +
                     name_of(test.in) + " by " + name_of(test.weight) + " to " + name_of(test.out) +
                     ", " + std::to_string(columns) + " columns, scaling " + layout.block_name,
                 error, wrong);
  }
}

inline void check_all_conversions(const Device& device, Tally& tally) {
  using enum Type;
  for (Type wide : {fp16, bf16, fp32}) {
    for (Type narrow : {e4m3fn, e5m2, e4m3fnuz, e5m2fnuz})
      check_conversions(device, wide, narrow, 4104, false, tally);
    for (Type narrow : {e4m3fn, e4m3fnuz})
      check_conversions(device, wide, narrow, 264, true, tally);
  }
  check_conversions(device, bf16, device.native_type, 131, false, tally);
  // These reach each kernel that holds a row in registers, and then the one that reads it again.
  const Type native = device.native_type;
  for (const NormCase& test : {NormCase{bf16, bf16, native, 4104, Norm::rms, true, false},
                               {fp16, fp16, e5m2, 136, Norm::layer, false, true},
                               {bf16, fp32, e4m3fn, 2048, Norm::layer, true, true},
                               {fp16, fp32, native, 40, Norm::rms, true, false, -90},
                               {fp32, fp32, native, 1024, Norm::rms, true, true, 90},
                               {bf16, bf16, native, 16392, Norm::rms, true, false},
                               {fp16, bf16, e5m2fnuz, 131, Norm::layer, true, true}}) {
    check_norm_quantize(device, test, tally);
  }
  for (Type type : {Type::e4m3fn, Type::bf16}) {
    for (int rows : {70, 136}) check_pack(device, type, rows, tally);  // Eight go at once.
  }
  check_widening_pack(device, tally);
  check_dequantize(device, e2m1, e4m3fn, bf16, tally);
  check_dequantize(device, e2m1, e8m0, fp16, tally);
  check_dequantize(device, int4, fp16, fp32, tally);
  check_dequantize(device, int4, int32, bf16, tally);
}

}  // namespace conformance
