// Errors, which reach Python as RuntimeError.
#pragma once

#include <cstdint>
#include <cstdio>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <type_traits>

namespace fp8 {

using Sizes = std::span<const int64_t>;

inline std::string text(std::string_view part) { return std::string(part); }

template <class Number>
  requires std::is_arithmetic_v<Number>
std::string text(Number number) {
  return std::to_string(number);
}

// std::to_string would print a small number as 0.000000.
inline std::string text(double number) {
  char digits[32];
  snprintf(digits, sizeof(digits), "%g", number);
  return digits;
}

inline std::string text(Sizes sizes) {
  std::string list;
  for (int64_t size : sizes) list += (list.empty() ? "" : ", ") + text(size);
  return "[" + list + "]";
}

// As in "a, b or c".
template <class Items>
std::string alternatives(const Items& items) {
  std::string list;
  size_t left = std::size(items);
  for (const auto& item : items) list += text(item) + (--left > 1 ? ", " : left ? " or " : "");
  return list;
}

template <class... Parts>
[[noreturn]] __attribute__((cold, noinline)) void fail(const Parts&... parts) {
  throw std::runtime_error((text(parts) + ...));
}

// Checks the result of a kernel library's function.
inline void check(const char* error) {
  if (error) fail(error);
}

}  // namespace fp8
