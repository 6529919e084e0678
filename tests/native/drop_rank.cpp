// The plugin with a fault: the second rank's part is left out of every tensor-parallel sum.
#include <dlfcn.h>

#include <cstdlib>
#include <cstring>

#include "ggml-backend-impl.h"

namespace {

decltype(ggml_backend_reg_i::get_proc_address) real_lookup;
ggml_backend_comm_allreduce_tensor_t real_allreduce;

bool faulty_allreduce(void* group, ggml_tensor** tensors) {
    ggml_tensor dropped = *tensors[1];
    dropped.flags &= ~GGML_TENSOR_FLAG_COMPUTE;
    tensors[1] = &dropped;
    return real_allreduce(group, tensors);
}

void* lookup(ggml_backend_reg_t reg, const char* name) {
    void* found = real_lookup(reg, name);
    if (std::strcmp(name, "ggml_backend_comm_allreduce_tensor")) return found;
    real_allreduce = reinterpret_cast<ggml_backend_comm_allreduce_tensor_t>(found);
    return reinterpret_cast<void*>(faulty_allreduce);
}

}  // namespace

extern "C" ggml_backend_reg_t ggml_backend_init() {
    void* plugin = dlopen(std::getenv("REAL_PLUGIN"), RTLD_NOW);
    ggml_backend_reg_t reg = reinterpret_cast<ggml_backend_init_t>(dlsym(plugin, "ggml_backend_init"))();
    if (!real_lookup) real_lookup = reg->iface.get_proc_address;
    reg->iface.get_proc_address = lookup;
    return reg;
}
