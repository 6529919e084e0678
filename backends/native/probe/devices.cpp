// The self-test. A GPU module hands float products to its vendor's BLAS library, which works even where the
// module has no code for the card. So the test also runs what a model runs: quantised products and attention.
#include <dlfcn.h>

#include <cmath>
#include <cstdio>
#include <filesystem>
#include <functional>
#include <random>
#include <stdexcept>
#include <string>
#include <vector>

#include "ggml-cpp.h"
#include "probe/probe.h"

namespace {

// Of squared error to squared result. Rounding the inputs of a product to 8 bits gives about 2e-5.
constexpr double TOLERANCE = 1e-3;
// Modules have one kernel for a few tokens and another for many. Tokens and rows fill no whole number of
// tiles, since a partial tile has code of its own.
constexpr int FEW = 1, MANY = 43;
constexpr int WIDTH = 512, ROWS = 132, EXPERT_ROWS = 36, EXPERTS = 4, CHOSEN = 2;
constexpr int HEAD = 128, HEADS = 4, KV_HEADS = 2, DEPTH = 256;

// The operands of one op, with the same values every time.
class Operands {
  public:
    // With `as_floats`, each holds as float32 what its own type would have rounded to.
    explicit Operands(bool as_floats) : as_floats_(as_floats) {}

    operator ggml_context*() const { return context_.get(); }

    ggml_tensor* random(ggml_type type, int width, int rows, int layers = 1) {
        std::vector<float> values(size_t(width) * rows * layers);
        for (float& value : values) value = std::uniform_real_distribution<float>(-1, 1)(generator_);
        if (type != GGML_TYPE_F32) {
            std::vector<char> blocks(ggml_row_size(type, int64_t(values.size())));
            ggml_quantize_chunk(type, values.data(), blocks.data(), 0, rows * layers, width, nullptr);
            if (!as_floats_) return holding(blocks, type, width, rows, layers);
            ggml_get_type_traits(type)->to_float(blocks.data(), values.data(), int64_t(values.size()));
        }
        return holding(values, GGML_TYPE_F32, width, rows, layers);
    }

    template <class Value>
    ggml_tensor* holding(const std::vector<Value>& values, ggml_type type, int width, int rows, int layers) {
        ggml_tensor* tensor = ggml_new_tensor_3d(*this, type, width, rows, layers);
        const char* bytes = reinterpret_cast<const char*>(values.data());
        contents_.emplace_back(tensor, std::string(bytes, ggml_nbytes(tensor)));
        return tensor;
    }

    // Empty if the device fails.
    std::vector<float> compute(ggml_tensor* result, ggml_backend_t backend) const {
        ggml_cgraph* graph = ggml_new_graph(*this);
        ggml_build_forward_expand(graph, result);
        const ggml_backend_buffer_ptr buffer(ggml_backend_alloc_ctx_tensors(*this, backend));
        if (!buffer) return {};
        ggml_backend_buffer_clear(buffer.get(), 0);  // or an earlier answer could pass for this one
        for (const auto& [tensor, bytes] : contents_) {
            ggml_backend_tensor_set(tensor, bytes.data(), 0, bytes.size());
        }
        if (ggml_backend_graph_compute(backend, graph) != GGML_STATUS_SUCCESS) return {};
        std::vector<float> values(size_t(ggml_nelements(result)));
        ggml_backend_tensor_get(result, values.data(), 0, ggml_nbytes(result));
        return values;
    }

