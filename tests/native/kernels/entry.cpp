// Makes a plugin of the kernels alone.
#include "kernels/hook.h"

extern "C" void* ggml_backend_init() { return hybrid::install_kernels(false), nullptr; }
