// Copies the operands that a GPU kernel cannot read as they lie.
#pragma once

#include <vector>

#include "dispatch/executor.h"

namespace fp8 {

// Gives a problem the strides that it will have, so that a kernel can be chosen before any copy.
class Packing {
 public:
  Packing(Problem& problem, const Device& device);

  // Makes the copies that `kernel` needs, and points the problem at them.
  void run(const Kernel& kernel, Executor& executor);

 private:
  Pack& plan(Matrix& matrix, int rows, int columns, int stride, Type type);
  void plan_operand(Operand& operand, int rows, int packed_k, const int32_t* row_map);

  struct Copy {
    Matrix* target;
    Matrix original;
    Pack job;
  };

  Problem& problem_;
  std::vector<Copy> copies_;
};

}  // namespace fp8
