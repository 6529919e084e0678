#include <algorithm>

#include "case.h"

namespace {

struct Shape {
    int width, value_width, heads, kv_heads, tokens, keys, sequences = 1;
    ggml_type type = GGML_TYPE_F16;
    bool masked = true, sinks = false, cells = false;
    float cap = 0, scale = 0.9f;
};

void check(const Shape& s) {
    Case test;
    const int caches = s.cells ? 1 : s.sequences;
    ggml_tensor* q = ggml_new_tensor_4d(test, GGML_TYPE_F32, s.width, s.heads, s.tokens, s.sequences);
    ggml_tensor* k = ggml_new_tensor_4d(test, s.type, s.width, s.kv_heads, s.keys, caches);
    ggml_tensor* v = ggml_new_tensor_4d(test, s.type, s.value_width, s.kv_heads, s.keys, caches);
    ggml_tensor* mask = ggml_new_tensor_4d(test, GGML_TYPE_F16, s.keys, s.tokens, 1, s.sequences);
    ggml_tensor* sinks = ggml_new_tensor_1d(test, GGML_TYPE_F32, s.heads);
    ggml_tensor* cells = ggml_new_tensor_2d(test, GGML_TYPE_I32, s.keys, s.sequences);
    const auto by_head = [&](ggml_tensor* t) { return ggml_permute(test, t, 0, 2, 1, 3); };
    ggml_tensor* op = s.cells ? ggml_flash_attn_ext_rows(test, by_head(q), by_head(k), by_head(v), mask,
                                                         cells, s.scale, 0, s.cap)
                              : ggml_flash_attn_ext(test, by_head(q), by_head(k), by_head(v),
                                                    s.masked ? mask : nullptr, s.scale, 0, s.cap);
    if (s.sinks) ggml_flash_attn_ext_add_sinks(op, sinks);
    test.allocate();
    unsigned seed = 0;
    for (ggml_tensor* t : {q, k, v, sinks}) fill(t, ++seed);

    // Causal within a window. Each later sequence is shorter, and a third sees nothing at all.
    const auto bias = [&](int sequence, int token, int key) {
        const int last = (sequence == 2 ? 0 : s.keys / (sequence + 1) - 3) - s.tokens + token;
        return !s.masked ? 0 : key <= last && key > last - 150 ? 0.25f * float(key % 3) : -INFINITY;
    };
    const auto cell = [&](int sequence, int key) { return s.cells ? (key * 7 + sequence) % s.keys : key; };
    for (int n = 0; n < ggml_nelements(mask); n++) {
        static_cast<ggml_fp16_t*>(mask->data)[n] =
            ggml_fp32_to_fp16(bias(n / s.keys / s.tokens, n / s.keys % s.tokens, n % s.keys));
    }
    for (int n = 0; n < ggml_nelements(cells); n++)
        static_cast<int32_t*>(cells->data)[n] = n % s.keys == s.keys - 1 ? -1 : cell(n / s.keys, n % s.keys);

    const auto keys = as_doubles(s.type, k->data, ggml_nelements(k)),
               values = as_doubles(s.type, v->data, ggml_nelements(v));
    Values expected;
    for (int row = 0; row < s.sequences * s.tokens * s.heads; row++) {
        const int head = row % s.heads, token = row / s.heads % s.tokens, sequence = row / s.heads / s.tokens;
        std::vector<double> sum(static_cast<size_t>(s.value_width));
        double total = s.sinks ? std::exp(double(ggml_get_data_f32(sinks)[head])) : 0;
        for (int key = 0; key < s.keys; key++) {
            const int at = (sequence % caches * s.keys + cell(sequence, key)) * s.kv_heads +
                           head / (s.heads / s.kv_heads);
            double score = 0;
            for (int i = 0; i < s.width; i++)
                score += ggml_get_data_f32(q)[row * s.width + i] * keys[size_t(at * s.width + i)] * s.scale;
            const double weight =
                std::exp((s.cap ? s.cap * std::tanh(score / s.cap) : score) + bias(sequence, token, key));
            total += weight;
            for (size_t i = 0; i < sum.size(); i++) sum[i] += weight * values[size_t(at) * sum.size() + i];
        }
        for (const double each : sum) expected.push_back(total ? float(each / total) : 0);
    }
    test.run(op, [&](const Values& found) {
        if (const double error = relative_error(found, expected); !(error < 3e-5))
            GGML_ABORT("attention, width %d, %d tokens, %d keys: error %g", s.width, s.tokens, s.keys, error);
    });
}

}  // namespace

void test_attention() {
    for (const int tokens : {1, 3, 7, 41}) {
        check({64, 64, 9, 3, tokens, 256});
        Shape odd{80, 48, 4, 2, tokens, 203, 3};
        check(odd);
        odd.sinks = odd.cells = true;
        odd.cap = 2;
        check(odd);
    }
    check({256, 256, 8, 1, 1, 300});
    check({576, 512, 20, 1, 2, 70});
    check({32, 32, 2, 2, 100, 100, 1, GGML_TYPE_BF16, false});
    check({64, 64, 4, 2, 1, 130, 2, GGML_TYPE_Q8_0});
    Shape sharp{64, 64, 2, 1, 5, 200};  // scores far beyond what e^x can hold in 32 bits
    sharp.scale = 20;
    check(sharp);
}
