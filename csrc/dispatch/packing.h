// Copies the operands that a GPU kernel cannot read as they lie.
#pragma once

#include <vector>

#include "dispatch/executor.h"

namespace fp8 {

// Why a kernel reads a copy of a tensor.
enum class CopyCause : uint8_t {
  ragged_k,
  layout,
  alignment,
  scale_type,
  gather,
  k_groups,
  four_bit
};

struct CopyReport {
  const char* tensor;
  CopyCause cause;
};

// Gives a problem the strides that it will have, so that a kernel can be chosen before any copy.
class Packing {
 public:
  Packing(Problem& problem, const Device& device);

  // The copies that `run` would make for `kernel`.
  std::vector<CopyReport> report(const Kernel& kernel) const;

  // Makes the copies that `kernel` needs, and points the problem at them.
  void run(const Kernel& kernel, Executor& executor);

 private:
  struct Copy {
    Matrix* target;
    Matrix original;
    Pack job;
  };

  bool is_needed(const Copy& copy, const Kernel& kernel) const;
  bool widens_a(const Kernel& kernel) const;
  Pack& plan(Matrix& matrix, int rows, int columns, int stride, Type type);
  void plan_widening();
  void plan_operand(Operand& operand, int rows, int packed_k, const int32_t* row_map);

  Problem& problem_;
  int given_k_;
  std::vector<Copy> copies_;
};

}  // namespace fp8
