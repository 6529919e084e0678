// The domains that are the ranks of one tensor-parallel model, joined through shared memory. These are the
// three functions that the engine's meta backend asks its first rank for.
#pragma once

#include "ggml-backend.h"

namespace hybrid {

// Null unless every rank is a domain. The engine then falls back on copies and additions.
void* group_new(ggml_backend_t* ranks, size_t count);
void group_free(void* group);

// Queues the replacement of each rank's tensor by the sum of all of them.
bool group_allreduce(void* group, ggml_tensor** tensors);

}  // namespace hybrid
