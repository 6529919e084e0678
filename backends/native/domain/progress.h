// A number that only goes up, and that threads wait on. All synchronisation in the plugin is one of these.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <mutex>

namespace hybrid {

class Progress {
  public:
    uint64_t value() const { return value_.load(); }
    void advance();

    // On a domain's own thread this polls for a while before it sleeps, since the core is there for it and
    // waking takes longer than most waits. Any other thread sleeps at once: it is on some domain's core.
    void wait_for(uint64_t target);
    static void poll_on_this_thread();

  private:
    alignas(64) std::atomic<uint64_t> value_{0};
    // The lowest target that anyone sleeps for, so that steps before it make no system call.
    std::atomic<uint64_t> wake_at_{UINT64_MAX};
    std::mutex mutex_;
    std::condition_variable changed_;
};

}  // namespace hybrid
