// The form of the kernels that suits this processor.
#pragma once

#include "kernels/kernel.h"

namespace hybrid {

struct BestKernels {
    const Products& products;
    const Kernel &decode_attention, &prefill_attention, &sparse_attention, &indexer;
};

inline BestKernels best_kernels() {
#ifdef HYBRID_VNNI_FEATURE
    const BestKernels with_vnni{vnni::products, vnni::decode_attention, vnni::prefill_attention,
                                vnni::sparse_attention, vnni::indexer};
#endif
#ifdef HYBRID_ONLY_VNNI
    return with_vnni;
#else
#ifdef HYBRID_VNNI_FEATURE
    if (__builtin_cpu_supports(HYBRID_VNNI_FEATURE)) return with_vnni;
#endif
    return {basic::products, basic::decode_attention, basic::prefill_attention, basic::sparse_attention,
            basic::indexer};
#endif
}

}  // namespace hybrid
