#include "domain/domain.h"

#include <algorithm>

#include "ggml-impl.h"

namespace hybrid {
namespace {

ggml_threadpool* new_threads(const std::vector<int>& cpus) {
    ggml_threadpool_params params = ggml_threadpool_params_default(int(cpus.size()));
    // ggml's mask has a fixed size. Beyond it, threads move freely among the domain's cores.
    params.strict_cpu = *std::max_element(cpus.begin(), cpus.end()) < GGML_MAX_N_THREADS;
    if (params.strict_cpu) {
        for (const int cpu : cpus) params.cpumask[cpu] = true;
    }
    return ggml_threadpool_new(&params);
}

bool only_experts(const ggml_cgraph* graph) {
    const auto has = [&](ggml_op op) {
        return std::any_of(graph->nodes, graph->nodes + graph->n_nodes,
                           [&](auto* node) { return node->op == op; });
    };
    return has(GGML_OP_MUL_MAT_ID) && !has(GGML_OP_MUL_MAT);
}

}  // namespace

Domain::Domain(const DomainConfig& given)
    : settings(given),
      counters(
          *reinterpret_cast<DomainCounters*>(publish(given.name, sizeof(DomainCounters) / sizeof(Count)))),
      queue(given.cpus) {}

std::unique_ptr<Pages> Domain::map(size_t size) {
    auto pages = std::make_unique<Pages>(size, settings.node);
    if (!pages->data()) return nullptr;
    if (!pages->placed()) {
        counters.first_touch = 1;
        queue.wait_for(queue.submit([&] { pages->touch(); }));
    }
    return pages;
}

Pages* Domain::allocate(size_t size) {
    const size_t held = counters.held_bytes.fetch_add(size);
    if (held + size <= settings.capacity_bytes) {
        if (auto pages = map(size)) return pages.release();
    }
    counters.held_bytes -= size;
    GGML_LOG_ERROR("hybrid: %s is out of memory: %zu MiB asked for, %zu of %zu MiB held\n",
                   settings.name.c_str(), size >> 20, held >> 20, settings.capacity_bytes >> 20);
    return nullptr;
}

void Domain::release(Pages* pages) {
    queue.drain();
    counters.held_bytes -= pages->size();
    delete pages;
}

Queue::Task Domain::prepare(const std::shared_ptr<Snapshot>& snapshot) {
    if (auto matrices = packing.adopt(snapshot->graph()); !matrices.empty()) {
        queue.submit([this, matrices]() mutable {
            std::atomic<size_t> next{0};
            on_every_thread([&](int, int) {
                std::vector<char> scratch;
                for (size_t i; (i = next++) < matrices.size();) Packing::pack(matrices[i], scratch);
            });
        });
    }
    return [this, snapshot, experts = only_experts(snapshot->graph())] {
        if (snapshot->graph()->n_nodes == 0) return;
        const uint64_t start_ns = now_ns();
        run(snapshot->graph(), snapshot->plan);
        const uint64_t took_ns = now_ns() - start_ns;
        counters.graphs++;
        counters.busy_ns += took_ns;
        if (experts) counters.expert_ns += took_ns;
    };
}

void Domain::run(ggml_cgraph* graph, std::optional<ggml_cplan>& plan) {
    if (!threads_) threads_ = new_threads(settings.cpus);
    if (!plan) plan = ggml_graph_plan(graph, int(settings.cpus.size()), threads_);
    if (!work_ || work_->size() < plan->work_size) {
        work_.reset();
        work_ = map(plan->work_size + plan->work_size / 4);  // it grows with the context, a little at a time
        if (!work_) GGML_ABORT("hybrid: %s is out of memory for scratch space", settings.name.c_str());
    }
    plan->work_data = reinterpret_cast<uint8_t*>(work_->data());
    // Whoever submitted the graph has long returned, so there is nobody to give a failure to.
    if (ggml_graph_compute(graph, &*plan) != GGML_STATUS_SUCCESS) GGML_ABORT("hybrid: a graph failed");
}

void Domain::on_every_thread(const std::function<void(int, int)>& body) {
    if (settings.cpus.size() == 1) return body(0, 1);
    // ggml lends its threads only to a graph, so this is a graph of one custom op. The counter repeats the
    // ordering that ggml's barriers give, where ThreadSanitizer can see it.
    static_assert(sizeof(ggml_custom_op_params) <= GGML_MAX_OP_PARAMS);
    struct Call {
        const std::function<void(int, int)>& body;
        std::atomic<int> order{0};
    } call{body};
    const ggml_custom_op_t trampoline = [](ggml_tensor*, int index, int count, void* data) {
        auto& shared = *static_cast<Call*>(data);
        shared.order.load(std::memory_order_acquire);
        shared.body(index, count);
        shared.order.fetch_add(1, std::memory_order_release);
    };
    const ggml_custom_op_params params{trampoline, GGML_N_TASKS_MAX, &call};
    ggml_tensor op{};
    op.op = GGML_OP_CUSTOM;
    op.flags = GGML_TENSOR_FLAG_COMPUTE;
    std::fill_n(op.ne, GGML_MAX_DIMS, 1);
    ggml_set_op_params(&op, &params, sizeof params);
    ggml_tensor* nodes[] = {&op};
    ggml_cgraph graph{};
    graph.nodes = nodes;
    graph.n_nodes = 1;
    std::optional<ggml_cplan> plan;
    call.order.fetch_add(1, std::memory_order_release);
    run(&graph, plan);
    call.order.load(std::memory_order_acquire);
}

}  // namespace hybrid
