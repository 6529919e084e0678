// FLASH_ATTN_EXT. All the query heads of a KV head go through its keys together, so the cache is read once.
//
// A job is some tokens of one sequence, some KV heads, and every so-manyth tile of the keys. In decode a job
// has all the heads, since they lie side by side in the cache, and the threads divide the keys.
#include <cfloat>

#include "kernels/attention_tile.h"

namespace hybrid::HYBRID_ISA {
namespace {

constexpr int MAX_ROWS = 96;       // query rows that share the conversion of a tile
constexpr int IN_PLACE_ROWS = 12;  // up to here, converting on every use costs less than a copy
constexpr int FEW_TOKENS = 4;      // decode, with or without drafts
constexpr int TILE_VALUES = 4096;  // as floats, half of a 32 KiB L1
constexpr int MAX_WIDTH = 1024;

class Attention {
  public:
    Attention(const ggml_tensor* op, int threads)
        : op_(op),
          q_(op->src[0]),
          k_(op->src[1]),
          v_(op->src[2]),
          mask_(op->src[3]),
          sinks_(op->src[4]),
          cells_(op->src[5]),
          sharing_(int(q_->ne[2] / k_->ne[2])),
          keys_(cells_ ? cells_->ne[0] : k_->ne[1]),
          tokens_(int(std::min<int64_t>(q_->ne[1], MAX_ROWS / sharing_))),
          blocks_(ceil_div(q_->ne[1], tokens_)),
          few_(q_->ne[1] <= FEW_TOKENS),
          in_place_(tokens_ * sharing_ <= IN_PLACE_ROWS && k_->type == GGML_TYPE_F16 &&
                    v_->type == GGML_TYPE_F16),
          tile_keys_(in_place_ ? MAX_KEYS : std::clamp(TILE_VALUES / int(k_->ne[0]) / 16 * 16, 16, MAX_KEYS)),
          running_bytes_(sizeof(Running) + size_t(v_->ne[0]) * sizeof(float)) {
        const int64_t tiles = ceil_div(keys_, tile_keys_);
        heads_ = few_ && tiles * q_->ne[3] >= threads ? int(k_->ne[2]) : 1;
        units_ = q_->ne[3] * blocks_ * (k_->ne[2] / heads_);
        // Sequences differ in length, so in decode there are more parts than threads.
        parts_ = std::clamp<int64_t>((few_ ? 8 : 2) * threads / units_, 1, std::min<int64_t>(threads, tiles));
        job_bytes_ = size_t(heads_ * sharing_ * tokens_) * running_bytes_;
    }

    size_t scratch_bytes(int threads) const {
        return job_bytes_ * size_t(parts_ > 1 ? units_ * parts_ : threads);
    }

    void run(const Thread& thread) const {
        if (!few_) thread.open_jobs();
        for (int64_t job = thread.index; job < units_ * parts_;
             job = few_ ? job + thread.count : thread.next_job()) {
            char* state = thread.scratch + job_bytes_ * size_t(parts_ > 1 ? job : thread.index);
            const Unit unit = unit_of(job / parts_);
            attend(unit, (job + job / parts_) % parts_,
                   state);  // rotated, since short sequences have one tile
            for (int row = 0; parts_ == 1 && row < rows_of(unit); row++) finish(unit, row, state);
        }
        if (parts_ == 1) return;
        thread.barrier();
        const int64_t rows = heads_ * sharing_ * tokens_;
        for (auto [n, end] = thread.share(units_ * rows); n < end; n++) {
            const Unit unit = unit_of(n / rows);
            if (n % rows < rows_of(unit))
                finish(unit, int(n % rows), thread.scratch + job_bytes_ * size_t(n / rows * parts_));
        }
    }

  private:
    // Its rows go by query head, then by token.
    struct Unit {
        int64_t sequence, first_token, first_head;
        int tokens;
    };

    // Later tokens see more keys, so they go first.
    Unit unit_of(int64_t n) const {
        const int64_t groups = k_->ne[2] / heads_, first = (blocks_ - 1 - n / groups / q_->ne[3]) * tokens_;
        return {n / groups % q_->ne[3], first, n % groups * heads_,
                int(std::min<int64_t>(tokens_, q_->ne[1] - first))};
    }
    int rows_of(const Unit& unit) const { return heads_ * sharing_ * unit.tokens; }
    Running* running(char* state, int row) const {
        return reinterpret_cast<Running*>(state + size_t(row) * running_bytes_);
    }

