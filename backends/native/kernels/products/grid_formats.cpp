#include "kernels/products/grid_formats.h"

#include "kernels/products/family.h"

namespace hybrid::HYBRID_ISA {

namespace {

// With AVX2 the variant says how a grid is read. Both ways have the same packing and inputs.
template <template <bool> typename F>
constexpr Format with_either_look_up(ggml_type type) {
    Format format = described<F<true>>(type);
    if constexpr (LANES == 8) {
        format.exact.multiply = [](const Tiles& tiles, const Column* columns, int64_t count) {
            (variant.gather_grids ? multiply_tiles<F<true>> : multiply_tiles<F<false>>)(tiles, columns,
                                                                                        count);
        };
    }
    return format;
}

}  // namespace

const Format* grid_format(ggml_type type) {
    static constexpr Format FAMILY[] = {
        described<IQ1_S>(GGML_TYPE_IQ1_S),
        described<IQ1_M>(GGML_TYPE_IQ1_M),
        with_either_look_up<IQ2_XXS>(GGML_TYPE_IQ2_XXS),
        described<IQ2_XS>(GGML_TYPE_IQ2_XS),
        described<IQ2_S>(GGML_TYPE_IQ2_S),
        with_either_look_up<IQ3_XXS>(GGML_TYPE_IQ3_XXS),
        described<IQ3_S>(GGML_TYPE_IQ3_S),
    };
    return find_in(FAMILY, type);
}

}  // namespace hybrid::HYBRID_ISA