  private:
    bool as_floats_;
    std::minstd_rand generator_;
    ggml_context_ptr context_{ggml_init({8 * ggml_tensor_overhead() + ggml_graph_overhead(), nullptr, true})};
    std::vector<std::pair<ggml_tensor*, std::string>> contents_;
};

ggml_tensor* product(Operands& operands, ggml_type type, int tokens) {
    ggml_tensor* weights = operands.random(type, WIDTH, ROWS);
    return ggml_mul_mat(operands, weights, operands.random(GGML_TYPE_F32, WIDTH, tokens));
}

ggml_tensor* experts(Operands& operands, int tokens) {
    std::vector<int32_t> ids(size_t(CHOSEN * tokens));
    for (size_t i = 0; i < ids.size(); i++) ids[i] = int32_t((3 * i + 1) % EXPERTS);
    ggml_tensor* weights = operands.random(GGML_TYPE_Q8_0, WIDTH, EXPERT_ROWS, EXPERTS);
    ggml_tensor* input = operands.random(GGML_TYPE_F32, WIDTH, 1, tokens);
    return ggml_mul_mat_id(operands, weights, input, operands.holding(ids, GGML_TYPE_I32, CHOSEN, tokens, 1));
}

ggml_tensor* attention(Operands& operands, int tokens) {
    std::vector<ggml_fp16_t> causal(size_t(DEPTH * tokens));
    for (int i = 0; i < DEPTH * tokens; i++) {
        causal[i] = ggml_fp32_to_fp16(i % DEPTH > DEPTH - tokens + i / DEPTH ? -INFINITY : 0);
    }
    ggml_tensor* mask = operands.holding(causal, GGML_TYPE_F16, DEPTH, tokens, 1);
    ggml_tensor* queries = operands.random(GGML_TYPE_F32, HEAD, tokens, HEADS);
    ggml_tensor* keys = operands.random(GGML_TYPE_F16, HEAD, DEPTH, KV_HEADS);
    ggml_tensor* values = operands.random(GGML_TYPE_F16, HEAD, DEPTH, KV_HEADS);
    // This scale spreads the scores by about 1, so that the result depends on them.
    ggml_tensor* result = ggml_flash_attn_ext(operands, queries, keys, values, mask, 0.25f, 0, 0);
    ggml_prec_set_acc(result, GGML_PREC_F32);  // as the engine does
    return result;
}

struct Trial {
    std::function<ggml_tensor*(Operands&)> op;
    std::vector<float> expected;
};

// Alone on its thread, the CPU backend does not wait for cores that a server is using.
ggml_backend_ptr open(ggml_backend_dev_t device) {
    ggml_backend_ptr backend(ggml_backend_dev_init(device, nullptr));
    if (backend && ggml_backend_dev_type(device) == GGML_BACKEND_DEVICE_TYPE_CPU) {
        reinterpret_cast<ggml_backend_set_n_threads_t>(ggml_backend_reg_get_proc_address(
            ggml_backend_dev_backend_reg(device), "ggml_backend_set_n_threads"))(backend.get(), 1);
    }
    return backend;
}

// The answers come from the CPU's float32 code, so they test its quantised code as well.
std::vector<Trial> trials() {
    const ggml_backend_ptr cpu = open(ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU));
    std::vector<Trial> made;
    const auto add = [&](const auto& op) {
        Operands operands(true);
        made.push_back({op, operands.compute(op(operands), cpu.get())});
    };
    for (const int tokens : {FEW, MANY}) {
        for (const ggml_type type : {GGML_TYPE_F16, GGML_TYPE_Q4_K, GGML_TYPE_Q6_K}) {
            add([=](Operands& operands) { return product(operands, type, tokens); });
        }
        add([=](Operands& operands) { return experts(operands, tokens); });
        add([=](Operands& operands) { return attention(operands, tokens); });
    }
    return made;
}

bool agree(const std::vector<float>& result, const std::vector<float>& expected) {
    if (result.size() != expected.size()) return false;
    double error = 0, size = 0;
    for (size_t i = 0; i < result.size(); i++) {
        error += (result[i] - expected[i]) * (result[i] - expected[i]);
        size += expected[i] * expected[i];
    }
    return error < TOLERANCE * size;  // which is false of a NaN
}

// The engine never gives a device an op that it declines, so those are left out.
bool computes_correctly(ggml_backend_dev_t device, const std::vector<Trial>& all) {
    const ggml_backend_ptr backend = open(device);
    if (!backend) return false;
    bool tried = false;
    for (const Trial& trial : all) {
        Operands operands(false);
        ggml_tensor* result = trial.op(operands);
        if (!ggml_backend_dev_supports_op(device, result)) continue;
        if (!agree(operands.compute(result, backend.get()), trial.expected)) return false;
        tried = true;
    }
    return tried;
}

// The engine passes over a module that does not load, and does not say why.
void require_modules_to_load() {
    for (const auto& entry : std::filesystem::directory_iterator(std::filesystem::current_path())) {
        const std::string name = entry.path().filename();
        if (name.rfind("libggml-", 0) != 0 || entry.path().extension() != ".so") continue;
        if (!dlopen(entry.path().c_str(), RTLD_NOW | RTLD_LOCAL))
            throw std::runtime_error(name + " does not load: " + dlerror());
    }
}

}  // namespace

int hybrid::probe::devices() {
    require_modules_to_load();
    ggml_backend_load_all();
    if (!ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU)) {
        throw std::runtime_error("the engine's CPU backend did not load");
    }
    const std::vector<Trial> all = trials();
    for (size_t i = 0; i < ggml_backend_dev_count(); i++) {
        ggml_backend_dev_t device = ggml_backend_dev_get(i);
        ggml_backend_dev_props props{};
        ggml_backend_dev_get_props(device, &props);
        std::printf("device\t%s\t%s\t%s\t%s\t%zu\t%zu\t%d\n", props.name,
                    ggml_backend_reg_name(ggml_backend_dev_backend_reg(device)), props.description,
                    props.device_id ? props.device_id : "", props.memory_total, props.memory_free,
                    computes_correctly(device, all));
    }
    return 0;
}
