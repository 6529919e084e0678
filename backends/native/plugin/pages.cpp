#include "plugin/pages.h"

#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cstdint>
#include <vector>

namespace hybrid {
namespace {

constexpr size_t HUGE_PAGE = size_t(2) << 20;
constexpr size_t SMALLEST_PAGE = 4096;
constexpr int MPOL_BIND = 2;

// The system call, so that building needs no libnuma.
bool bind(void* start, size_t size, int node) {
    constexpr size_t bits = 8 * sizeof(unsigned long);
    std::vector<unsigned long> mask(size_t(node) / bits + 1);
    mask.back() = 1ul << (size_t(node) % bits);
    return syscall(SYS_mbind, start, size, MPOL_BIND, mask.data(), mask.size() * bits + 1, 0) == 0;
}

}  // namespace

Pages::Pages(size_t size, int node)
    : size_(size),
      mapped_size_(size + HUGE_PAGE),  // room to start on a huge page's boundary
      mapping_(mmap(nullptr, mapped_size_, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)) {
    if (mapping_ == MAP_FAILED) return;
    data_ =
        reinterpret_cast<char*>((reinterpret_cast<uintptr_t>(mapping_) + HUGE_PAGE - 1) & ~(HUGE_PAGE - 1));
    madvise(data_, size, MADV_HUGEPAGE);
    placed_ = node < 0 || bind(mapping_, mapped_size_, node);
}

Pages::~Pages() {
    if (data_) munmap(mapping_, mapped_size_);
}

void Pages::touch() const {
    for (size_t at = 0; at < size_; at += SMALLEST_PAGE) static_cast<volatile char*>(data_)[at] = 0;
}

}  // namespace hybrid
