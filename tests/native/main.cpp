#include <cstdio>

#include "check.h"
#include "ggml-cpu.h"

extern "C" ggml_backend_reg_t ggml_backend_init();

int main() {
    ggml_backend_register(ggml_backend_cpu_reg());
    ggml_backend_register(ggml_backend_init());
    test_threads();
    test_domains();
    test_overlay();
    test_context();
    std::puts("passed");
}
