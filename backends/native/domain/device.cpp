#include "domain/device.h"

#include <algorithm>

namespace hybrid {
namespace {

struct Device {
    Domain domain;
    std::string description;
    ggml_backend_buffer_type buffer_type{};
};

Device& self(ggml_backend_dev_t device) { return *static_cast<Device*>(device->context); }

const char* name(ggml_backend_dev_t device) { return self(device).domain.settings.name.c_str(); }

void memory(ggml_backend_dev_t device, size_t* free, size_t* total) {
    const Domain& domain = self(device).domain;
    *total = domain.settings.capacity_bytes;
    *free = *total - std::min<size_t>(*total, domain.counters.held_bytes);
}

void properties(ggml_backend_dev_t device, ggml_backend_dev_props* props) {
    *props = {};
    props->name = name(device);
    props->description = self(device).description.c_str();
    props->type = ggml_backend_dev_type(device);
    memory(device, &props->memory_free, &props->memory_total);
    // The engine overlaps pipeline stages only on devices that have the first two. Without the third it
    // would read its huge look-up tables into memory.
    props->caps.async = props->caps.events = props->caps.mmap_support = true;
}

bool supports_op(ggml_backend_dev_t device, const ggml_tensor* op) {
    self(device).domain.packing.observe(op);
    return ggml_backend_dev_supports_op(ggml_backend_reg_dev_get(ggml_backend_cpu_reg(), 0), op);
}

}  // namespace

Domain* domain_of(ggml_backend_dev_t device) {
    return device && device->iface.get_name == name ? &self(device).domain : nullptr;
}

ggml_backend_dev_t new_domain_device(ggml_backend_reg_t reg, const DomainConfig& settings) {
    const std::string description = "CPU domain, " + std::to_string(settings.cpus.size()) + " threads";
    auto* device = new ggml_backend_device{{}, reg, new Device{Domain(settings), description}};
    self(device).buffer_type = domain_buffer_type(device);

    ggml_backend_device_i& face = device->iface;
    face.get_name = name;
    face.get_description = [](ggml_backend_dev_t d) { return self(d).description.c_str(); };
    face.get_memory = memory;
    face.get_type = [](ggml_backend_dev_t) {
        return GGML_BACKEND_DEVICE_TYPE_GPU;
    };  // only GPUs are given layers
    face.get_props = properties;
    face.init_backend = [](ggml_backend_dev_t d, const char*) { return new_domain_stream(d); };
    face.get_buffer_type = [](ggml_backend_dev_t d) { return &self(d).buffer_type; };
    face.supports_op = supports_op;
    face.supports_buft = [](ggml_backend_dev_t d, ggml_backend_buffer_type_t type) {
        const auto& guest = self(d).domain.guest;
        return type->device == d || (guest && guest->type == type);
    };
    face.event_new = [](ggml_backend_dev_t d) { return new ggml_backend_event{d, new Queue::Ticket(0)}; };
    face.event_free = [](ggml_backend_dev_t, ggml_backend_event_t event) {
        delete &ticket_of(event);
        delete event;
    };
    face.event_synchronize = [](ggml_backend_dev_t d, ggml_backend_event_t event) {
        self(d).domain.queue.wait_for(ticket_of(event));
    };
    return device;
}

}  // namespace hybrid
