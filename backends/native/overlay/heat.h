// How busy each expert of a layer has been lately, and which two had best change places.
#pragma once

#include <optional>

#include "overlay/children.h"

namespace hybrid {

struct Swap {
    int hot, cold;
    // The work that it should save while the hot one stays busy. A unit is a row on a child of speed 1.
    double gain;
};

class Heat {
  public:
    explicit Heat(size_t experts) : heat_(experts), fresh_(experts) {}

    void count(size_t expert) { fresh_.at(expert)++; }
    // Takes in the counts since the last call, which were of `tokens` tokens.
    void settle(int tokens);
    // Only a difference that is beyond chance counts, and a faster child is never made the later to finish.
    std::optional<Swap> best_swap(const ExpertMap& expert_map, const MovingConfig& settings) const;

  private:
    std::vector<float> heat_, fresh_;
    double lasting_spans_ = 1;
};

}  // namespace hybrid
