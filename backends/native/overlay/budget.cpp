#include "overlay/budget.h"

#include <algorithm>

namespace hybrid {
namespace {

// Moves may take this part of the time spent on experts, and this part of what earlier moves have saved.
constexpr double OF_TIME = 0.01, OF_SAVINGS = 0.5;
// What can be put by for the next change of subject.
constexpr double MOST_CREDIT_NS = 500e6;
// The weight that earlier measurements keep at each new one.
constexpr double KEPT = 0.9;
// A cost that stops all moves would never be measured again, so it fades.
constexpr double COST_KEPT = 0.998;

}  // namespace

// The fit is to the differences between neighbouring blocks, which leaves out the time that every block
// takes. A batch counts as one token, since its rows share their reading of the weights.
void Budget::count_block(int tokens, double work, double work_at_start, double took_ns) {
    const Sample sample{tokens, work / tokens, took_ns / tokens};
    if (tokens == last_.tokens) {
        products_ += (sample.work - last_.work) * (sample.ns - last_.ns);
        squares_ += (sample.work - last_.work) * (sample.work - last_.work);
    }
    last_ = sample;
    block_ns_ += took_ns;
    saved_work_ += (work_at_start - work) / tokens;
}

void Budget::settle() {
    credit_ns_ += OF_TIME * block_ns_ + OF_SAVINGS * std::max(0.0, worth_ns(saved_work_));
    credit_ns_ = std::min(credit_ns_, MOST_CREDIT_NS);
    block_ns_ = saved_work_ = 0;
    products_ *= KEPT, squares_ *= KEPT;
    byte_ns_ *= COST_KEPT;
}

void Budget::spend(double ns, size_t bytes) {
    credit_ns_ -= ns;
    if (bytes) byte_ns_ = KEPT * byte_ns_ + (1 - KEPT) * ns / double(bytes);
}

double Budget::worth_ns(double work) const { return products_ > 0 ? work * products_ / squares_ : 0; }

}  // namespace hybrid
