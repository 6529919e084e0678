#include "server/forced.h"

#include <cmath>
#include <utility>

#include "llama-cpp.h"

namespace hybrid {
namespace {

constexpr size_t BYTES_A_TOKEN = 4;
constexpr std::string_view COMMON = "e1 \n";

}  // namespace

Forced::Forced(const llama_vocab* vocabulary) : vocabulary_(vocabulary) {
    std::array<bool, 256> taken{};
    for (llama_token token = 0; token < llama_vocab_n_tokens(vocabulary); token++) {
        char byte;
        const bool is_byte = llama_token_to_piece(vocabulary, token, &byte, 1, 0, true) == 1;
        if (llama_vocab_is_eog(vocabulary, token) || (is_byte && !std::exchange(taken[uint8_t(byte)], true)))
            choices_.push_back({token, 0, 0});
        if (is_byte && COMMON.find(byte) != COMMON.npos && choices_.back().id == token)
            common_.push_back(token);
    }
}

llama_token Forced::only_choice(llama_sampler* grammar) const {
    // Most places leave a choice, which two of the commonest characters are enough to show.
    const auto fits = [&](llama_token token) {
        llama_token_data one{token, 0, 0};
        llama_token_data_array all{&one, 1, -1, false};
        return llama_sampler_apply(grammar, &all), !std::isinf(one.logit);
    };
    if (std::count_if(common_.begin(), common_.end(), fits) > 1) return LLAMA_TOKEN_NULL;
    std::vector<llama_token_data> left = choices_;
    llama_token_data_array all{left.data(), left.size(), -1, false};
    llama_sampler_apply(grammar, &all);
    left.resize(all.size);
    left.erase(std::remove_if(left.begin(), left.end(), [](auto& each) { return std::isinf(each.logit); }),
               left.end());
    return left.size() == 1 && !llama_vocab_is_eog(vocabulary_, left[0].id) ? left[0].id : LLAMA_TOKEN_NULL;
}

std::vector<Guess> Forced::next(llama_sampler* grammar, size_t most) const {
    llama_token byte = grammar ? only_choice(grammar) : LLAMA_TOKEN_NULL;
    if (byte == LLAMA_TOKEN_NULL) return {};
    const llama_sampler_ptr ahead(llama_sampler_clone(grammar));
    std::string text;
    for (; byte != LLAMA_TOKEN_NULL && text.size() < most * BYTES_A_TOKEN; byte = only_choice(ahead.get())) {
        text += common_token_to_piece(vocabulary_, byte);
        llama_sampler_accept(ahead.get(), byte);
    }
    std::vector<Guess> guesses;
    for (const llama_token token : tokenized(vocabulary_, text, true))
        guesses.push_back({token, 2, Guess::FORCED});
    // The model may spell the last together with what follows it.
    if (!guesses.empty()) guesses.back().match = 1;
    guesses.resize(std::min(most, guesses.size()));
    return guesses;
}

Text tokenized(const llama_vocab* vocabulary, const std::string& text, bool parse_special) {
    try {
        const Text space = common_tokenize(vocabulary, "\n", false);
        const size_t added = space.size() > 1 ? space.size() : 0;
        const Text all = common_tokenize(vocabulary, added ? '\n' + text : text, false, parse_special);
        return {all.begin() + ptrdiff_t(std::min(added, all.size())), all.end()};
    } catch (const std::exception&) {  // it is not UTF-8, or the vocabulary lacks one of its bytes
        return {};
    }
}

}  // namespace hybrid
