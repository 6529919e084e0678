// Preloaded into llama-server. It counts the graphs with matrix products that each card is given, whatever
// its vendor and whether the engine or the overlay sends them.
//
// HYBRID_TALLY has the engine's names for the cards, with spaces between. The counts are in that order, in
// the file tally.counters of the working folder.
#include <dlfcn.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <iterator>
#include <sstream>
#include <string>
#include <vector>

#include "ggml-backend-impl.h"
#include "ggml-impl.h"

namespace {

struct Tally {
    std::vector<std::string> names;
    std::atomic<uint64_t>* counts;

    Tally() {
        const char* given = std::getenv("HYBRID_TALLY");
        std::istringstream words(given ? given : "");
        names.assign(std::istream_iterator<std::string>(words), {});
        const int file = open("tally.counters", O_RDWR | O_CLOEXEC);
        void* mapped =
            mmap(nullptr, names.size() * sizeof *counts, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
        if (mapped == MAP_FAILED) GGML_ABORT("hybrid: cannot map tally.counters");
        close(file);
        counts = static_cast<decltype(counts)>(mapped);
    }
};

bool multiplies(const ggml_tensor* node) {
    return (node->op == GGML_OP_MUL_MAT || node->op == GGML_OP_MUL_MAT_ID) && !ggml_is_empty(node) &&
           node->flags & GGML_TENSOR_FLAG_COMPUTE;
}

}  // namespace

ggml_status ggml_backend_graph_compute_async(ggml_backend_t backend, ggml_cgraph* graph) {
    static const auto real =
        reinterpret_cast<decltype(&ggml_backend_graph_compute_async)>(dlsym(RTLD_NEXT, __func__));
    static const Tally& tally = *new Tally;
    const auto card =
        std::find(tally.names.begin(), tally.names.end(), ggml_backend_dev_name(backend->device));
    if (card != tally.names.end() && std::any_of(graph->nodes, graph->nodes + graph->n_nodes, multiplies))
        tally.counts[card - tally.names.begin()]++;
    return real(backend, graph);
}
