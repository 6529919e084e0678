#include "domain/allreduce.h"

#include <algorithm>
#include <cstring>

#include "domain/device.h"

namespace hybrid {
namespace {

// Slices are whole cache lines, so that no two threads write to one.
constexpr size_t LINE_VALUES = 16;
// A block of the sum stays in L1 while every rank's part is added to it.
constexpr size_t BLOCK_VALUES = 1024;
// Below this, waking a domain's other threads takes longer than they save.
constexpr size_t THREADED_VALUES = 32 * 1024;

struct Group {
    std::vector<Domain*> ranks;
    Progress arrivals{};
    uint64_t queued_arrivals = 0;
};

struct Sum {
    std::vector<const float*> terms;
    std::vector<float*> targets;
};

struct Slice {
    size_t start, end;

    Slice part(size_t index, size_t count) const {
        const size_t lines = (end - start + LINE_VALUES - 1) / LINE_VALUES;
        const auto edge = [&](size_t n) { return std::min(end, start + lines * n / count * LINE_VALUES); };
        return {edge(index), edge(index + 1)};
    }
};

// Terms are added in rank order whoever adds them, so every rank gets the same bits, on every run.
void add_up(const Sum& sum, Slice slice) {
    for (size_t at = slice.start; at < slice.end; at += BLOCK_VALUES) {
        const size_t count = std::min(BLOCK_VALUES, slice.end - at);
        float block[BLOCK_VALUES];
        std::fill_n(block, count, 0.0f);
        for (const float* term : sum.terms) {
            for (size_t i = 0; i < count; i++) block[i] += term[at + i];
        }
        for (float* target : sum.targets) std::memcpy(target + at, block, count * sizeof(float));
    }
}

// One rank's part: it alone reads and writes `slice`, in every rank's tensor.
void reduce(Group& group, Domain& rank, const Sum& sum, Slice slice, uint64_t all_here) {
    group.arrivals.advance();
    group.arrivals.wait_for(all_here);
    const Timer timer(rank.counters.reduction_ns);
    if (slice.end - slice.start < THREADED_VALUES) {
        add_up(sum, slice);
    } else {
        rank.on_every_thread(
            [&](int index, int count) { add_up(sum, slice.part(size_t(index), size_t(count))); });
    }
    rank.counters.reductions++;
    group.arrivals.advance();
    group.arrivals.wait_for(all_here + group.ranks.size());
}

}  // namespace

void* group_new(ggml_backend_t* ranks, size_t count) {
    std::vector<Domain*> domains;
    for (size_t i = 0; i < count; i++) {
        Domain* domain = domain_of(ranks[i]->device);
        if (!domain || std::count(domains.begin(), domains.end(), domain)) return nullptr;
        domains.push_back(domain);
    }
    return new Group{domains};
}

void group_free(void* group) {
    for (Domain* rank : static_cast<Group*>(group)->ranks) rank->queue.drain();
    delete static_cast<Group*>(group);
}

bool group_allreduce(void* opaque, ggml_tensor** tensors) {
    Group& group = *static_cast<Group*>(opaque);
    const size_t count = group.ranks.size();
    const auto sum = std::make_shared<Sum>();
    for (size_t i = 0; i < count; i++) {
        const ggml_tensor* tensor = tensors[i];
        if (tensor->type != GGML_TYPE_F32 || !ggml_is_contiguous(tensor) ||
            !ggml_are_same_shape(tensor, tensors[0])) {
            return false;
        }
        // A rank that has no slice of the weights has computed nothing.
        if (tensor->flags & GGML_TENSOR_FLAG_COMPUTE) sum->terms.push_back(static_cast<float*>(tensor->data));
        sum->targets.push_back(static_cast<float*>(tensor->data));
    }
    // Two groups over the same domains would wait for each other if their queues disagreed on the order.
    static std::mutex in_order;
    const std::lock_guard lock(in_order);
    const uint64_t all_here = group.queued_arrivals + count;
    group.queued_arrivals += 2 * count;
    for (size_t i = 0; i < count; i++) {
        Domain& rank = *group.ranks[i];
        const Slice slice = Slice{0, size_t(ggml_nelements(tensors[0]))}.part(i, count);
        rank.queue.submit(
            [&group, &rank, sum, slice, all_here] { reduce(group, rank, *sum, slice, all_here); });
    }
    return true;
}

}  // namespace hybrid
