#include "grammar/sampler.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <optional>

#include "grammar/machine.h"

namespace hybrid {
namespace {

// The engine asks about the whole vocabulary only after a token has been refused. Of the tokens whose first
// byte fits, so many of the likeliest are then tried, or all that are within so much of the best one's logit.
constexpr size_t TRIED_TOKENS = 64;
constexpr float NEGLIGIBLE_LOGITS = 12;
// If none of those fits, the likeliest that does is taken. After so many tries, so few can fit that it is
// quicker to list them.
constexpr size_t MOST_TRIES = 512;
constexpr size_t LONGEST_TRIGGER = 512;

using Candidates = std::vector<std::pair<float, uint32_t>>;  // logits, and places in the engine's array

struct Shared {
    const llama_vocab* vocabulary;
    Machine machine;
    std::vector<llama_grammar_trigger_pattern> triggers = {};
};

struct Sampler {
    std::shared_ptr<Shared> shared;
    bool has_begun = false, is_waiting = false;
    std::string unheld = {};  // the end of the text before a trigger
    Machine::Place place = {};

    // Null while nothing is held. It begins here, since a state that the first of the clones kept would keep
    // all the later ones.
    const Machine::Place& present() {
        if (!std::exchange(has_begun, true) && !is_waiting) place = shared->machine.start();
        return place;
    }

    bool allows(llama_token token) const {
        return llama_vocab_is_eog(shared->vocabulary, token)
                   ? Machine::may_end(place)
                   : bool(shared->machine.after_token(place, token));
    }

    // Of those whose first byte fits, the likeliest first. Nearly all cost one comparison.
    Candidates likeliest(const llama_token_data_array& all, size_t count) const {
        const uint16_t* first_bytes = shared->machine.first_bytes().data();
        std::array<std::optional<bool>, Machine::NO_TEXT + 1> opens;
        Candidates best;
        float floor = -INFINITY;
        const auto cut = [&] {
            std::nth_element(best.begin(), best.begin() + long(count) - 1, best.end(), std::greater());
            best.resize(count), floor = best.back().first;
        };
        for (const llama_token_data *each = all.data, *end = each + all.size; each < end; each++) {
            if (!(each->logit > floor)) continue;
            auto& may_open = opens[first_bytes[each->id]];
            if (!may_open) may_open = shared->machine.may_open(place, first_bytes[each->id]);
            if (!*may_open) continue;
            best.emplace_back(each->logit, uint32_t(each - all.data));
            if (best.size() == 2 * count) cut();
        }
        if (best.size() > count) cut();
        std::sort(best.begin(), best.end(), std::greater());
        return best;
    }

    void keep_fitting(const llama_token_data_array& all, Candidates& sorted) const {
        Candidates kept;
        for (const auto& each : sorted) {
            if (!kept.empty() && each.first < kept[0].first - NEGLIGIBLE_LOGITS) break;
            if (allows(all.data[each.second].id)) kept.push_back(each);
        }
        sorted = std::move(kept);
    }

    Candidates first_fitting(const llama_token_data_array& all, const Candidates& sorted) const {
        const auto found = std::find_if(sorted.begin(), sorted.end(),
                                        [&](auto& each) { return allows(all.data[each.second].id); });
        return found == sorted.end() ? Candidates() : Candidates{*found};
    }

    Candidates rare(const llama_token_data_array& all) const {
        if (auto found = first_fitting(all, likeliest(all, MOST_TRIES)); !found.empty()) return found;
        const std::vector<bool> possible = shared->machine.possible(place);
        Candidates open;
        for (uint32_t n = 0; n < all.size; n++) {
            if (possible[size_t(all.data[n].id)] && all.data[n].logit > -INFINITY)
                open.emplace_back(all.data[n].logit, n);
        }
        std::sort(open.begin(), open.end(), std::greater());
        return first_fitting(all, open);
    }

