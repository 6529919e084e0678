// Follows a framing through an answer's bytes. A state is every reading of the answer that is still possible.
#pragma once

#include "grammar/framing.h"
#include "llama-grammar.h"

namespace hybrid {

class Machine {
  public:
    struct State;
    using Place = std::shared_ptr<State>;  // null where no reading is left

    Machine(const llama_vocab*, Framing);
    ~Machine();

    Place start();
    // A state remembers where its bytes have led, so that tokens which begin alike are checked together.
    Place after_bytes(Place, std::string_view);
    Place after_token(const Place&, llama_token);
    static bool may_end(const Place&);

    // For sifting a vocabulary quickly: each token's first byte, and whether that may come next.
    static constexpr uint16_t NO_TEXT = 256;
    const std::vector<uint16_t>& first_bytes();
    bool may_open(const Place&, uint16_t first_byte);
    // By token: false if it cannot come next. The cost grows with how many can.
    std::vector<bool> possible(const Place&);

  private:
    std::vector<uint16_t> first_bytes_;
    struct InFrame;
    struct InRegion;

    static bool takes_any(const State&);
    using Spelling = std::pair<std::string_view, llama_token>;
    void mark_possible(State&, const Spelling* first, const Spelling* last, size_t depth, std::vector<bool>&);
    Place after_byte(State&, char);
    Place settled(State&&);
    llama_grammar_stacks past(const llama_grammar_stack&, uint32_t character);
    void leave_mark(const InFrame&, std::vector<InFrame>& open);

    const llama_vocab* const vocabulary_;
    const std::vector<Mark> marks_;
    llama_grammar* const frame_;  // only its rules matter: its stacks are set for each use
    llama_grammar_stacks first_;
};

}  // namespace hybrid
