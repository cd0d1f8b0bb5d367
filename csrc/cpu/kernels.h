// What the CPU library's entry point hands out.
#pragma once

#include <span>

#include "core/library.h"

namespace fp8::cpu {

std::span<const Kernel> gemm_kernels();
const char* cast(const Cast&, const Context&);
const char* quantize(const Quantize&, const Context&);
const char* norm_quantize(const NormQuantize&, const Context&);
const char* dequantize(const Dequantize&, const Context&);
const char* route(const Routing&, const Context&);
const char* combine(const Combine&, const Context&);
const char* attend(const Attention&, const Context&);
const char* append(const CacheAppend&, const Context&);
const char* pool(const Pool&, const Context&);
const char* depthwise(const Depthwise&, const Context&);

}  // namespace fp8::cpu
