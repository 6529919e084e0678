#include "domain/progress.h"

#include <sched.h>

#include <algorithm>

#include "plugin/counters.h"

namespace hybrid {
namespace {

// Longer than the host takes between two tokens, or an overlay's lead between two layers' experts.
constexpr uint64_t POLL_NS = 20'000'000;
// About a microsecond of looks between yields. Yielding lets the host's thread, or a domain that shares
// the core, run.
constexpr int LOOKS_PER_YIELD = 32;

thread_local bool polls = false;

void relax() {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
}

}  // namespace

void Progress::poll_on_this_thread() { polls = true; }

void Progress::advance() {
    // Either this sees the sleeper's target, or the sleeper sees this value: both orders are seq_cst.
    if (++value_ < wake_at_.load()) return;
    const std::lock_guard lock(mutex_);
    wake_at_ = UINT64_MAX;
    changed_.notify_all();
}

void Progress::wait_for(uint64_t target) {
    if (value() >= target) return;
    for (const uint64_t start = now_ns(); polls && now_ns() - start < POLL_NS; sched_yield()) {
        for (int look = 0; look < LOOKS_PER_YIELD; look++, relax()) {
            if (value() >= target) return;
        }
    }
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] {
        if (value() < target) wake_at_ = std::min(wake_at_.load(), target);
        return value() >= target;
    });
}

}  // namespace hybrid
