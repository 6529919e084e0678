// Preloaded into llama-server, so that a long prompt does not freeze the answers beside it.
//
// Each of the server's steps gives every answer one token, and fills the rest of a batch with prompts. While
// a file named "crowded" is in the working folder, this makes the batch seem only as large as can be
// computed in a moment.
#include <dlfcn.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>

#include "llama-batch.h"

namespace {

using Clock = std::chrono::steady_clock;

// Gaps are to stay under a second, and one step may take half as long again as the one before.
constexpr double STEP_S = 0.6;
// Where the answers alone take longer, a prompt gets this share of their time besides.
constexpr double PROMPT_SHARE = 0.25;
// A token's cost depends on its depth, which is unknown until some of the prompt has been timed.
constexpr double FIRST_TOKENS = 16, FEWEST_TOKENS = 2;

// A step asks for the batch's size to fill it, to decode it, and once more afterwards. Only the first may be
// told less: a draft must not be divided.
enum class Next { FILLS, DECODES, ENDS };

struct {
    const llama_context* context = nullptr;  // the model's, and not a draft's
    Next next = Next::DECODES;
    Clock::time_point began;
    size_t outputs = 0, limit = 0;  // `limit` is 0 in a step that is not paced
    double prompt_tokens = FIRST_TOKENS, plain_s = 0;
} pace;

template <typename Function>
Function* original(Function*, const char* name) {
    return reinterpret_cast<Function*>(dlsym(RTLD_NEXT, name));
}

void learn(size_t tokens, double took_s) {
    const size_t read = tokens - pace.outputs;
    if (!read) pace.plain_s = took_s;
    const double allowed_s = std::max(STEP_S, (1 + PROMPT_SHARE) * pace.plain_s);
    const bool goes_on = pace.limit && tokens >= pace.limit;
    pace.prompt_tokens = goes_on ? std::max(FEWEST_TOKENS, double(read) * allowed_s / took_s) : FIRST_TOKENS;
}

}  // namespace

uint32_t llama_n_batch(const llama_context* context) {
    static const auto real = original(llama_n_batch, __func__);
    pace.context = context;
    const bool fills = pace.next == Next::FILLS;
    pace.next = pace.next == Next::ENDS ? Next::FILLS : Next::DECODES;
    if (!fills) return real(context);
    pace.began = Clock::now();
    // With no output in the last step, nobody is waiting for a token.
    const bool crowded = pace.outputs && access("crowded", F_OK) == 0;
    pace.limit = crowded ? std::min<size_t>(real(context), pace.outputs + size_t(pace.prompt_tokens)) : 0;
    return crowded ? uint32_t(pace.limit) : real(context);
}

int32_t llama_process(llama_context* context, llama_process_type type, llama_batch_ext* batch) {
    static const auto real = original(llama_process, __func__);
    const int32_t status = real(context, type, batch);
    if (context != pace.context) return status;
    const auto& tokens = batch->tokens;
    pace.outputs = size_t(std::count_if(tokens.begin(), tokens.end(), [](auto& t) { return t.output; }));
    if (status == 0 && pace.outputs) llama_synchronize(context);  // as the server is about to
    learn(tokens.size(), std::chrono::duration<double>(Clock::now() - pace.began).count());
    pace.next = Next::ENDS;
    return status;
}
