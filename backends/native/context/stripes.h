// Which part of a divided KV cache has each cell. Blocks of cells go to the parts in turn, so the parts are
// equally full at every depth. planner/pricing/context_parallel.py has the same arithmetic.
#pragma once

#include <cstdint>

#include "ggml.h"

namespace hybrid {

struct Stripes {
    static constexpr int64_t BLOCK = 32;
    // A card's fastest attention kernels need a multiple of this many keys.
    static constexpr int64_t PADDING = 256;

    size_t part_of(int64_t cell) const { return size_t(cell / BLOCK % parts); }
    int64_t within_part(int64_t cell) const { return cell / (BLOCK * parts) * BLOCK + cell % BLOCK; }
    // How many cells each part needs for the first so many of the whole.
    int64_t each_for(int64_t cells) const { return GGML_PAD((cells + parts - 1) / parts, PADDING); }

    int64_t parts;
};

}  // namespace hybrid
