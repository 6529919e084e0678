// A GPU backend for a card that is not here. It has its own buffers and a PCI address, as the real one
// does, and computes on the CPU. Compiled once for each vendor, with REGISTRY, ADDRESS and MASK defined.
//
// STAND_IN_CLASH makes it crash beside the other vendor's module; STAND_IN_BROKEN names a registry that
// computes nothing. While the file that STAND_IN_FAULT names exists, the CUDA card has the fault written in
// it.
#include <unistd.h>

#include <cstdlib>
#include <cstring>
#include <fstream>
#include <string>

#include "ggml-backend-impl.h"
#include "ggml-cpu.h"

namespace {

ggml_backend_dev_t cpu() { return ggml_backend_reg_dev_get(ggml_backend_cpu_reg(), 0); }
const char* name() { return REGISTRY "0"; }

bool has_fault(const char* fault) {
    std::string written;
    if (const char* file = std::getenv("STAND_IN_FAULT")) std::ifstream(file) >> written;
    return written == fault && !std::strcmp(REGISTRY, "CUDA");
}

ggml_backend_reg reg{GGML_BACKEND_API_VERSION, {}, nullptr};
ggml_backend_device device{{}, &reg, nullptr};
ggml_backend_buffer_type memory{{}, &device, nullptr};

ggml_backend_t open(ggml_backend_dev_t, const char*) {
    const bool both = ggml_backend_reg_by_name("CUDA") && ggml_backend_reg_by_name("ROCm");
    if (both && std::getenv("STAND_IN_CLASH")) std::abort();
    static ggml_guid guid = {1};
    ggml_backend_t backend = ggml_backend_cpu_init();
    ggml_backend_cpu_set_n_threads(backend, 1);
    backend->guid = &guid;
    backend->device = &device;
    static const auto compute = backend->iface.graph_compute;
    backend->iface.graph_compute = [](ggml_backend_t self, ggml_cgraph* graph) {
        while (has_fault("hangs")) sleep(1);
        return has_fault("lost") ? GGML_STATUS_FAILED : compute(self, graph);
    };
    const char* broken = std::getenv("STAND_IN_BROKEN");
    if (broken && !std::strcmp(broken, REGISTRY)) {
        backend->iface.graph_compute = [](ggml_backend_t, ggml_cgraph*) { return GGML_STATUS_SUCCESS; };
    }
    return backend;
}

}  // namespace

extern "C" ggml_backend_reg_t ggml_backend_init() {
    memory.iface.get_name = [](ggml_backend_buffer_type_t) { return name(); };
    memory.iface.get_alignment = [](ggml_backend_buffer_type_t) { return size_t(64); };
    memory.iface.alloc_buffer = [](ggml_backend_buffer_type_t type, size_t size) -> ggml_backend_buffer_t {
        if (has_fault("full") && size > (1 << 20)) return nullptr;
        ggml_backend_buffer_t buffer = ggml_backend_buft_alloc_buffer(ggml_backend_cpu_buffer_type(), size);
        buffer->buft = type;
        return buffer;
    };
    device.iface.get_name = device.iface.get_description = [](ggml_backend_dev_t) { return name(); };
    device.iface.get_memory = [](ggml_backend_dev_t, size_t* free, size_t* total) {
        *free = *total = 1ul << 32;
    };
    device.iface.get_type = [](ggml_backend_dev_t) { return GGML_BACKEND_DEVICE_TYPE_GPU; };
    device.iface.get_props = [](ggml_backend_dev_t self, ggml_backend_dev_props* props) {
        props->name = props->description = name();
        props->device_id = ADDRESS;
        props->type = GGML_BACKEND_DEVICE_TYPE_GPU;
        props->caps.mmap_support = true;
        ggml_backend_dev_memory(self, &props->memory_free, &props->memory_total);
    };
    device.iface.init_backend = open;
    device.iface.get_buffer_type = [](ggml_backend_dev_t) { return &memory; };
    device.iface.supports_op = [](ggml_backend_dev_t, const ggml_tensor* op) {
        return ggml_backend_dev_supports_op(cpu(), op);
    };
    device.iface.supports_buft = [](ggml_backend_dev_t, ggml_backend_buffer_type_t type) {
        return type == &memory;
    };
    device.iface.offload_op = [](ggml_backend_dev_t, const ggml_tensor* op) {
        return op->op == GGML_OP_MUL_MAT_ID && op->ne[2] >= 32;
    };
    reg.iface.get_name = [](ggml_backend_reg_t) { return REGISTRY; };
    reg.iface.get_device_count = [](ggml_backend_reg_t) {
        return size_t(std::getenv(MASK) && !std::strncmp(std::getenv(MASK), "GPU-", 4));
    };
    reg.iface.get_device = [](ggml_backend_reg_t, size_t) { return &device; };
    return &reg;
}
