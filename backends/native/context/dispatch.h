// Has all the parts of the KV cache do a layer's step at once, and merges their results.
#pragma once

#include <deque>

#include "context/part.h"

namespace hybrid {

class Parts {
  public:
    Parts();
    void run(CacheStep step);

  private:
    bool has_new_mask(const ggml_tensor* attention);
    void merge(const ggml_tensor* attention);
    void merge(const ggml_tensor* attention, int64_t first_row, int64_t end_row) const;

    std::deque<Part> parts_;
    const ggml_tensor* last_mask_ = nullptr;
    int last_layer_ = 0;
};

}  // namespace hybrid
