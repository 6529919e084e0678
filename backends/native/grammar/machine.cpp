#include "grammar/machine.h"

#include <algorithm>
#include <set>

#include "llama-vocab.h"

namespace hybrid {

struct Machine::InFrame {
    llama_grammar_stack stack;
    std::set<int> passed;

    bool operator<(const InFrame& other) const {
        return std::tie(stack, passed) < std::tie(other.stack, other.passed);
    }
    bool awaits_token() const {
        return !stack.empty() &&
               (stack.back()->type == LLAMA_GRETYPE_TOKEN || stack.back()->type == LLAMA_GRETYPE_TOKEN_NOT);
    }
    std::optional<size_t> mark() const {
        if (stack.empty() || stack.back()->type != LLAMA_GRETYPE_CHAR ||
            stack.back()->value < Mark::FIRST_CODE)
            return {};
        return stack.back()->value - Mark::FIRST_CODE;
    }
};

struct Machine::InRegion {
    InFrame at_mark;
    Cursor cursor;
};

struct Machine::State {
    std::vector<InFrame> frames = {};
    std::vector<InRegion> regions = {};
    llama_partial_utf8 partial{0, 0};
    std::map<char, Place> next = {};
};

Machine::Machine(const llama_vocab* vocabulary, Framing framing)
    : vocabulary_(vocabulary),
      marks_(std::move(framing.marks)),
      frame_(
          llama_grammar_init_impl(vocabulary, framing.gbnf.c_str(), "root", false, nullptr, 0, nullptr, 0)) {
    if (!frame_)
        throw std::invalid_argument("The engine cannot make a grammar of this template and these tools.");
    first_ = frame_->stacks;
}

Machine::~Machine() { llama_grammar_free_impl(frame_); }

Machine::Place Machine::start() {
    State state;
    for (const auto& stack : first_) state.frames.push_back({stack, {}});
    return settled(std::move(state));
}

llama_grammar_stacks Machine::past(const llama_grammar_stack& stack, uint32_t character) {
    frame_->stacks = {stack};
    llama_grammar_accept(frame_, character);
    return std::move(frame_->stacks);
}

void Machine::leave_mark(const InFrame& own, std::vector<InFrame>& open) {
    for (auto& stack : past(own.stack, own.stack.back()->value))
        open.push_back({std::move(stack), own.passed});
}

// Takes every reading past the marks that it stands at, and out of the regions that may end.
Machine::Place Machine::settled(State&& state) {
    std::vector<InFrame> open = std::move(state.frames);
    state.frames.clear();
    for (const InRegion& each : state.regions) {
        if (marks_[*each.at_mark.mark()].region.may_end(each.cursor)) leave_mark(each.at_mark, open);
    }
    for (std::set<InFrame> seen; !open.empty();) {
        InFrame own = std::move(open.back());
        open.pop_back();
        if (!seen.insert(own).second) continue;
        if (!own.mark()) {
            state.frames.push_back(std::move(own));
            continue;
        }
        const Mark& mark = marks_.at(*own.mark());
        const bool has_all = std::all_of(mark.others.begin(), mark.others.end(),
                                         [&](int each) { return own.passed.count(each); });
        bool passes = mark.kind == Mark::ONCE || mark.kind == Mark::NOT_ALL ? !has_all : has_all;
        if (mark.kind == Mark::CALL) own.passed = {Mark::ANSWERED};
        if (mark.kind == Mark::ONCE) own.passed.insert(mark.others[0]);
        if (mark.kind == Mark::REGION) {
            passes = false;
            for (Cursor& cursor : mark.region.start()) {
                passes = mark.region.may_end(cursor);
                state.regions.push_back({own, std::move(cursor)});
            }
        }
        if (passes) leave_mark(own, open);
    }
    return state.frames.empty() && state.regions.empty() ? nullptr
                                                         : std::make_shared<State>(std::move(state));
}

Machine::Place Machine::after_byte(State& state, char byte) {
    if (const auto known = state.next.find(byte); known != state.next.end()) return known->second;
    State next;
    const auto [characters, partial] = llama_grammar_decode_utf8({byte}, state.partial);
    next.partial = partial.n_remain > 0 ? partial : llama_partial_utf8{0, 0};
    for (const InFrame& own : state.frames) {
        if (!byte || partial.n_remain < 0 || own.stack.empty() || own.awaits_token()) continue;
        if (!partial.n_remain) {
            for (auto& stack : past(own.stack, characters[0]))
                next.frames.push_back({std::move(stack), own.passed});
        } else if (llama_grammar_reject_candidates_for_stack(*frame_->rules, own.stack,
                                                             {{0, characters.data(), partial, 0, false}})
                       .empty()) {
            next.frames.push_back(own);
        }
    }
    for (const InRegion& own : state.regions) {
        for (Cursor& cursor : marks_[*own.at_mark.mark()].region.after(own.cursor, byte))
            next.regions.push_back({own.at_mark, std::move(cursor)});
    }
    return state.next[byte] = settled(std::move(next));
}

Machine::Place Machine::after_bytes(Place place, std::string_view bytes) {
    for (size_t n = 0; place && n < bytes.size(); n++) place = after_byte(*place, bytes[n]);
    return place;
}

bool Machine::takes_any(const State& state) {
    return std::any_of(state.frames.begin(), state.frames.end(), [](auto& each) {
        return each.awaits_token() && each.stack.back()->type == LLAMA_GRETYPE_TOKEN_NOT;
    });
}

// The spellings are sorted, and alike in their first `depth` bytes, which have led to the state.
void Machine::mark_possible(State& state, const Spelling* first, const Spelling* last, size_t depth,
                            std::vector<bool>& marks) {
    for (; first < last && first->first.size() == depth; first++) marks[size_t(first->second)] = true;
    while (first < last) {
        const char byte = first->first[depth];
        const Spelling* end =
            std::partition_point(first, last, [&](auto& each) { return each.first[depth] == byte; });
        if (const Place next = after_byte(state, byte)) mark_possible(*next, first, end, depth + 1, marks);
        first = end;
    }
}

std::vector<bool> Machine::possible(const Place& place) {
    static const std::vector<Spelling> sorted = [&] {
        std::vector<Spelling> all;
        for (llama_token token = 0; uint32_t(token) < vocabulary_->n_tokens(); token++)
            all.emplace_back(vocabulary_->token_to_piece(token), token);
        std::sort(all.begin(), all.end());
        return all;
    }();
    std::vector<bool> marks(sorted.size(), takes_any(*place));
    mark_possible(*place, sorted.data(), sorted.data() + sorted.size(), 0, marks);
    const auto& bytes = first_bytes();
    for (auto each = bytes.begin(); (each = std::find(each, bytes.end(), NO_TEXT)) != bytes.end(); ++each)
        marks[size_t(each - bytes.begin())] = true;
    return marks;
}

const std::vector<uint16_t>& Machine::first_bytes() {
    if (!first_bytes_.empty()) return first_bytes_;
    // A process has one model whose tokens are held.
    static const std::vector<uint16_t> of_vocabulary = [&] {
        std::vector<uint16_t> bytes;
        for (llama_token token = 0; uint32_t(token) < vocabulary_->n_tokens(); token++)
            bytes.push_back(vocabulary_->is_eog(token) ? NO_TEXT
                                                       : uint8_t(vocabulary_->token_to_piece(token)[0]));
        return bytes;
    }();
    first_bytes_ = of_vocabulary;
    for (const auto& [first, last] : frame_->opaque_tokens) {
        for (size_t token = first; token <= last && token < first_bytes_.size(); token++)
            first_bytes_[token] = NO_TEXT;
    }
    return first_bytes_;
}

bool Machine::may_open(const Place& place, uint16_t first_byte) {
    return first_byte == NO_TEXT || takes_any(*place) || after_byte(*place, char(first_byte));
}

Machine::Place Machine::after_token(const Place& place, llama_token token) {
    const std::string& piece = vocabulary_->token_to_piece(token);
    if (piece.empty()) return nullptr;
    State next;
    const auto [characters, partial] = llama_grammar_decode_utf8(piece, place->partial);
    for (const InFrame& own : place->frames) {
        const llama_grammar_candidates one{{0, characters.data(), partial, token, true}};
        if (!own.awaits_token() || partial.n_remain < 0 ||
            !llama_grammar_reject_candidates_for_stack(*frame_->rules, own.stack, one).empty())
            continue;
        frame_->stacks = {own.stack}, frame_->partial_utf8 = place->partial;
        llama_grammar_accept_token(*frame_, token, piece);
        for (auto& stack : frame_->stacks) next.frames.push_back({std::move(stack), own.passed});
    }

    // A token that the frame names is no text to it. Nor is a control token to a region, unless it is a
    // quote.
    Place by_bytes = place;
    const bool is_named = llama_grammar_is_opaque(*frame_, token);
    if (is_named || vocabulary_->is_control(token)) {
        by_bytes = std::make_shared<State>(State{is_named ? std::vector<InFrame>() : place->frames});
        by_bytes->partial = place->partial;
        for (const InRegion& own : place->regions) {
            const Region& region = marks_[*own.at_mark.mark()].region;
            if (region.spelling == Region::DELIMITED && region.delimiter == piece)
                by_bytes->regions.push_back(own);
        }
    }
    by_bytes = after_bytes(by_bytes, piece);
    if (next.frames.empty()) return by_bytes;
    next.partial = partial;
    if (by_bytes)
        next.frames.insert(next.frames.end(), by_bytes->frames.begin(), by_bytes->frames.end()),
            next.regions = by_bytes->regions;
    return settled(std::move(next));
}

bool Machine::may_end(const Place& place) {
    return std::any_of(place->frames.begin(), place->frames.end(),
                       [](auto& each) { return each.stack.empty(); });
}

}  // namespace hybrid