    int64_t sequence_in(const ggml_tensor* cache, const Unit& unit) const {
        return unit.sequence / (q_->ne[3] / cache->ne[3]);
    }
    size_t next_tile(const ggml_tensor* cache) const { return size_t(parts_ * tile_keys_) * cache->nb[1]; }

    struct Tile {
        alignas(CACHE_LINE) float masks[MAX_ROWS][MAX_KEYS];
        int64_t cells[MAX_KEYS];
        int count;  // a multiple of LANES; 0 if no token sees any of its keys
    };

    void read_tile(const Unit& unit, int64_t first, Tile& tile) const {
        const int present = int(std::min<int64_t>(tile_keys_, keys_ - first));
        const int32_t* cells = cells_ ? row_of<int32_t>(cells_, unit.sequence) + first : nullptr;
        tile.count = 0;
        for (int token = 0; token < unit.tokens; token++) {
            float* mask = tile.masks[token];
            const auto* given = mask_ ? row_of<ggml_fp16_t>(mask_, unit.first_token + token, 0,
                                                            unit.sequence % mask_->ne[3]) +
                                            first
                                      : nullptr;
            for (int at = 0; given && at < tile_keys_; at += 32)
                __builtin_prefetch(given + parts_ * tile_keys_ + at, 0, 2);
            int key = 0;
            for (; key + LANES <= present; key += LANES)
                store(mask + key, given ? load_halves(given + key) : Floats{});
            for (; key < tile_keys_; key++)
                mask[key] = key >= present ? -INFINITY : given ? ggml_fp16_to_fp32(given[key]) : 0;
            for (key = 0; cells && key < present; key++) {
                if (cells[key] < 0) mask[key] = -INFINITY;
            }
            for (key = tile_keys_; key > tile.count; key -= LANES) {
                if (largest(load_floats(mask + key - LANES)) > -INFINITY) tile.count = key;
            }
        }
        for (int key = 0; key < tile.count; key++) {
            const int real = std::min(key, present - 1);
            tile.cells[key] = cells ? std::max(0, cells[real]) : first + real;
        }
    }

    template <typename E>
    void point_at(CacheRows<E>& to, const ggml_tensor* cache, const Unit& unit, int64_t head,
                  const Tile& tile, [[maybe_unused]] float* copy) const {
        const char* base = row_of<char>(cache, 0, head, sequence_in(cache, unit));
        const int width = to.width = int(cache->ne[0]);
        [[maybe_unused]] const size_t row_bytes = ggml_row_size(cache->type, width);
        to.count = tile.count;
        for (int key = 0; key < tile.count; key++) {
            const char* row = base + size_t(tile.cells[key]) * cache->nb[1];
            if constexpr (std::is_same_v<E, float>) {
                float* converted = copy + key * width;
                for (size_t at = 0; at < row_bytes; at += CACHE_LINE)
                    __builtin_prefetch(row + next_tile(cache) + at, 0, 2);
                if (cache->type != GGML_TYPE_F16)
                    ggml_get_type_traits(cache->type)->to_float(row, converted, width);
                else
                    for (int at = 0; at < width; at += LANES)
                        store(converted + at, load_halves(row + 2 * at));
                to.rows[key] = converted;
            } else {
                to.rows[key] = reinterpret_cast<const E*>(row);
            }
        }
    }

    template <typename E>
    void attend_head(const Unit& unit, int head, const Tile& tile, char* state, Lookahead* ahead) const {
        QueryRow rows[MAX_ROWS];
        alignas(CACHE_LINE) float copy[std::is_same_v<E, float> ? 16 * MAX_WIDTH : 1];
        const int64_t kv_head = unit.first_head + head;
        int count = 0;
        for (int n = 0; n < sharing_; n++) {
            for (int token = 0; token < unit.tokens; token++, count++) {
                rows[count].query =
                    row_of(q_, unit.first_token + token, kv_head * sharing_ + n, unit.sequence);
                rows[count].mask = tile.masks[token];
                rows[count].running = running(state, head * sharing_ * unit.tokens + count);
            }
        }
        CacheRows<E> cache;
        point_at(cache, k_, unit, kv_head, tile, copy);
        in_groups(rows, count, [&](QueryRow* group, auto size) {
            score<size()>(group, cache, group == rows ? ahead : nullptr);
        });
        const float scale = load<float>(op_->op_params), cap = load<float>(op_->op_params + 2);
        for (int row = 0; row < count; row++) weigh(rows[row], tile.count, int(v_->ne[0]), scale, cap);
        point_at(cache, v_, unit, kv_head, tile, copy);
        in_groups(rows, count, [&](QueryRow* group, auto size) {
            add_values<size()>(group, cache, group == rows ? ahead : nullptr);
        });
    }