    void apply(llama_token_data_array& all) {
        if (!present()) return;
        if (all.size == 1) {
            if (!allows(all.data[0].id)) all.data[0].logit = -INFINITY;
            return;
        }
        auto fitting = likeliest(all, TRIED_TOKENS);
        const bool has_more = fitting.size() == TRIED_TOKENS;
        keep_fitting(all, fitting);
        if (fitting.empty() && has_more) fitting = rare(all);
        all.sorted = false;
        // Raw logits are cut down to these, which spares the other samplers a pass. Tokens that have
        // probabilities are being checked against a draft, and the engine finds them by their places.
        if (!fitting.empty() && all.data[0].p == 0) {
            std::sort(fitting.begin(), fitting.end(), [](auto& a, auto& b) { return a.second < b.second; });
            all.size = 0;
            for (const auto& each : fitting) all.data[all.size++] = all.data[each.second];
            return;
        }
        for (size_t n = 0; n < all.size; n++) all.data[n].logit = -INFINITY;
        for (const auto& [logit, n] : fitting) all.data[n].logit = logit;
        // The answer ends where nothing fits, and the front then finds it wrong.
        for (size_t n = 0; fitting.empty() && n < all.size; n++) {
            if (llama_vocab_is_eog(shared->vocabulary, all.data[n].id)) all.data[n].logit = 0;
        }
    }

    void accept(llama_token token) {
        if (llama_vocab_is_eog(shared->vocabulary, token)) return;
        if (is_waiting) return await_trigger(token);
        if (!present()) return;
        auto next = shared->machine.after_token(place, token);
        if (!next) throw std::runtime_error("Failed to parse: the answer so far does not fit its grammar.");
        place = std::move(next);
    }

    // What the same token has after the trigger was not held. If that is wrong, nothing more is.
    void await_trigger(llama_token token) {
        unheld += common_token_to_piece(shared->vocabulary, token);
        for (const auto& trigger : shared->triggers) {
            const size_t start = trigger.find(unheld);
            if (start == unheld.npos) continue;
            is_waiting = false, has_begun = true;
            Machine& machine = shared->machine;
            const bool is_one_token =
                unheld.substr(start) == common_token_to_piece(shared->vocabulary, token);
            place = is_one_token ? machine.after_token(machine.start(), token)
                                 : machine.after_bytes(machine.start(), unheld.substr(start));
            return;
        }
        if (unheld.size() > LONGEST_TRIGGER) unheld.erase(0, unheld.size() - LONGEST_TRIGGER / 2);
    }
};

Sampler& own(const llama_sampler* sampler) { return *static_cast<Sampler*>(sampler->ctx); }

llama_sampler* wrapped(Sampler sampler) {
    static llama_sampler_i functions = [] {
        llama_sampler_i made{};
        made.name = [](const llama_sampler*) { return "hybrid-grammar"; };
        made.accept = [](llama_sampler* each, llama_token token) { own(each).accept(token); };
        made.apply = [](llama_sampler* each, llama_token_data_array* all) { own(each).apply(*all); };
        made.clone = [](const llama_sampler* each) { return wrapped(own(each)); };
        made.copy_state = [](const llama_sampler* from, llama_sampler* to) { own(to) = own(from); };
        made.free = [](llama_sampler* each) { delete &own(each); };
        return made;
    }();
    return llama_sampler_init(&functions, new Sampler(std::move(sampler)));
}

}  // namespace

std::shared_ptr<llama_sampler> sampler_of(const llama_vocab* vocabulary, Framing framing,
                                          const std::vector<common_grammar_trigger>& triggers) {
    const std::shared_ptr<Shared> shared(new Shared{vocabulary, {vocabulary, std::move(framing)}});
    for (const auto& each : triggers) {
        const bool is_pattern = each.type == COMMON_GRAMMAR_TRIGGER_TYPE_PATTERN ||
                                each.type == COMMON_GRAMMAR_TRIGGER_TYPE_PATTERN_FULL;
        const std::string pattern = is_pattern ? each.value : regex_escape(each.value);
        shared->triggers.push_back({pattern, std::regex(pattern)});
    }
    return {wrapped({shared, false, !triggers.empty()}), llama_sampler_free};
}

}  // namespace hybrid
