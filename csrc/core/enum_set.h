// A set of the values of a small enum.
#pragma once

#include <compare>
#include <cstdint>
#include <initializer_list>

namespace fp8 {

template <class Enum>
class EnumSet {
 public:
  constexpr EnumSet() = default;
  constexpr EnumSet(std::initializer_list<Enum> members) {
    for (Enum member : members) add(member);
  }

  constexpr void add(Enum member, bool condition = true) {
    bits_ |= uint64_t(condition) << int(member);
  }
  constexpr bool has(Enum member) const { return bits_ >> int(member) & 1; }
  constexpr bool includes(EnumSet other) const { return !(other.bits_ & ~bits_); }

  auto operator<=>(const EnumSet&) const = default;
  friend constexpr EnumSet operator|(EnumSet x, EnumSet y) { return x.bits_ |= y.bits_, x; }
  friend constexpr EnumSet operator-(EnumSet x, EnumSet y) { return x.bits_ &= ~y.bits_, x; }

 private:
  uint64_t bits_ = 0;
};

}  // namespace fp8