    void attend(const Unit& unit, int64_t part, char* state) const {
        std::memset(state, 0, size_t(rows_of(unit)) * running_bytes_);
        // Finite, so that a row whose keys are all masked so far gets weights of 0 and not NaN.
        for (int row = 0; row < rows_of(unit); row++) running(state, row)->top = -FLT_MAX;
        Tile tile;
        for (int64_t first = part * tile_keys_; first < keys_; first += parts_ * tile_keys_) {
            read_tile(unit, first, tile);
            if (!tile.count) continue;
            const auto next = [&](const ggml_tensor* cache, int key) {
                return row_of<char>(cache, tile.cells[0] + key, 0, sequence_in(cache, unit)) +
                       next_tile(cache);
            };
            Lookahead ahead{{next(k_, 0), next(v_, 0), next(k_, MAX_KEYS / 2), next(v_, MAX_KEYS / 2)}};
            for (int head = 0; head < heads_; head++) {
                if (in_place_)
                    attend_head<ggml_fp16_t>(unit, head, tile, state, heads_ == k_->ne[2] ? &ahead : nullptr);
                else
                    attend_head<float>(unit, head, tile, state, nullptr);
            }
        }
    }

    // Joins a row's parts, which lie one job apart. A sink takes a share of the weight and adds no value.
    void finish(const Unit& unit, int row, char* state) const {
        const int64_t head = unit.first_head * sharing_ + row / unit.tokens;
        const auto part_of = [&](int64_t part) { return running(state + size_t(part) * job_bytes_, row); };
        const float sink = sinks_ ? row_of(sinks_, 0)[head] : -INFINITY;
        float top = sink;
        for (int64_t part = 0; part < parts_; part++) top = std::max(top, part_of(part)->top);
        const auto weight = [&](float score) { return exponential(splat(score - top))[0]; };
        float total = weight(sink);
        for (int64_t part = 0; part < parts_; part++)
            total += part_of(part)->total * weight(part_of(part)->top);
        float* result = row_of(op_, head, unit.first_token + row % unit.tokens, unit.sequence);
        for (int64_t part = 0; part < parts_; part++) {
            const float factor = total == 0 ? 0 : weight(part_of(part)->top) / total;
            for (int at = 0; at < v_->ne[0]; at += LANES) {
                store(result + at, load_floats(part_of(part)->values() + at) * factor +
                                       (part ? load_floats(result + at) : Floats{}));
            }
        }
    }

    const ggml_tensor *op_, *q_, *k_, *v_, *mask_, *sinks_, *cells_;
    const int sharing_;  // query heads for each KV head
    const int64_t keys_;
    const int tokens_;
    const int64_t blocks_;
    const bool few_, in_place_;
    const int tile_keys_;
    const size_t running_bytes_;
    int heads_;
    int64_t units_, parts_;
    size_t job_bytes_;
};

bool takes(const ggml_tensor* op) {
    if (op->op != GGML_OP_FLASH_ATTN_EXT) return false;
    const ggml_tensor *q = op->src[0], *k = op->src[1], *v = op->src[2], *mask = op->src[3];
    const auto readable = [](const ggml_tensor* t) {
        return ggml_get_type_traits(t->type)->to_float && t->ne[0] % 16 == 0 && t->ne[0] <= MAX_WIDTH &&
               !ggml_is_empty(t);
    };
    const bool alibi = load<float>(op->op_params + 1) != 0;
    return q->type == GGML_TYPE_F32 && !ggml_is_empty(q) && readable(k) && readable(v) &&
           v->ne[0] <= 4 * k->ne[0] && k->ne[2] == v->ne[2] && q->ne[2] / k->ne[2] <= MAX_ROWS && !alibi &&
           (!mask || (mask->type == GGML_TYPE_F16 && mask->ne[2] == 1));
}

}  // namespace

const Kernel attention{
    takes, [](const ggml_tensor* op, int threads) { return Attention(op, threads).scratch_bytes(threads); },
    [](const Thread& thread, ggml_tensor* op) { Attention(op, thread.count).run(thread); }};

}  // namespace hybrid::HYBRID_ISA
