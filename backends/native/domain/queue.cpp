#include "domain/queue.h"

#include <pthread.h>
#include <sched.h>

#include <algorithm>
#include <thread>

#include "ggml-impl.h"

namespace hybrid {
namespace {

thread_local const Queue* served = nullptr;

// Threads that this one starts inherit the mask, and ggml then narrows each to a core of its own.
void stay_on(const std::vector<int>& cpus) {
    const size_t count = size_t(*std::max_element(cpus.begin(), cpus.end())) + 1;
    std::vector<cpu_set_t> mask(count / CPU_SETSIZE + 1);
    const size_t bytes = mask.size() * sizeof(cpu_set_t);
    for (const int cpu : cpus) CPU_SET_S(size_t(cpu), bytes, mask.data());
    if (sched_setaffinity(0, bytes, mask.data()) != 0)
        GGML_LOG_WARN("hybrid: cannot pin a domain's threads\n");
}

}  // namespace

bool Queue::on_its_thread() const { return served == this; }

Queue::Ticket Queue::submit(Task task) {
    if (on_its_thread()) {
        task();
        return 0;
    }
    const std::lock_guard lock(mutex_);
    if (last() == 0) std::thread(&Queue::serve, this).detach();
    tasks_.push_back(std::move(task));
    submitted_.advance();
    return last();
}

void Queue::wait_for(Ticket ticket) {
    if (!on_its_thread()) finished_.wait_for(ticket);
}

void Queue::serve() {
    served = this;
    pthread_setname_np(pthread_self(), "hybrid-domain");
    stay_on(cpus_);
    Progress::poll_on_this_thread();
    std::deque<Task> batch;
    for (;;) {
        submitted_.wait_for(finished_.value() + 1);
        // The submitter still holds the lock for an instant, and sleeping on it would cost microseconds.
        while (!mutex_.try_lock()) sched_yield();
        batch.swap(tasks_);
        mutex_.unlock();
        for (; !batch.empty(); finished_.advance()) {
            batch.front()();
            batch.pop_front();
        }
    }
}

}  // namespace hybrid
