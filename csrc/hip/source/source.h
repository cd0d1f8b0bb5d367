// Where an operand's tiles come from.
#pragma once

#include "core/tile_rows.h"
#include "hip/source/conversion.h"
#include "hip/tile/shared_tile.h"

namespace fp8::concepts {

// One thread's share of the tiles of an operand, on their way into shared memory. It is made from
// the matrix, the batch index, the TileRows that say which rows a tile holds, and K.
template <class T>
concept Source =
    requires(T source, const Matrix& matrix, typename T::Shared& tile, int k, int step) {
      { T::kCapabilities } -> std::convertible_to<Capabilities>;
      { T::reaches(matrix, 1) } -> std::same_as<bool>;  // Whether it can address so many such rows.
      T::kLoads, T::kStores;                            // Instructions for each step.
      source.load(step);
      source.load_ragged(step, k);  // For the step that may run past K.
      source.store(tile);
    };

}  // namespace fp8::concepts
