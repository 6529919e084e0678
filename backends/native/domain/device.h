// A domain as the engine sees it: a device with its own buffers, like a GPU.
#pragma once

#include "domain/domain.h"
#include "ggml-backend-impl.h"

namespace hybrid {

ggml_backend_dev_t new_domain_device(ggml_backend_reg_t reg, const DomainConfig& settings);

// Null if it is some other device.
Domain* domain_of(ggml_backend_dev_t device);

// In buffer.cpp and stream.cpp.
ggml_backend_buffer_type domain_buffer_type(ggml_backend_dev_t device);
ggml_backend_t new_domain_stream(ggml_backend_dev_t device);
// Changes how one of a domain's backends turns a graph into a task. Null restores the usual way.
void prepare_with(ggml_backend_t backend, Preparer preparer);

// An event is a place in its domain's queue.
inline Queue::Ticket& ticket_of(ggml_backend_event_t event) {
    return *static_cast<Queue::Ticket*>(event->context);
}

}  // namespace hybrid
