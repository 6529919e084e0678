// Memory for weights and caches: bound to a NUMA node, and in huge pages where the system gives them.
#pragma once

#include <cstddef>

namespace hybrid {

class Pages {
  public:
    Pages(size_t size, int node);
    ~Pages();
    Pages(const Pages&) = delete;
    Pages& operator=(const Pages&) = delete;

    // Null if the system refused.
    char* data() const { return data_; }
    size_t size() const { return size_; }
    // False if a node was asked for and binding is forbidden, as in a container's default seccomp profile.
    bool placed() const { return placed_; }
    // Faults every page in, which puts it on the node of the calling thread.
    void touch() const;

  private:
    size_t size_, mapped_size_;
    void* mapping_;
    char* data_ = nullptr;
    bool placed_ = true;
};

}  // namespace hybrid
