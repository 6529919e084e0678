// The overlay as the engine sees it: an accelerator that owns the expert tensors.
#pragma once

#include "domain/domain.h"
#include "ggml-backend-impl.h"

namespace hybrid {

// A `lead` that is one domain runs the blocks on its own thread, within its graph. Through the scheduler,
// each layer would wake the host's thread twice, which costs more than the dispatch itself.
ggml_backend_dev_t new_overlay_device(ggml_backend_reg_t reg, Domain* lead);

bool is_overlay(ggml_backend_buffer_type_t type);

}  // namespace hybrid
